"""What a back end is asked to do: the description of a call, and its tensors.

Axes, here and in every back end:
    B batch    T queries    S keys    H query heads    G key heads
The queries are the last T of the S tokens, and consecutive query heads share a key head.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import ZooError


@dataclass(frozen=True)
class Routing:
    """MoBA's rule: a query reads its own block and the `top_k - 1` best earlier ones."""

    block_size: int
    top_k: int

    def __post_init__(self) -> None:
        if self.block_size < 1 or self.top_k < 1:
            raise ZooError(
                "routing.block_size and routing.top_k must be at least 1, "
                f"not {self.block_size} and {self.top_k}."
            )


class Call(NamedTuple):
    """Everything but its size that decides whether a back end can serve a call."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    k_dim: int
    shared_dim: int  # 0 without a shared key
    v_dim: int
    documents: bool = False
    routing: Routing | None = None
    decoding: bool = False  # a `Step`, and not `Operands`
    factored: bool = False  # a `Step` with `k_mix` and `v_mix`; `kv_heads` is then their rank


class Operands(NamedTuple):
    """One call's tensors, with any strides. Routing has been decided: see `chosen`."""

    q: Tensor  # [B, T, H, k_dim + shared_dim]
    k: Tensor  # [B, S, G, k_dim]
    v: Tensor  # [B, S, G, v_dim]
    k_shared: Tensor | None  # [B, S, 1, shared_dim]: the key's last columns, for all heads
    positions: Tensor | None  # [B, S] int32: how far each token is into its document
    chosen: Tensor | None  # [B, T, H, top_k - 1] int32: each chosen block's first token, or -1
    block_size: int  # 0 without routing
    scale: float

    @property
    def plain(self) -> bool:
        """Whether this is ordinary causal attention: no documents, routing or cached keys."""
        return self.positions is None and self.chosen is None and self.q.size(1) == self.k.size(1)

    def joined_keys(self) -> Tensor:
        """The whole key of each head, for back ends that cannot read it in two parts."""
        if self.k_shared is None:
            return self.k
        return torch.cat([self.k, self.k_shared.expand(-1, -1, self.k.size(2), -1)], dim=-1)

    def key_positions(self) -> Tensor:
        """`positions`, where a row without them is one document."""
        if self.positions is not None:
            return self.positions
        batch, length = self.k.shape[:2]
        return torch.arange(length, dtype=torch.int32, device=self.k.device).expand(batch, -1)

    def padded(self, qk_dim: int, v_dim: int) -> "Operands":
        """The same call with one-part keys and zero columns up to the given widths."""
        return self._replace(
            q=_widen(self.q, qk_dim),
            k=_widen(self.joined_keys(), qk_dim),
            v=_widen(self.v, v_dim),
            k_shared=None,
        )


class Step(NamedTuple):
    """One query per row, over a cache, without gradients. Keys and values have any strides.

    The query reads the keys in its `window` and in its `chosen` blocks, which never overlap. The
    rest of the cache is finite, and may be far longer. `k` may be a view of `v`'s first columns.
    """

    q: Tensor  # [B, H, k_dim + shared_dim]
    k: Tensor  # [B, S, G, k_dim]
    v: Tensor  # [B, S, G, v_dim]
    k_shared: Tensor | None  # [B, S, 1, shared_dim]
    scale: float
    window: Tensor | None = None  # [B, 2] int32: a first key and an end, maybe empty; None for all
    # With `chosen`, the window is given, lies after those blocks and is at most a block long.
    chosen: Tensor | None = None  # [B, H, any number] int32: each block's first key, or -1
    block_size: int = 0
    # With these, and no `k_shared` or `chosen`, a head's key is a mix of all G rows of `k`.
    k_mix: Tensor | None = None  # [B, S, H, G]
    v_mix: Tensor | None = None  # [B, S, H, G]

    def call(self) -> Call:
        shared_dim = 0 if self.k_shared is None else self.k_shared.size(3)
        sizes = self.q.size(1), self.k.size(2), self.k.size(3), shared_dim, self.v.size(3)
        routing = None if self.chosen is None else Routing(self.block_size, self.chosen.size(2) + 1)
        windowed, factored = self.window is not None, self.k_mix is not None
        return Call(self.q.device, self.q.dtype, *sizes, windowed, routing, True, factored)


def _widen(x: Tensor, width: int) -> Tensor:
    if x.size(-1) < width:
        return F.pad(x, (0, width - x.size(-1)))
    # A GPU's kernels load 16 bytes at a time, which a slice of odd width would misalign.
    aligned = x.is_cpu or all(stride % 8 == 0 for stride in x.stride()[:-1])
    if aligned and not x.is_cpu and not torch.compiler.is_compiling():
        aligned = x.storage_offset() % 8 == 0
    return x if aligned and x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
