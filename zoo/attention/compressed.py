"""Compressed Sparse and Heavily Compressed Attention, arXiv 2606.19348.

Each token has one vector, which is both its key and its value, for all heads:

    q = norm of each head of Wq₂ norm(Wq₁ x)      e = norm(We x)

RoPE turns the last `r` columns of `q` and `e`, and turns those of the output back. A query reads a
window of such vectors, a sink, and entries that each compress `m` tokens, in one softmax:

    entry = rope(norm(Σ over the group of softmax(Wz x + bias) · Wc x)),  column by column

`hca` reads every complete entry. In `csa` an entry also pools the group before its own, and an
indexer with a compressor of its own chooses `top_k` entries, as `dsa` chooses tokens. The heads
fall in groups, each of which is mapped to a low rank before the output projection.

Cache: the window, and h / m for each token; for `csa`, also the indexer's width / m.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention, any_order, linear, split_heads
from zoo.attention.division import by_head, undivided
from zoo.attention.dsa import weighted_relu
from zoo.attention.indexing import Index
from zoo.attention.keys import Read, Tokens
from zoo.attention.norm import RMSNorm
from zoo.attention.site import Site
from zoo.attention.sizes import key_heads, multiple_of_8, option, rotary_width
from zoo.attention.strategy import State
from zoo.errors import ZooError
from zoo.kernels import merge


class HCA(Attention):
    """Heavily Compressed Attention.

    Args:
        size: Tokens in an entry. Default in training: a sixteenth of the length, from 8 to 128.
        window: Recent tokens that are read uncompressed, unless model.window is set. Default in
            training: as for size.
        q_rank: Rank of the query projection. Default: d_model / 2.
        rope_dim: The columns that RoPE turns. Default: head_dim / 2.
        groups: Head groups in the output. Default: n_heads' largest divisor up to n_heads / 4.
        out_rank: Rank of each group's output. Default: half of the group's width.
    """

    paper = "arXiv 2606.19348"
    overlap = False

    def __init__(
        self,
        site: Site,
        size: int = 128,
        window: int = 128,
        q_rank: int | None = None,
        rope_dim: int | None = None,
        groups: int | None = None,
        out_rank: int | None = None,
    ) -> None:
        d, heads, h, r = site.d_model, site.n_heads, site.head_dim, rotary_width(site, rope_dim)
        q_rank = option("q_rank", q_rank, multiple_of_8(d / 2))
        groups = key_heads(site, groups, "groups")
        out_rank = option("out_rank", out_rank, multiple_of_8(heads * h / groups / 2))
        if r > h:
            raise ZooError(f"attention_args.rope_dim ({r}) must be at most head_dim ({h}).")
        site = replace(site, window=site.window or option("window", window, 0), sink=True)
        super().__init__(site, qk_dim=h, v_dim=h, rope_dim=r, out_dim=groups * out_rank)
        self.size = option("size", size, 0)
        self.q_down, self.q_norm = undivided(linear(d, q_rank)), RMSNorm(q_rank, eps=site.norm_eps)
        self.q_up = by_head(linear(q_rank, heads * h), h)
        self.kv, self.kv_norm = by_head(linear(d, h), h), RMSNorm(h, eps=site.norm_eps)
        self.compressor = Compressor("entries", site, self.size, h, r, self.overlap)
        self.out_down = nn.Parameter(0.02 * torch.randn(groups, out_rank, heads * h // groups))
        undivided(self, weight="out_down")

    @classmethod
    def defaults_for(cls, seq_len: int) -> dict[str, Any]:
        return dict.fromkeys(("size", "window"), min(128, max(8, seq_len // 16)))

    def project(self, x: Tensor, ctx: Context) -> tuple[Any, State]:
        h, r, latent = self.site.head_dim, self.rope_dim, self.q_norm(self.q_down(x))
        q = F.rms_norm(split_heads(self.q_up(latent), h), [h], eps=self.site.norm_eps)
        q, entries = ctx.rope(q.to(latent.dtype), last=r), self.compressor(x, ctx)
        chosen = self.choose(x, latent, Read(q, (entries, entries, None), self.scale), ctx)
        e = ctx.rope(self.kv_norm(self.kv(x))[:, :, None], last=r)
        return (q, entries, chosen, ctx.positions), {"e": e}

    def choose(self, x: Tensor, latent: Tensor, read: Read, ctx: Context) -> Tokens | None:
        """The entries that each query reads, or None for all."""
        return None

    @any_order
    def mix(self, q: Any, state: State, ctx: Context) -> Tensor:
        q, entries, chosen, positions = q
        near = ctx.attend(q, state["e"], state["e"], scale=self.scale, return_lse=True)
        far = ctx.attend_pooled(q, entries, entries, self.size, scale=self.scale, chosen=chosen)
        heads = ctx.rope(merge(near, far)[0], -positions, last=self.rope_dim)
        grouped = heads.flatten(2).unflatten(2, (len(self.out_down), -1))
        return torch.einsum("btgi,gri->btgr", grouped, self.out_down)


class CSA(HCA):
    """Compressed Sparse Attention.

    Args:
        size: Tokens in an entry's own group.
        top_k: Entries that a query reads. Default in training: a 32nd of the length, from 4 to 512.
        index_heads: The indexer's query heads. Default: n_heads / 2, and at least 4.
        index_width: Width of the indexer's queries and entries. Default: head_dim.
    """

    overlap = True

    def __init__(
        self,
        site: Site,
        size: int = 4,
        top_k: int = 512,
        index_heads: int | None = None,
        index_width: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(site, size=size, **options)
        heads = option("index_heads", index_heads, max(4, site.n_heads // 2))
        self.width = option("index_width", index_width, site.head_dim)
        self.top_k, r = option("top_k", top_k, 0), min(self.rope_dim, self.width)
        self.index_q = by_head(linear(self.q_up.in_features, heads * self.width), self.width)
        self.index_weights = undivided(linear(site.d_model, heads))
        self.index_compressor = Compressor("index", site, size, self.width, r, overlap=True)

    @classmethod
    def defaults_for(cls, seq_len: int) -> dict[str, Any]:
        window = super().defaults_for(seq_len)["window"]
        return {"window": window, "top_k": min(512, max(4, seq_len // 32))}

    def choose(self, x: Tensor, latent: Tensor, read: Read, ctx: Context) -> Tokens:
        x, compressor = x.detach(), self.index_compressor
        u = split_heads(self.index_q(latent.detach()), self.width)
        queries = ctx.rope(u, last=compressor.rope_dim), self.index_weights(x)
        index = Index(weighted_relu, compressor(x, ctx), queries, pooled=self.size)
        chosen = ctx.top_keys(index, self.top_k)
        ctx.train_index("indexer", index, read._replace(chosen=chosen))
        return chosen


class Compressor(nn.Module):
    """Pools each `size` tokens into one entry, by a softmax over them in each column.

    With `overlap`, the projections are twice as wide, and their first half goes to the next entry.
    """

    def __init__(
        self, name: str, site: Site, size: int, width: int, rope_dim: int, overlap: bool
    ) -> None:
        super().__init__()
        self.name, self.size, self.rope_dim, self.overlap = name, size, rope_dim, overlap
        columns = 2 * width if overlap else width
        self.values = by_head(linear(site.d_model, columns), width)
        self.logits = undivided(linear(site.d_model, columns))
        self.bias = nn.Parameter(torch.zeros(size, columns))
        undivided(self, weight="bias")
        self.norm = RMSNorm(width, eps=site.norm_eps)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        """The entries, as `[batch, slots, 1, width]`."""
        both = torch.stack([self.values(x), self.logits(x)], dim=2)
        if self.overlap:
            for_next, own = both.chunk(2, dim=3)
            both = torch.cat([ctx.lookback(self.name, for_next, self.size)[-1], own], dim=3)

        def entry(both: Tensor, positions: Tensor) -> Tensor:
            values, logits = both.unbind(3)  # [batch, groups, size, columns]
            logits, start = logits.float() + self.bias, positions[:, :, 0]
            if self.overlap:
                before, own = logits.chunk(2, dim=3)
                before = before.where(start[..., None, None] > 0, -torch.inf)
                values, logits = torch.cat(values.chunk(2, dim=3), 2), torch.cat([before, own], 2)
            pooled = (logits.softmax(dim=2) * values).sum(dim=2, keepdim=True).to(both.dtype)
            return ctx.rope(self.norm(pooled), start, last=self.rope_dim)

        return ctx.pool(self.name, self.size, entry, both, ctx.positions)
