"""The base class of variants. A variant says what each token caches, and how a query reads that."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.division import undivided
from zoo.attention.original import Heads, Original
from zoo.attention.sharding import CannotShard, keep_inputs, keep_outputs, part
from zoo.attention.site import Site
from zoo.attention.strategy import State


def any_order[Method: Callable[..., Tensor]](method: Method) -> Method:
    """Marks a `mix` or `decode` that does not depend on the order of the cached tokens.

    With a window, the cache is a ring buffer. Such a method reads it in place. For any other, each
    step first copies it, oldest token first.
    """
    method.any_order = True  # type: ignore[attr-defined]
    return method


class Attention(nn.Module, ABC):
    """The base class of every variant. The constructor's arguments after `site` are its options.

    Args:
        site: The layer's sizes, its number and its shared options.
        qk_dim: The width of queries and keys, which sets the softmax scale.
        v_dim: The width of each head's output.
        rope_dim: The width given to `ctx.rope`, if not `qk_dim`. Its angles are then computed once
            for all layers.
        out_dim: The width of all that `mix` gives for a token, if not `n_heads * v_dim`.
    """

    paper: ClassVar[str] = ""
    """Where the variant is published, for `zoo list`."""
    routed_by_default: ClassVar[bool] = False
    """Whether routing is on when the recipe does not ask for it."""
    honours_masks: ClassVar[bool] = False
    """Set by a `mix` that does its own scoring and obeys `ctx.mask`."""
    decode_replaces: ClassVar[tuple[str, ...]] = ("mix",)
    """The methods that `decode` bypasses. A subclass that overrides one does not inherit it."""
    reads_previous: bool = False
    """Set by a layer that needs `ctx.previous`. Otherwise that state is freed early."""
    reads_layers: tuple[int, ...] = ()
    """The earlier layers whose states this one needs, as `ctx.earlier`."""
    kv_heads: int = 1
    """The number of key heads, or of latents, for a router that chooses for each of them."""
    query_latent_dim: int | None = None
    """The width of `query_latent`, if not `d_model`."""

    def __init__(
        self,
        site: Site,
        *,
        qk_dim: int,
        v_dim: int,
        rope_dim: int | None = None,
        out_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.site = site
        self.scale = qk_dim**-0.5
        self.rope_dim = qk_dim if rope_dim is None else rope_dim
        width = out_dim or site.n_heads * v_dim
        self.output_gate = undivided(linear(site.d_model, width)) if site.output_gate else None
        self.output = undivided(linear(width, site.d_model))
        if site.sink:
            self.sink = nn.Parameter(torch.zeros(site.n_heads))

    @classmethod
    def defaults_for(cls, seq_len: int) -> dict[str, Any]:
        """Options that follow from the training length. They are saved with the model."""
        return {}

    @abstractmethod
    def project(self, x: Tensor, ctx: Context) -> tuple[Any, State]:
        """From `[batch, time, d_model]`, the queries and the `[batch, time, ...]` state."""

    @any_order
    def mix(self, q: Any, state: State, ctx: Context) -> Tensor:
        """Read the state, giving `[batch, time, heads, v_dim]`."""
        return ctx.attend(q, state["k"], state["v"], scale=self.scale)

    def decode(self, q: Any, state: State, ctx: Context) -> Tensor:
        """The result of `mix` for one new token per row, more cheaply over a long cache."""
        return self.mix(q, state, ctx)

    def query_latent(self, x: Tensor) -> Tensor:
        """What the queries are made from, for a router that makes its own from the same."""
        return x

    def shard(self, rank: int, ranks: int) -> Self:
        """One rank's slice of this layer, such that the slices' outputs sum to this layer's."""
        raise CannotShard(f"{type(self).__name__} cannot be split over ranks: it has no `shard`.")

    def copy_for_heads(self, heads: range) -> Self:
        """The start of a `shard`: a copy whose sink, gate and output serve only `heads`."""
        layer, width = copy.deepcopy(self), self.output.in_features // self.site.n_heads
        layer.site = replace(self.site, n_heads=len(heads))
        keep_inputs(layer.output, heads, width)
        if layer.output_gate is not None:
            keep_outputs(layer.output_gate, heads, width)
        if self.site.sink:
            layer.sink = part(self.sink, heads, 1)
        return layer

    def init_weights(self) -> None:
        """Called after the zoo's own initialisation, to depart from it."""

    @classmethod
    def defaults_from(cls, original: "Attention") -> dict[str, Any]:
        """Options that suit a layer which replaces this trained one. A recipe's own come first."""
        return {}

    def start_from(self, original: Original) -> None:
        """Set the weights to act like a trained layer's. Those that fit have been copied."""

    def as_heads(self, original: Original) -> Heads | None:
        """This trained layer as plain softmax heads, for another's `start_from`."""
        return None

    def forward(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        site = self.site
        if site.window or site.sink or not site.rope:
            sink = self.sink if site.sink else None
            rotary = ctx.rotary if site.rope else None
            ctx = replace(ctx, window=site.window, sink=sink, rotary=rotary)
        q, state = self.project(x, ctx)
        if (router := ctx.router) is not None:
            ctx = replace(ctx, query_latent=self.query_latent)
            router_queries, router_state = router.project(x, ctx)
            ctx = replace(ctx, router_queries=router_queries, router_state=router_state)
        cached, ctx = ctx.strategy.remember(state, ctx)
        read = self.decode if ctx.strategy.stepping else self.mix
        heads = read(q, cached, ctx).flatten(2)
        if self.output_gate is not None:
            heads = heads * self.output_gate(x).sigmoid()
        return self.output(heads), state

    def __init_subclass__(cls, **options: Any) -> None:
        """Drop an inherited `decode` or `shard` if this class changes what it stands in for."""
        super().__init_subclass__(**options)

        def depth(method: str) -> int:
            return min(n for n, base in enumerate(cls.__mro__) if method in vars(base))

        replaced = {"decode": cls.decode_replaces, "shard": ("project", *cls.decode_replaces)}
        for shortcut, methods in replaced.items():
            if min(map(depth, methods)) < depth(shortcut):
                setattr(cls, shortcut, getattr(Attention, shortcut))


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer without a bias."""
    return nn.Linear(inputs, outputs, bias=False)


def split_heads(x: Tensor, width: int) -> Tensor:
    """`[..., heads * width]` as `[..., heads, width]`."""
    return x.unflatten(-1, (-1, width))
