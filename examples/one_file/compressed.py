"""Multi-query attention over a short window and over pooled entries, in one softmax.

Each entry is the mean key and value of `size` tokens. Cache: the window, and 2h / size a token.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import zoo


class Compressed(zoo.attention.MQA):
    """A window, and the means of all earlier tokens.

    Args:
        size: Tokens in an entry. The window is twice that, unless model.window is set.
    """

    def __init__(self, site: zoo.Site, size: int = 8) -> None:
        super().__init__(replace(site, window=site.window or 2 * size))
        self.size = size

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Any, zoo.State]:
        q, state = super().project(x, ctx)
        both = torch.cat([state["k"], state["v"]], dim=2)
        return (q, ctx.pool("entries", self.size, lambda kv: kv.mean(dim=2), both)), state

    @zoo.attention.any_order
    def mix(self, q: Any, state: zoo.State, ctx: zoo.Context) -> Tensor:
        q, entries = q
        near = ctx.attend(q, state["k"], state["v"], scale=self.scale, return_lse=True)
        k, v = entries.chunk(2, dim=2)
        return zoo.kernels.merge(near, ctx.attend_pooled(q, k, v, self.size, scale=self.scale))[0]
