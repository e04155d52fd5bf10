"""Value residual (Zhou et al., arXiv 2410.17897): later layers blend in the first layer's values.

    v = (1 - λ) Wv x + λ v of layer 0,  with a learned λ that starts at a half

Cache: GQA's.
"""

from typing import Any

import torch
from torch import Tensor, nn

import zoo


class ValueResidual(zoo.attention.GQA):
    """GQA with a value residual from the first layer."""

    def __init__(self, site: zoo.Site, **options: Any) -> None:
        super().__init__(site, **options)
        if site.layer > 0:
            self.reads_layers = (0,)
            self.blend = nn.Parameter(torch.tensor([0.5]))

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, zoo.State]:
        q, state = super().project(x, ctx)
        for first in ctx.earlier:
            state["v"] = state["v"].lerp(first["v"], self.blend.to(state["v"].dtype))
        return q, state
