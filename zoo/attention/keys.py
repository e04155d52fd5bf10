"""Ways to hand keys and values to `Context` without building all of them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Factored(NamedTuple):
    """Heads as mixtures of a few shared rows. A decoding step reads them in this form."""

    mix: Tensor  # [batch, time, heads, rank]
    rows: Tensor  # [batch, time, rank, width]


class Keys(NamedTuple):
    """The arguments of `Context.attend` that come from the state."""

    k: Tensor
    v: Tensor
    k_shared: Tensor | None = None


Take = Callable[[Tensor], Tensor]
"""Picks some tokens out of any `[batch, time, ...]` tensor."""

Rebuild = Callable[[Take], Keys]
"""Builds the keys and values of just the tokens that `Take` picks."""


def whole(heads: Tensor | Factored) -> Tensor:
    return heads.mix @ heads.rows if isinstance(heads, Factored) else heads
