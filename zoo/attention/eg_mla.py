"""Embedding-Gated Multi-head Latent Attention, arXiv 2509.16686.

MLA, whose expanded keys and values are gated by the id of the token that they belong to:

    [k | v] = LayerNorm((W_up z) · (W_gate E[id]))

The rotary key is not gated. Cache: c + r, and each token's id once.

The paper has no public code, and these are our reading of its summaries: the norm spans all heads,
the gate has no activation, and the layers of a group use the first one's latent and rotary key.
"""

from torch import Tensor, nn

from zoo.attention.context import Context, State
from zoo.attention.contract import Site, linear
from zoo.attention.latent import MLA
from zoo.attention.sizes import multiple_of_8, option
from zoo.errors import ZooError


class EGMLA(MLA):
    """Embedding-Gated Multi-head Latent Attention.

    Args:
        kv_rank: Width of the cached latent. Default: head_dim.
        gate_dim: Width of each layer's embedding table. Default: d_model / 3.
        layer_group: How many consecutive layers share one cache. 0 and 1 mean no sharing.
    """

    paper = "arXiv 2509.16686"

    def __init__(
        self,
        site: Site,
        kv_rank: int | None = None,
        q_rank: int | None = None,
        rope_dim: int | None = None,
        scale_latents: bool = True,
        gate_dim: int | None = None,
        layer_group: int = 0,
    ) -> None:
        if layer_group < 0:
            raise ZooError(f"attention_args.layer_group must be 0 or more, not {layer_group}.")
        kv_rank = option("kv_rank", kv_rank, site.head_dim)
        gate_dim = option("gate_dim", gate_dim, multiple_of_8(site.d_model / 3))
        super().__init__(site, kv_rank, q_rank, rope_dim, scale_latents)
        width = site.n_heads * 2 * site.head_dim
        self.table = nn.Embedding(site.vocab_size, gate_dim)
        self.gate = linear(gate_dim, width)
        self.gate_norm = nn.LayerNorm(width, eps=1e-6)
        self.reads_previous = site.layer % max(layer_group, 1) > 0
        if self.reads_previous:
            del self.kv_down, self.kv_norm

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        if ctx.previous is not None:
            return self.queries(x, ctx), ctx.previous
        return super().project(x, ctx)

    def expand(self, z: Tensor, ctx: Context) -> Tensor:
        return self.gate_norm(super().expand(z, ctx) * self.gate(self.table(ctx.tokens)))
