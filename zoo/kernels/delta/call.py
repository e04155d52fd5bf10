"""What a back end of the delta rule is asked to do.

Axes, here and in every back end:
    B batch    T tokens    H value heads    G key heads    K key width    V value width
"""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.errors import ZooError


class Call(NamedTuple):
    """Everything but its size that decides whether a back end can serve a call."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    k_dim: int
    v_dim: int
    by_column: bool  # whether each column of the key has a decay of its own
    documents: bool


class Operands(NamedTuple):
    """One call's tensors, with any strides. The gates and the state are in float32 or wider."""

    q: Tensor  # [B, T, G, K]
    k: Tensor  # [B, T, G, K]
    v: Tensor  # [B, T, H, V]
    log_decay: Tensor  # [B, T, H, 1 or K]
    beta: Tensor  # [B, T, H]
    state: Tensor  # [B, H, K, V]
    starts: Tensor | None  # [B, T] bool: where the state is zeroed, before the token
    scale: float

    def differentiable(self) -> dict[str, Tensor]:
        """The fields that get gradients."""
        return {name: getattr(self, name) for name in self._fields if name not in _CONSTANT}

    def with_all_heads(self) -> "Operands":
        """The same call with a query and a key for each value head."""
        copies = self.v.size(2) // self.k.size(2)
        if copies == 1:
            return self
        q, k = (x.repeat_interleave(copies, dim=2) for x in (self.q, self.k))
        return self._replace(q=q, k=k)

    def call(self) -> Call:
        sizes = self.v.size(2), self.k.size(2), self.k.size(3), self.v.size(3)
        by_column, documents = self.log_decay.size(3) > 1, self.starts is not None
        return Call(self.q.device, self.q.dtype, *sizes, by_column, documents)


_CONSTANT = "starts", "scale"


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    starts: Tensor | None,
) -> None:
    """Refuse shapes that do not fit together, since some would broadcast to a wrong answer."""
    if q.dim() != 4 or v.dim() != 4 or q.size(2) == 0 or v.size(2) % q.size(2):
        raise ZooError(
            "q and v must be [batch, time, heads, width], and q's heads must divide v's, "
            f"not {list(q.shape)} and {list(v.shape)}."
        )
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ZooError(
            f"q, k and v must share a floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}."
        )
    (batch, time, _, k_dim), (heads, v_dim) = q.shape, v.shape[2:]
    each = [batch, time, heads]
    _require("k", k, list(q.shape))
    _require("v", v, [*each, v_dim])
    _require("log_decay", log_decay, each, [*each, 1], [*each, k_dim])
    _require("beta", beta, each)
    _require("state", state, [batch, heads, k_dim, v_dim])
    _require("starts", starts, [batch, time], [1, time])
    if starts is not None and starts.dtype != torch.bool:
        raise ZooError(f"starts must be true or false for each token, not {starts.dtype}.")


def _require(name: str, x: Tensor | None, *shapes: list[int]) -> None:
    if x is not None and not any(list(x.shape) == shape for shape in shapes):
        allowed = " or ".join(map(str, shapes))
        raise ZooError(f"{name} must have the shape {allowed}, not {list(x.shape)}.")
