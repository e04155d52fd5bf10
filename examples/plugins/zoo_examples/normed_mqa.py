"""A whole plugin: it only says what each token leaves behind."""

import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class NormedMQA(zoo.Attention):
    """Multi-query attention with unit-RMS queries and keys."""

    def __init__(self, site: zoo.Site, dim: int | None = None) -> None:
        dim = dim or site.head_dim
        super().__init__(site, qk_dim=dim, v_dim=dim)
        self.dim = dim
        self.qkv = nn.Linear(site.d_model, (site.n_heads + 2) * dim, bias=False)
        zoo.by_head(self.qkv, dim)  # for Muon

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, zoo.State]:
        qk, v = self.qkv(x).unflatten(-1, (-1, self.dim)).tensor_split([-1], dim=2)
        q, k = ctx.rope(F.rms_norm(qk, (self.dim,))).tensor_split([-1], dim=2)
        return q, {"k": k, "v": v}
