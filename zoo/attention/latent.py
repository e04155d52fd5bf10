"""Multi-head Latent, Grouped Latent and Multi-Head Low-Rank Attention.

arXiv 2405.04434, 2505.21487 and 2603.02188. They differ in two integers, `n` latents and `b`
branches. With a latent width `c` and a rotary width `r`:

    q = Wq₂ (norm(Wq₁ x) · √(d / q_rank)), each head [h plain | r rotary]
    [z | k_rope] = Wkv x, where z is n latents, each normed and multiplied by √(d / (c/n))

There are bH virtual heads. Virtual head j has the query of head j mod H, expands latent
j div (bH/n) to its own [k | v], and takes its own softmax:

    head = Σ over its b branches of attend(q, [k | rope(k_rope)], v) / √b

Cache: c + r.
"""

import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention, any_order, linear, split_heads
from zoo.attention.division import by_head, undivided
from zoo.attention.norm import RMSNorm
from zoo.attention.original import Heads, Original, steadied
from zoo.attention.sharding import keep_outputs, part, serving, share
from zoo.attention.site import Site
from zoo.attention.sizes import multiple_of_8, option, rotary_width
from zoo.attention.strategy import State
from zoo.errors import ZooError


class MLA(Attention):
    """Multi-head Latent Attention.

    Args:
        kv_rank: Width of all the cached latents together. Default: 4 * head_dim.
        q_rank: Rank of the query projection. Default: d_model / 2, or / 3 with several latents.
            0 projects the queries straight from the input.
        rope_dim: Width of the shared rotary key. Default: head_dim / 2.
        scale_latents: Scale the normed latents up to the variance that d_model inputs would give.
        value_dim: Width of a head's values. Default: head_dim.
        norm_latents: Norm the cached latents, as DeepSeek does.
    """

    paper = "arXiv 2405.04434"
    latents, branches = 1, 1
    decode_replaces: ClassVar[tuple[str, ...]] = "mix", "expand"

    def __init__(
        self,
        site: Site,
        kv_rank: int | None = None,
        q_rank: int | None = None,
        rope_dim: int | None = None,
        scale_latents: bool = True,
        value_dim: int | None = None,
        norm_latents: bool = True,
    ) -> None:
        d, heads, h, n, b = site.d_model, site.n_heads, site.head_dim, self.latents, self.branches
        c, r = option("kv_rank", kv_rank, 4 * h), rotary_width(site, rope_dim)
        v = option("value_dim", value_dim, h)
        if q_rank != 0:
            q_rank = option("q_rank", q_rank, multiple_of_8(d / 2 if n == 1 else d / 3))
        if c % n:
            raise ZooError(f"attention_args.kv_rank ({c}) must be a multiple of the {n} latents.")
        if b * heads % n:
            raise ZooError(f"n_heads ({heads}) must be a multiple of {n // b} for this variant.")
        super().__init__(site, qk_dim=h + r, v_dim=v, rope_dim=r)
        self.head_dim, self.kv_rank, self.branch_gain = h, c, 1 / math.sqrt(b)
        self.q_rank, self.value_dim = q_rank, v
        self.q_gain = math.sqrt(d / q_rank) if scale_latents and q_rank else 1.0
        self.kv_gain = math.sqrt(d / (c / n)) if scale_latents else 1.0
        self.kv_heads, self.query_latent_dim = n, q_rank or d
        self.q_down = undivided(linear(d, q_rank)) if q_rank else nn.Identity()
        self.q_norm = RMSNorm(q_rank) if q_rank else nn.Identity()
        self.q_up = by_head(linear(q_rank or d, heads * (h + r)), h + r)
        self.kv_down = by_head(linear(d, c + r), *[c // n] * n, r)
        self.kv_norm = RMSNorm(c, groups=n) if norm_latents else nn.Identity()
        self.kv_up = nn.Parameter(0.02 * torch.randn(n, b * heads // n * (h + v), c // n))
        by_head(self, h, v, weight="kv_up")

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        z, k_rope = self.kv_down(x).split([self.kv_rank, self.rope_dim], -1)
        z = (self.kv_norm(z) * self.kv_gain).unflatten(-1, (self.latents, -1))
        return self.queries(x, ctx), {"z": z, "k_rope": ctx.rope(k_rope[:, :, None])}

    def query_latent(self, x: Tensor) -> Tensor:
        return self.q_norm(self.q_down(x))

    def queries(self, x: Tensor, ctx: Context) -> Tensor:
        q = self.q_up(self.query_latent(x) * self.q_gain)
        widths = [self.head_dim, self.rope_dim]
        plain, rotary = split_heads(q, sum(widths)).split(widths, -1)
        return torch.cat([plain, ctx.rope(rotary)], -1)

    def expand(self, z: Tensor) -> Tensor:
        """Every virtual head's [k | v], side by side."""
        return torch.einsum("btnc,noc->btno", z, self.kv_up).flatten(2)

    def keys_and_values(self, expanded: Tensor) -> tuple[Tensor, ...]:
        widths = [self.head_dim, self.value_dim]
        return split_heads(expanded, sum(widths)).split(widths, -1)

    def mix(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        k, v = self.keys_and_values(self.expand(state["z"]))
        return self._merged(ctx.attend(self._virtual(q), k, v, state["k_rope"], scale=self.scale))

    @any_order
    def decode(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        """Attend over the latents themselves: q · (Wk z) = (q Wk) · z, and Σ p Wv z = Wv Σ p z."""
        h, v, z = self.head_dim, self.value_dim, state["z"]
        w_k, w_v = self.kv_up.view(-1, h + v, z.size(-1)).split([h, v], dim=1)
        plain, rotary = self._virtual(q).split([h, self.rope_dim], -1)
        folded = torch.cat([torch.einsum("btjh,jhc->btjc", plain, w_k), rotary], -1)
        read = ctx.attend(folded, z, z, state["k_rope"], scale=self.scale)
        return self._merged(torch.einsum("btjc,jhc->btjh", read, w_v))

    def _virtual(self, q: Tensor) -> Tensor:
        return q.repeat(1, 1, self.branches, 1) if self.branches > 1 else q

    def _merged(self, virtual: Tensor) -> Tensor:
        if self.branch_gain == 1:
            return virtual
        return virtual.unflatten(2, (self.branches, -1)).sum(2) * self.branch_gain

    def shard(self, rank: int, ranks: int) -> Self:
        """Split the virtual heads. A rank caches only the latents that its own ones read."""
        h, r, n_heads, width = self.head_dim, self.rope_dim, self.site.n_heads, self.kv_up.size(2)
        virtual = share(self.branches * n_heads, rank, ranks, "virtual heads")
        per_latent = self.branches * n_heads // self.latents
        latents, branches = serving(virtual, per_latent), serving(virtual, n_heads)
        heads, columns = _wrapped(virtual, n_heads), _wrapped(virtual, per_latent)
        layer = self.copy_for_heads(heads)
        layer.latents, layer.branches = len(latents), len(branches)
        layer.kv_rank = len(latents) * width
        keep_outputs(layer.q_up, heads, h + r)
        down = torch.cat([part(self.kv_down.weight, latents, width), self.kv_down.weight[-r:]])
        layer.kv_down.weight, layer.kv_down.out_features = nn.Parameter(down.detach()), len(down)
        by_head(layer.kv_down, *[width] * len(latents), r)
        if isinstance(norm := layer.kv_norm, RMSNorm):
            norm.weight, norm.groups = part(norm.weight, latents, width), len(latents)
        layer.kv_up = part(part(self.kv_up, latents, 1), columns, h + self.value_dim, dim=1)
        return layer

    @classmethod
    def defaults_from(cls, original: Attention) -> dict[str, Any]:
        """Full-rank queries, and half of the original's cache."""
        site = original.site
        rank = original.kv_heads * site.head_dim - rotary_width(site, None)
        if isinstance(original, MLA):
            rank = original.kv_rank // 2
        return {"q_rank": 0, "scale_latents": False, "kv_rank": multiple_of_8(rank)}

    def start_from(self, original: Original) -> None:
        """After TransMLA (arXiv 2502.07864).

        The heads' best common key keeps its rotation. Each latent is then the principal components
        of the other keys and the values of the heads that read it.
        """
        sizes = self.head_dim, self.value_dim
        if original.heads is None or (original.heads.k.size(1), original.heads.v.size(1)) != sizes:
            return
        rotary_q, rotary_k, heads = original.share_key(self.rope_dim)
        queries = torch.cat([heads.q, rotary_q], dim=1).flatten(0, 1) / self.scale
        if isinstance(self.q_down, nn.Linear):
            queries = original.queries_through(queries, self.q_down, self.q_norm) / self.q_gain
        self.q_up.weight.copy_(queries)
        served = self.branches * self.site.n_heads // self.latents
        firsts = range(0, self.site.n_heads, served)
        by_group = [self._latents_for(original, heads.only(slice(n, n + served))) for n in firsts]
        down, up = (torch.stack(each, dim=1) for each in zip(*by_group, strict=True))
        self.kv_up.copy_(up.flatten(0, 1) / self.kv_gain)
        self.kv_down.weight.copy_(torch.cat([steadied(down.flatten(0, 2), self.kv_norm), rotary_k]))
        self.output.weight.copy_(heads.joined_output)

    def _latents_for(self, original: Original, heads: Heads) -> tuple[Tensor, Tensor]:
        """By branch, a latent and its [k | v]. The components are dealt to the branches in turn."""
        b, normed = self.branches, isinstance(self.kv_norm, RMSNorm)
        shared = 1 if normed else 0  # each normed latent needs the constant column
        columns = original.principal(
            torch.cat(original.weighted(heads), dim=1),
            rank=b * (self.kv_up.size(2) - shared) + shared,
            first=original.constant if normed else None,
        )
        down = torch.stack(
            [torch.cat([columns[:shared], columns[shared + n :: b]]) for n in range(b)]
        )
        k, v = (original.through(maps, down[:, None]) for maps in (heads.k, heads.v))
        v[..., :shared] /= b
        return down, torch.cat([k, v / self.branch_gain], dim=2).flatten(1, 2)


def _wrapped(span: range, period: int) -> range:
    """The distinct values of `span` modulo `period`, where one's length divides the other's."""
    return range(span.start % period, (span.stop - 1) % period + 1)


class GLA2(MLA):
    """Grouped Latent Attention with two latents."""

    paper = "arXiv 2505.21487"
    latents = 2


class GLA4(MLA):
    """Grouped Latent Attention with four latents."""

    paper = "arXiv 2505.21487"
    latents = 4


class MLRA2(MLA):
    """Multi-Head Low-Rank Attention with two branches."""

    paper = "arXiv 2603.02188"
    latents, branches = 4, 2


class MLRA4(MLA):
    """Multi-Head Low-Rank Attention with four branches."""

    paper = "arXiv 2603.02188"
    latents, branches = 4, 4
