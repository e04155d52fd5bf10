"""MiniMax-M3's sparse attention, as transformers runs it: a router that chooses blocks.

An indexer has one query `u = norm(Wq x)` for each key head, and one key `κ = norm(Wk x)`. Both are
rotated as the attention's are.

    I(t, s) = u(t) · κ(s) / √width      a block's score is its largest I

The heads that share a key head read their `top_k` blocks, the query's own among them. The indexer
learns only from KL(those heads' attention ‖ softmax(I)).

Cache: the attention layer's own, and `κ` for each token.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from zoo.attention.context import Context
from zoo.attention.contract import linear, split_heads
from zoo.attention.division import by_head
from zoo.attention.indexing import Index
from zoo.attention.keys import Read
from zoo.attention.norm import RMSNorm
from zoo.attention.router import Router, RouterSite
from zoo.attention.sharding import keep_outputs, serving, share
from zoo.attention.sizes import option
from zoo.attention.strategy import State
from zoo.kernels import Blocks, Routing


class MSA(Router):
    """MiniMax's block indexer.

    Args:
        width: Width of the indexer's queries and key. Default: head_dim.
    """

    paper = "MiniMax-M3, as transformers runs it"

    def __init__(self, site: RouterSite, routing: Routing, width: int | None = None) -> None:
        super().__init__(site, routing)
        self.width = option("width", width, site.head_dim, "routing.router_args")
        self.rope_dim = min(site.rope_dim, self.width)
        self.q = by_head(linear(site.d_model, site.kv_heads * self.width), self.width)
        self.k = by_head(linear(site.d_model, self.width), self.width)
        self.q_norm = RMSNorm(self.width, eps=site.norm_eps)
        self.k_norm = RMSNorm(self.width, eps=site.norm_eps)

    @classmethod
    def defaults_for(cls, seq_len: int | None) -> dict[str, Any]:
        return super().defaults_for(seq_len) | {"warmup": 0.01}

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        u = self.q_norm(split_heads(self.q(x.detach()), self.width))
        kappa = self.k_norm(split_heads(self.k(x.detach()), self.width))
        return ctx.rope(u, first=self.rope_dim), {"k": ctx.rope(kappa, first=self.rope_dim)}

    def choose(self, q: Tensor, state: State, read: Read, ctx: Context) -> Blocks:
        index = Index(_dots, state["k"], (q,))
        chosen = ctx.top_blocks_of(index, self.block_size, self.top_k - 1)
        ctx.train_index("indexer", index, read._replace(chosen=chosen))
        return chosen

    def shard(self, rank: int, ranks: int) -> Self:
        router, groups = copy.deepcopy(self), self.site.kv_heads
        keep_outputs(router.q, serving(share(groups * ranks, rank, ranks), ranks), self.width)
        return router


def _dots(kappa: Tensor, u: Tensor) -> Tensor:
    return torch.einsum("btgw,bsw->btgs", u * u.size(3) ** -0.5, kappa[:, :, 0])
