"""Sigmoid attention (Ramapuram et al., arXiv 2409.04431): each key is weighed on its own.

    head = Σ over the visible keys of sigmoid(q · k / √h + bias) v

The paper's bias is -log(length). Here it is -log of the number of keys that the query sees, so
that a token's output does not depend on how much text follows it. Cache: 2Hh.
"""

import torch
from torch import Tensor, nn

import zoo


class Sigmoid(zoo.Attention):
    """Sigmoid attention."""

    paper = "arXiv 2409.04431"
    honours_masks = True  # `mix` obeys ctx.mask, so routing and document masks are allowed

    def __init__(self, site: zoo.Site) -> None:
        super().__init__(site, qk_dim=site.head_dim, v_dim=site.head_dim)
        self.head_dim = site.head_dim
        self.qkv = nn.Linear(site.d_model, 3 * site.n_heads * site.head_dim, bias=False)
        zoo.by_head(self.qkv, site.head_dim)

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, zoo.State]:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).chunk(3, dim=2)
        return ctx.rope(q), {"k": ctx.rope(k), "v": v}

    def mix(self, q: Tensor, state: zoo.State, ctx: zoo.Context) -> Tensor:
        visible = ctx.mask(q, state["k"])  # [batch, heads or 1, queries, keys]
        scores = torch.einsum("bthd,bshd->bhts", q, state["k"]) * self.scale
        weights = (scores - visible.sum(dim=-1, keepdim=True).log()).sigmoid() * visible
        return torch.einsum("bhts,bshd->bthd", weights.to(q.dtype), state["v"])
