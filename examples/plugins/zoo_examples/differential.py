"""Differential attention (Ye et al., arXiv 2410.05258): two softmaxes, subtracted.

    head = norm(attend(q₁, k₁, v) - λ attend(q₂, k₂, v)) · (1 - λ₀)
    λ = exp(λq₁ · λk₁) - exp(λq₂ · λk₂) + λ₀,  where λ₀ = 0.8 - 0.6 exp(-0.3 layer)

Each half of a head is half as wide, so parameters and cache are those of MHA: 2Hh.
"""

import math

import torch
from torch import Tensor, nn

import zoo


class Differential(zoo.Attention):
    """Differential attention."""

    paper = "arXiv 2410.05258"
    lambda_0: Tensor

    def __init__(self, site: zoo.Site) -> None:
        h = site.head_dim
        super().__init__(site, qk_dim=h // 2, v_dim=h)
        self.head_dim = h
        self.qkv = nn.Linear(site.d_model, 3 * site.n_heads * h, bias=False)
        zoo.by_head(self.qkv, *[h // 2] * 4 * site.n_heads, *[h] * site.n_heads)
        self.lambdas = nn.ParameterList(0.1 * torch.randn(h // 2) for _ in range(4))
        self.norm = zoo.RMSNorm(h)
        # A tensor, so that one compiled graph serves every layer.
        self.register_buffer("lambda_0", torch.tensor(0.8 - 0.6 * math.exp(-0.3 * site.layer)))

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, zoo.State]:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        q, k = (ctx.rope(t.unflatten(-1, (-1, self.head_dim // 2))) for t in (q, k))
        return q, {"k": k, "v": v.unflatten(-1, (-1, self.head_dim))}

    def mix(self, q: Tensor, state: zoo.State, ctx: zoo.Context) -> Tensor:
        first, second = (
            ctx.attend(q_half, k_half, state["v"], scale=self.scale)
            for q_half, k_half in zip(q.chunk(2, dim=2), state["k"].chunk(2, dim=2), strict=True)
        )
        q1, k1, q2, k2 = self.lambdas
        weight = (q1 * k1).sum().exp() - (q2 * k2).sum().exp() + self.lambda_0
        return self.norm(first - weight * second) * (1 - self.lambda_0)
