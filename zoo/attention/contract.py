"""A variant is what each token leaves behind, and how a query reads it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from zoo.attention.context import Context, State


@dataclass(frozen=True)
class Site:
    """What a layer knows when it is built."""

    d_model: int
    n_heads: int
    head_dim: int
    vocab_size: int = 256
    layer: int = 0
    output_gate: bool = False


class Attention(nn.Module, ABC):
    """The base class of every variant. The constructor's arguments after `site` are its options.

    Args:
        site: Where the layer sits.
        qk_dim: The width of queries and keys, which sets the softmax scale.
        v_dim: The width of each head's output.
        rope_dim: The width given to `ctx.rope`, if not `qk_dim`. Its angles are then computed once
            for all layers.
    """

    paper: ClassVar[str] = ""
    """Where the variant is published, for `zoo list`."""
    routed_by_default: ClassVar[bool] = False
    """Whether MoBA's routing is on when the recipe does not ask for it."""
    honours_masks: ClassVar[bool] = False
    """Set by a `mix` that does its own scoring and obeys `ctx.mask`."""
    reads_previous: bool = False
    """Set by a layer that needs `ctx.previous`. Otherwise that state is freed early."""

    def __init__(self, site: Site, *, qk_dim: int, v_dim: int, rope_dim: int | None = None) -> None:
        super().__init__()
        self.site = site
        self.scale = qk_dim**-0.5
        self.rope_dim = qk_dim if rope_dim is None else rope_dim
        width = site.n_heads * v_dim
        self.output_gate = linear(site.d_model, width) if site.output_gate else None
        self.output = linear(width, site.d_model)

    @abstractmethod
    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        """From `[batch, time, d_model]`, the queries and the `[batch, time, ...]` state."""

    def mix(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        """Read the state, giving `[batch, time, heads, v_dim]`."""
        return ctx.attend(q, state["k"], state["v"], scale=self.scale)

    def init_weights(self) -> None:
        """Called after the zoo's own initialisation, to depart from it."""

    def forward(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q, state = self.project(x, ctx)
        heads = self.mix(q, state, ctx).flatten(2)
        if self.output_gate is not None:
            heads = heads * self.output_gate(x).sigmoid()
        return self.output(heads), state


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def split_heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width))
