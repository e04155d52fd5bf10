"""A variant is what each token leaves behind, and how a query reads it."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor, nn

from zoo.attention.context import Context, State
from zoo.attention.sharding import keep_inputs, keep_outputs
from zoo.errors import ZooError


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

    def decode(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        """The result of `mix` for one new token per row, more cheaply over a long cache."""
        return self.mix(q, state, ctx)

    def shard(self, rank: int, ranks: int) -> Self:
        """One rank's slice of this layer, such that the slices' outputs sum to this layer's."""
        raise CannotShard(f"{type(self).__name__} cannot be split over ranks: it has no `shard`.")

    def copy_for_heads(self, heads: range) -> Self:
        """The start of a `shard`: a copy whose gate and output projection serve only `heads`."""
        layer, width = copy.deepcopy(self), self.output.in_features // self.site.n_heads
        layer.site = replace(self.site, n_heads=len(heads))
        keep_inputs(layer.output, heads, width)
        if layer.output_gate is not None:
            keep_outputs(layer.output_gate, heads, width)
        return layer

    def init_weights(self) -> None:
        """Called after the zoo's own initialisation, to depart from it."""

    def forward(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q, state = self.project(x, ctx)
        if ctx.remember is None:
            heads = self.mix(q, state, ctx)
        else:
            cached, ctx = ctx.remember(state)
            heads = (self.mix if ctx.reader is None else self.decode)(q, cached, ctx)
        heads = heads.flatten(2)
        if self.output_gate is not None:
            heads = heads * self.output_gate(x).sigmoid()
        return self.output(heads), state

    def __init_subclass__(cls) -> None:
        # An inherited shortcut would silently compute the parent's mathematics.
        own = vars(cls).keys()
        if "mix" in own and "decode" not in own:
            cls.decode = Attention.decode  # type: ignore[method-assign]
        if {"project", "mix"} & own and "shard" not in own:
            cls.shard = Attention.shard  # type: ignore[method-assign]


class CannotShard(ZooError):
    """The variant has no tensor-parallel form."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def split_heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width))
