"""The types that describe a call of `ctx.attend`: its keys, and which of them a query reads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels import Blocks, ScoreMod
from zoo.kernels.blocks import repeats

Take = Callable[[Tensor], Tensor]
"""Picks some tokens out of any `[batch, time, ...]` tensor."""


class Factored(NamedTuple):
    """Heads as mixtures of a few shared rows. A decoding step reads them in this form."""

    mix: Tensor  # [batch, time, heads, rank]
    rows: Tensor  # [batch, time, rank, width]


class Keys(NamedTuple):
    """Keys and values, as the kernels take them."""

    k: Tensor
    v: Tensor
    k_shared: Tensor | None = None


Rebuild = Callable[[Take], Keys]
"""Builds the keys and values of just the tokens that `Take` picks."""


class Places(NamedTuple):
    """Where the new tokens lie in their rows. Both fields are `[batch or 1, time]`."""

    starts: Tensor  # the index in the row of their document's first token
    positions: Tensor  # how far they are into that document

    def reach(self, pooled: int = 1) -> tuple[Tensor, Tensor]:
        """Each token's first visible key, and how many it sees, if a key pools so many tokens."""
        return self.starts // pooled, (self.positions + 1) // pooled

    def key_positions(self, length: int) -> Tensor:
        """The positions of the first `length` keys. Keys of finished documents get 0."""
        key = torch.arange(length, device=self.starts.device)
        nearest = key - (self.starts + self.positions)[:, :1]
        starts = self.starts.gather(1, nearest.clamp(0, self.starts.size(1) - 1))
        return (key - starts).clamp(min=0)


class Tokens(NamedTuple):
    """The single keys that each query reads, with all its heads. It reads no other.

    Attributes:
        numbers: Integer `[batch, queries, picks]`: counted from the document's start, or -1.
            Those that are repeated or still to come are dropped.
        checked: Numbers that are known to name no key twice. Unless `numbers` is this very tensor,
            they are sorted to find out.
    """

    numbers: Tensor
    checked: Tensor | None = None

    def of_queries(self, queries: slice | Tensor) -> "Tokens":
        numbers = self.numbers[:, queries]
        return Tokens(numbers, numbers if self.numbers is self.checked else None)

    def indices(self, first: Tensor, count: Tensor) -> Tensor:
        """Each pick's index on the keys' time axis, or -1. `Places.reach` gives the arguments."""
        numbers = self.numbers
        allowed = (numbers >= 0) & (numbers < count[..., None])
        if numbers is not self.checked:
            allowed = allowed & ~repeats(numbers)
        return (first[..., None] + numbers).where(allowed, -1)


class Read(NamedTuple):
    """One call of `ctx.attend`: the queries, the keys, and which of them each query may read."""

    q: Tensor
    source: tuple[Tensor | Factored, Tensor | Factored, Tensor | None] | Rebuild
    scale: float
    window: int | None = None
    sink: Tensor | None = None
    score_mod: ScoreMod | None = None
    return_lse: bool = False
    chosen: Blocks | Tokens | None = None

    def keys(self, take: Take = lambda x: x) -> Keys:
        """Build the keys and values of the tokens that `take` picks. By default, of all."""
        if callable(self.source):
            return self.source(take)
        k, v, k_shared = self.source
        shared = None if k_shared is None else take(k_shared)
        return Keys(whole(taken(k, take)), whole(taken(v, take)), shared)


def products(q: Tensor, k: Tensor, k_shared: Tensor | None) -> Tensor:
    """Each `q · k`, unscaled and unmasked, as `[batch, queries, heads, keys]`."""
    own = q[..., : k.size(3)].unflatten(2, (k.size(2), -1))
    dots = torch.einsum("btgrd,bsgd->btgrs", own, k).flatten(2, 3)
    if k_shared is None:
        return dots
    return dots + torch.einsum("bthd,bsd->bths", q[..., k.size(3) :], k_shared[:, :, 0])


def taken(heads: Tensor | Factored, take: Take) -> Tensor | Factored:
    return Factored(*map(take, heads)) if isinstance(heads, Factored) else take(heads)


def whole(heads: Tensor | Factored) -> Tensor:
    """Multiply factored heads out, to `[batch, time, heads, width]`."""
    if not isinstance(heads, Factored):
        return heads
    if not heads.mix.is_cpu:
        return heads.mix @ heads.rows
    with torch.autocast("cpu", enabled=False):  # a CPU's bf16 products are slow when this small
        wide = torch.promote_types(heads.mix.dtype, torch.float32)
        return (heads.mix.to(wide) @ heads.rows.to(wide)).to(heads.rows.dtype)
