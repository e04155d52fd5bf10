"""Grouped-Tied Attention, arXiv 2505.21487.

Each of `g` value heads also serves as most of its key. The rest, of width `r`, is one rotary vector
for all heads:

    v = Wkv x      k = [first h - r columns of v | rope(Wr x)]      q = Wq x, RoPE on its last r

Cache: gh + r.
"""

from typing import Self

import torch
from torch import Tensor

from zoo.attention.context import Context
from zoo.attention.contract import Attention, any_order, linear, split_heads
from zoo.attention.division import by_head
from zoo.attention.original import Original
from zoo.attention.sharding import keep_outputs, serving, share
from zoo.attention.site import Site
from zoo.attention.sizes import key_heads, rotary_width
from zoo.attention.strategy import State
from zoo.errors import ZooError


class GTA(Attention):
    """Grouped-Tied Attention.

    Args:
        kv_heads: Tied heads. Default: the largest divisor of n_heads up to n_heads / 4.
        rope_dim: Width of the shared rotary part of the key. Default: head_dim / 2.
    """

    paper = "arXiv 2505.21487"

    def __init__(
        self, site: Site, kv_heads: int | None = None, rope_dim: int | None = None
    ) -> None:
        d, h = site.d_model, site.head_dim
        g, r = key_heads(site, kv_heads), rotary_width(site, rope_dim)
        if r >= h:
            raise ZooError(f"attention_args.rope_dim ({r}) must be less than head_dim ({h}).")
        super().__init__(site, qk_dim=h, v_dim=h, rope_dim=r)
        self.head_dim, self.tied, self.per_group = h, h - r, site.n_heads // g
        self.kv_heads = g
        self.q = by_head(linear(d, site.n_heads * h), h)
        self.kv = by_head(linear(d, g * h), h)
        self.k_rope = by_head(linear(d, r), r)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q = ctx.rope(split_heads(self.q(x), self.head_dim), last=self.rope_dim)
        v, k_rope = split_heads(self.kv(x), self.head_dim), self.k_rope(x)[:, :, None]
        return q, {"v": v, "k_rope": ctx.rope(k_rope)}

    @any_order
    def mix(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        v = state["v"]
        return ctx.attend(q, v[..., : self.tied], v, state["k_rope"], scale=self.scale)

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer = self.copy_for_heads(heads)
        keep_outputs(layer.q, heads, self.head_dim)
        keep_outputs(layer.kv, serving(heads, self.per_group), self.head_dim)
        return layer

    def start_from(self, original: Original) -> None:
        """Each tied head serves the values and the unrotated keys, the keys by its first part."""
        if original.heads is None:
            return
        rotary_q, rotary_k, rest = original.share_key(self.rope_dim)
        self.k_rope.weight.copy_(rotary_k)
        h, d = self.head_dim, self.site.d_model
        q, output = self.q.weight.view(-1, h, d), self.output.weight.view(d, -1, h).transpose(0, 1)
        for group, kv in enumerate(self.kv.weight.view(-1, h, d)):
            among = slice(group * self.per_group, (group + 1) * self.per_group)
            heads = rest.only(among)
            keys, values = original.weighted(heads)
            v = original.principal(torch.cat([keys, values], dim=1), h)
            k = original.principal(original.through(keys, v) @ v, self.tied)
            kv.copy_(v := original.principal(v, h, first=k))
            plain_q = original.through(heads.k, v[: self.tied]).mT @ heads.q
            q[among] = torch.cat([plain_q, rotary_q[among]], dim=1) / self.scale
            output[among] = heads.output @ original.through(heads.v, v)
