"""Embedding-Gated Multi-head Latent Attention, arXiv 2509.16686.

MLA, whose expanded keys and values are gated by the id of the token that they belong to:

    [k | v] = LayerNorm((W_up z) · (W_gate E[id]))

The rotary key is not gated. Cache: c + r, and each token's id once.

The paper has no public code, and these are our reading of its summaries: the norm spans all heads,
the gate has no activation, and the layers of a group use the first one's latent and rotary key.
"""

from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import any_order, linear
from zoo.attention.division import by_head
from zoo.attention.keys import Keys, Take
from zoo.attention.latent import MLA
from zoo.attention.original import Original
from zoo.attention.sharding import CannotShard
from zoo.attention.site import Site
from zoo.attention.sizes import multiple_of_8, option
from zoo.attention.strategy import State
from zoo.errors import ZooError


class EGMLA(MLA):
    """Embedding-Gated Multi-head Latent Attention.

    Args:
        kv_rank: Width of the cached latent. Default: head_dim.
        gate_dim: Width of each layer's embedding table. Default: d_model / 3.
        layer_group: How many consecutive layers share one cache. 0 and 1 mean no sharing.
    """

    paper = "arXiv 2509.16686"
    decode_replaces = ("mix",)

    def __init__(
        self,
        site: Site,
        kv_rank: int | None = None,
        q_rank: int | None = None,
        rope_dim: int | None = None,
        scale_latents: bool = True,
        gate_dim: int | None = None,
        layer_group: int = 0,
        value_dim: int | None = None,
    ) -> None:
        if layer_group < 0:
            raise ZooError(f"attention_args.layer_group must be 0 or more, not {layer_group}.")
        kv_rank = option("kv_rank", kv_rank, site.head_dim)
        gate_dim = option("gate_dim", gate_dim, multiple_of_8(site.d_model / 3))
        super().__init__(site, kv_rank, q_rank, rope_dim, scale_latents, value_dim)
        width = site.n_heads * (site.head_dim + self.value_dim)
        self.table = nn.Embedding(site.vocab_size, gate_dim)
        self.gate = by_head(linear(gate_dim, width), site.head_dim, self.value_dim)
        self.gate_norm = nn.LayerNorm(width, eps=1e-6)
        self.reads_previous = site.layer % max(layer_group, 1) > 0
        if self.reads_previous:
            del self.kv_down, self.kv_norm

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        if ctx.previous is None:
            return super().project(x, ctx)
        if "z" not in ctx.previous or ctx.previous["z"].shape[2:] != (1, self.kv_rank):
            raise ZooError(
                f"attention_args.layer_group makes layer {self.site.layer} use the latent of the "
                f"layer before it, which has none of width {self.kv_rank}."
            )
        return self.queries(x, ctx), ctx.previous

    def mix(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        keys = self.keys(state["z"], self.gate(self.table(ctx.tokens)), state["k_rope"])
        return ctx.attend(q, *keys, scale=self.scale)

    @any_order
    def decode(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        """The gate keeps W_up from folding into the query, so keys are rebuilt a tile at a time."""
        gates, ids = None, ctx.tokens
        if ctx.routing is None:  # every token is read, and those with the same id share a gate
            if ids.is_cpu:
                distinct, ids = ids.unique(return_inverse=True)
                gates = self.gate(self.table(distinct))
            elif ids.numel() > self.site.vocab_size:  # `unique` would wait on the host
                gates = self.gate(self.table.weight)

        def rebuild(take: Take) -> Keys:
            gate = (
                self.gate(self.table(take(ids))) if gates is None else F.embedding(take(ids), gates)
            )
            return self.keys(take(state["z"]), gate, take(state["k_rope"]))

        return ctx.attend_rebuilt(q, rebuild, scale=self.scale)

    def keys(self, z: Tensor, gate: Tensor, k_rope: Tensor) -> Keys:
        k, v = self.keys_and_values(self.gate_norm(self.expand(z) * gate))
        return Keys(k, v, k_rope)

    def shard(self, rank: int, ranks: int) -> Self:
        raise CannotShard("eg_mla cannot be split over ranks: its norm spans all heads.")

    def start_from(self, original: Original) -> None:
        """MLA's start, with a gate near 1 and a norm that keeps the usual size."""
        if self.reads_previous:
            return
        super().start_from(original)
        self.table.weight[:, 0] = self.gate.weight[:, 0] = 1
        z = self.kv_norm(self.kv_down(original.x)[..., : self.kv_rank]) * self.kv_gain
        self.gate_norm.weight.fill_(self.expand(z[:, :, None]).std(dim=2).mean())
