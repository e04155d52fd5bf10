"""What a back end is asked to do: the description of a call, and its tensors.

Axes, here and in every back end:
    B batch    T queries    S keys    H query heads    G key heads
The queries are the last T of the S tokens, and consecutive query heads share a key head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import ZooError

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""`f(score, batch, head, query, key)`, which acts on each element. Its arguments broadcast."""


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
    routing: Routing | None = None  # for any chosen blocks: their size, and the picks plus one
    decoding: bool = False  # a `Step`, and not `Operands`
    factored: bool = False  # a `Step` with `k_mix` and `v_mix`; `kv_heads` is then their rank
    window: int | None = None
    lse: bool = False  # whether the log-sum-exp and its gradient are needed, as for a sink
    score_mod: bool = False
    gathered: int = 0  # how many `named` keys a query may have, rounded up to a power of two
    inference: bool = False  # whether no gradient will be taken, as in a prefill
    tied: bool = False  # a `Step` whose key is its value's first columns

    @property
    def trains(self) -> bool:
        return not (self.decoding or self.inference)

    @property
    def ranking(self) -> bool:
        """Whether it only chooses blocks: a `Ranking` has summaries for keys, and no values."""
        return self.v_dim == 0


class Operands(NamedTuple):
    """One call's tensors, with any strides. A window never comes with chosen blocks."""

    q: Tensor  # [B, T, H, k_dim + shared_dim]
    k: Tensor  # [B, S, G, k_dim]
    v: Tensor  # [B, S, G, v_dim]
    k_shared: Tensor | None = None  # [B, S, 1, shared_dim]: the key's last columns, for all heads
    positions: Tensor | None = None  # [B, S] int32: how far each token is into its document
    chosen: Tensor | None = None  # [B, T, H, picks] int32: each chosen block's first token, or -1
    block_size: int = 0  # 0 without chosen blocks
    scale: float = 1.0
    window: int = 0  # 0 without one
    score_mod: ScoreMod | None = None
    needs_lse: bool = False
    # [B, T, picks] integers. With it a query reads just these keys, and S may be less than T.
    named: Tensor | None = None

    @property
    def learns(self) -> bool:
        """Whether the queries, keys or values need gradients."""
        wanted = any(t.requires_grad for t in self.differentiable().values())
        return wanted and torch.is_grad_enabled()

    @property
    def may_learn(self) -> bool:
        """A `score_mod` may use tensors that need gradients, too."""
        return self.learns or (self.score_mod is not None and torch.is_grad_enabled())

    @property
    def past(self) -> int:
        """How many keys come before the first query's."""
        return self.k.size(1) - self.q.size(1)

    @property
    def plain(self) -> bool:
        """Whether each query reads every key up to its own, and there are no past keys."""
        return self.positions is None and self.chosen is None and not self.window and self.past == 0

    def differentiable(self) -> dict[str, Tensor]:
        """The fields that get gradients."""
        tensors = {"q": self.q, "k": self.k, "v": self.v}
        return tensors if self.k_shared is None else {**tensors, "k_shared": self.k_shared}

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

    def query_places(self) -> tuple[Tensor, Tensor]:
        """`[B, T]` each: the first token of each query's document, and its position in that."""
        positions = self.key_positions()[:, self.past :]
        token = torch.arange(self.past, self.k.size(1), dtype=torch.int32, device=self.k.device)
        return token - positions, positions

    def reach(self) -> Tensor:
        """`[B, S]`: how far back each token reads in its document, window or own block."""
        if self.block_size:
            return self.key_positions() % self.block_size
        if self.window:
            return self.key_positions().clamp(max=self.window - 1)
        return self.key_positions()

    def first_keys(self) -> Tensor:
        """`[B, S]` int32: the first key within each token's `reach`."""
        return torch.arange(self.k.size(1), dtype=torch.int32, device=self.k.device) - self.reach()

    def contiguous(self) -> "Operands":
        return self._replace(q=self.q.contiguous(), k=self.k.contiguous(), v=self.v.contiguous())

    def padded(self, qk_dim: int, v_dim: int) -> "Operands":
        """The same call with one-part keys and zero columns up to the given widths."""
        return self._replace(
            q=widen(self.q, qk_dim),
            k=widen(self.joined_keys(), qk_dim),
            v=widen(self.v, v_dim),
            k_shared=None,
        )


class Upstream(NamedTuple):
    """What a backward pass starts from: the forward pass's results, and their gradients."""

    out: Tensor  # [B, T, H, v_dim]
    lse: Tensor  # [B, T, H]
    d_out: Tensor
    d_lse: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Upstream":
        d_lse = None if self.d_lse is None else change(self.d_lse)
        return Upstream(change(self.out), change(self.lse), change(self.d_out), d_lse)


class Step(NamedTuple):
    """One query per row, over a cache, without gradients. Keys and values have any strides.

    The query reads the keys in its `span` and in its `chosen` blocks, which never overlap. The
    rest of the cache is finite, and may be far longer. `k` may be a view of `v`'s first columns.
    """

    q: Tensor  # [B, H, k_dim + shared_dim]
    k: Tensor  # [B, S, G, k_dim]
    v: Tensor  # [B, S, G, v_dim]
    k_shared: Tensor | None  # [B, S, 1, shared_dim]
    scale: float
    span: Tensor | None = None  # [B, 2] int32: a first key and an end, maybe empty; None for all
    # With `chosen`, the span is given, lies after those blocks and is at most a block long.
    chosen: Tensor | None = None  # [B, H, any number] int32: each block's first key, or -1
    block_size: int = 0
    # With these, and no `k_shared` or `chosen`, a head's key is a mix of all G rows of `k`.
    k_mix: Tensor | None = None  # [B, S, H, G]
    v_mix: Tensor | None = None  # [B, S, H, G]
    # `f(score, batch, head, key)`: a `ScoreMod` whose query is bound.
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None

    def to(self, dtype: torch.dtype) -> "Step":
        """With its floating-point tensors in `dtype`."""
        return Step._make(
            t.to(dtype) if isinstance(t, Tensor) and t.is_floating_point() else t for t in self
        )

    def call(self) -> Call:
        shared_dim = 0 if self.k_shared is None else self.k_shared.size(3)
        sizes = self.q.size(1), self.k.size(2), self.k.size(3), shared_dim, self.v.size(3)
        routing = None if self.chosen is None else Routing(self.block_size, self.chosen.size(2) + 1)
        return Call(
            *(self.q.device, self.q.dtype, *sizes),
            documents=self.span is not None,
            routing=routing,
            decoding=True,
            factored=self.k_mix is not None,
            tied=self.k_mix is None and is_tied(self.k, self.v),
            score_mod=self.score_mod is not None,
        )


class Ranking(NamedTuple):
    """Consecutive queries, each of which picks the best of its document's earlier blocks."""

    q: Tensor  # [B, T, H, width], float32 or narrower
    summaries: Tensor  # [B, slots, G, width] float32, with at least one slot
    starts: Tensor  # [B or 1, T]: the first token of each query's document
    positions: Tensor  # [B or 1, T]
    size: int  # tokens in a block
    picks: int  # at least 1

    def candidates(self) -> tuple[Tensor, Tensor]:
        """`[B, T]` int32 each: a query's first slot and the end of its slots, within bounds.

        Call it inside an operator: on a CPU, Inductor drops the tail of `arange(n) // size`.
        """
        first = (self.starts // self.size).clamp(min=0)
        end = (first + self.positions // self.size).clamp(max=self.summaries.size(1))
        return first.int().expand(len(self.q), -1), end.int().expand(len(self.q), -1)

    def call(self) -> Call:
        heads, width = self.q.shape[2:]
        return Call(
            *(self.q.device, self.q.dtype, heads, self.summaries.size(2), width),
            shared_dim=0,
            v_dim=0,
            routing=Routing(self.size, self.picks + 1),
        )


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least:
        raise ZooError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def is_tied(k: Tensor, v: Tensor) -> bool:
    """Whether the key is the value's first columns, so that one load serves both."""
    ours, theirs = ((t.untyped_storage(), t.storage_offset(), t.stride()) for t in (k, v))
    return ours == theirs and k.shape[:3] == v.shape[:3] and k.size(3) <= v.size(3)


def widen(x: Tensor, width: int) -> Tensor:
    """`x` with zero columns up to `width`, laid out as fused kernels need it."""
    if x.size(-1) < width:
        return F.pad(x, (0, width - x.size(-1)))
    # A GPU's kernels load 16 bytes at a time, which a slice of odd width would misalign.
    aligned = x.is_cpu or all(stride % 8 == 0 for stride in x.stride()[:-1])
    if aligned and not x.is_cpu and not torch.compiler.is_compiling():
        aligned = not x.storage_offset() % 8
    return x if aligned and x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
