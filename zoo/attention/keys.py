"""Ways to hand keys and values to `Context` without building all of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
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
    if not isinstance(heads, Factored):
        return heads
    if not heads.mix.is_cpu:
        return heads.mix @ heads.rows
    with torch.autocast("cpu", enabled=False):  # a CPU's bf16 products are slow when this small
        wide = torch.promote_types(heads.mix.dtype, torch.float32)
        return (heads.mix.to(wide) @ heads.rows.to(wide)).to(heads.rows.dtype)
