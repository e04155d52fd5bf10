"""Forgetting Attention (Lin et al., arXiv 2503.02130): each head has a forget gate, and no RoPE.

    score(t, s) = q · k / √h + Σ log sigmoid(w · x + b) over the tokens from s + 1 to t

Cache: GQA's, and each head's running sum.
"""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class Forgetting(zoo.attention.GQA):
    """Forgetting Attention."""

    def __init__(self, site: zoo.Site, **options: Any) -> None:
        super().__init__(replace(site, rope=False), **options)
        self.forget = zoo.undivided(nn.Linear(site.d_model, site.n_heads))

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, zoo.State]:
        q, state = super().project(x, ctx)
        log_f = F.logsigmoid(self.forget(x).float())  # a long sum needs float32
        zero = log_f.new_zeros(len(x), self.site.n_heads)
        total = ctx.recur("sum", zero, add_one, log_f, scan=running_sum)
        return q, state | {"total": total}

    def mix(self, q: Tensor, state: zoo.State, ctx: zoo.Context) -> Tensor:
        def forget(score: Tensor, batch: Tensor, head: Tensor, t: Tensor, s: Tensor) -> Tensor:
            return score + (state["total"][batch, t, head] - state["total"][batch, s, head])

        return ctx.attend(q, state["k"], state["v"], scale=self.scale, score_mod=forget)


def add_one(before: Tensor, log_f: Tensor) -> tuple[Tensor, Tensor]:
    total = before + log_f
    return total, total  # the token's output, and the next state


def running_sum(before: Tensor, starts: Tensor, log_f: Tensor) -> tuple[Tensor, Tensor]:
    total = before[:, None] + log_f.cumsum(dim=1)  # only differences within a document are used
    return total, total[:, -1]
