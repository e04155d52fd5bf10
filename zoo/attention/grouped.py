"""Multi-Head, Multi-Query and Grouped-Query Attention.

arXiv 1706.03762, 1911.02150 and 2305.13245. With `g` key heads (`H`, 1, or in between):

    attend(rope(Wq x), rope(Wk x), Wv x)

Cache: 2gh.
"""

from typing import Any, Self

from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention, split_heads
from zoo.attention.division import by_head
from zoo.attention.norm import RMSNorm
from zoo.attention.original import Heads, Original
from zoo.attention.rope import require_even
from zoo.attention.sharding import keep_outputs, serving, share
from zoo.attention.site import Site
from zoo.attention.sizes import key_heads, option
from zoo.attention.strategy import State
from zoo.errors import ZooError


class GQA(Attention):
    """Grouped-Query Attention.

    Args:
        kv_heads: Key and value heads. Default: the largest divisor of n_heads up to n_heads / 4.
        qk_norm: RMS-norm each head of the queries and keys, before RoPE.
        rope_dim: How many of a head's first columns RoPE turns. Default: all.
        bias: Give the query, key and value projections a bias.
    """

    paper = "arXiv 2305.13245"

    def __init__(
        self,
        site: Site,
        kv_heads: int | None = None,
        qk_norm: bool = False,
        rope_dim: int | None = None,
        bias: bool = False,
    ) -> None:
        d, h, g = site.d_model, site.head_dim, key_heads(site, kv_heads)
        r = option("rope_dim", rope_dim, h)
        if r > h:
            raise ZooError(f"attention_args.rope_dim ({r}) must be at most head_dim ({h}).")
        if site.rope:
            require_even("head_dim" if rope_dim is None else "attention_args.rope_dim", r)
        super().__init__(site, qk_dim=h, v_dim=h, rope_dim=r)
        self.head_dim, self.kv_heads, self.per_group = h, g, site.n_heads // g
        self.q = by_head(nn.Linear(d, site.n_heads * h, bias), h)
        self.k = by_head(nn.Linear(d, g * h, bias), h)
        self.v = by_head(nn.Linear(d, g * h, bias), h)
        self.q_norm = RMSNorm(h, eps=site.norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(h, eps=site.norm_eps) if qk_norm else None

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q, k, v = (split_heads(w(x), self.head_dim) for w in (self.q, self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (ctx.rope(heads, first=self.rope_dim) for heads in (q, k))
        return q, {"k": k, "v": v}

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer, groups = self.copy_for_heads(heads), serving(heads, self.per_group)
        for weights, kept in ((layer.q, heads), (layer.k, groups), (layer.v, groups)):
            keep_outputs(weights, kept, self.head_dim)
        layer.kv_heads = len(groups)
        return layer

    @classmethod
    def defaults_from(cls, original: Attention) -> dict[str, Any]:
        if not isinstance(original, GQA):
            return {}
        kept = {
            "qk_norm": original.q_norm is not None,
            "bias": original.q.bias is not None,
            "rope_dim": original.rope_dim if original.rope_dim < original.head_dim else None,
        }
        return {option: value for option, value in kept.items() if value}

    def start_from(self, original: Original) -> None:
        if self.q_norm is not None or self.q.bias is not None:  # no mixture commutes with these
            self._average(original.layer)
        elif original.heads is not None:
            turning = self.rope_dim if self.site.rope else 0
            heads = original.regroup(self.kv_heads, self.head_dim, turning)
            for ours, maps in (self.q, heads.q / self.scale), (self.k, heads.k), (self.v, heads.v):
                ours.weight.copy_(maps.flatten(0, 1))
            self.output.weight.copy_(heads.joined_output)

    def _average(self, old: Attention) -> None:
        """Mean-pool the old key and value heads, as the GQA paper does."""
        n, h = self.site.n_heads, self.head_dim
        if not isinstance(old, GQA) or (old.site.n_heads, old.head_dim) != (n, h):
            return
        theirs = dict(old.named_parameters())
        for name, ours in self.named_parameters():
            if name.startswith(("k.", "v.")) and name in theirs:
                each = theirs[name].unflatten(0, (-1, h)).repeat_interleave(old.per_group, dim=0)
                ours.copy_(each.unflatten(0, (self.kv_heads, -1)).mean(dim=1).flatten(0, 1))

    def as_heads(self, original: Original) -> Heads:
        def maps(weights: nn.Linear, norm: RMSNorm | None) -> Tensor:
            def columns(x: Tensor) -> Tensor:
                return norm(split_heads(weights(x), h)).flatten(1) if norm else weights(x)

            plain = norm is None and weights.bias is None
            whole = weights.weight.double() if plain else original.as_map(columns)
            return whole.unflatten(0, (-1, h)).repeat_interleave(n * h // len(whole), dim=0)

        n, h = self.site.n_heads, self.head_dim
        q, k, v = maps(self.q, self.q_norm), maps(self.k, self.k_norm), maps(self.v, None)
        output = split_heads(self.output.weight.double(), h).transpose(0, 1)
        return Heads(q * self.scale, k, v, output, self.rope_dim)


class MHA(GQA):
    """Multi-Head Attention."""

    paper = "arXiv 1706.03762"

    def __init__(
        self, site: Site, qk_norm: bool = False, rope_dim: int | None = None, bias: bool = False
    ) -> None:
        super().__init__(site, site.n_heads, qk_norm, rope_dim, bias)


class MQA(GQA):
    """Multi-Query Attention."""

    paper = "arXiv 1911.02150"

    def __init__(
        self, site: Site, qk_norm: bool = False, rope_dim: int | None = None, bias: bool = False
    ) -> None:
        super().__init__(site, 1, qk_norm, rope_dim, bias)
