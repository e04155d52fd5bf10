"""The settings that define a model, and the rules that fill in those left open."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, Self

import torch
from torch import nn

from zoo.attention import Rope, Site, multiple_of_8, registry
from zoo.attention.rope import RopeScaling
from zoo.errors import ZooError, require_known, require_positive, require_type
from zoo.model import pattern
from zoo.model.layer import Layer, RoutingPolicy, default_routing
from zoo.registered import entries_of

SUBSECTIONS = {"routing": RoutingPolicy, "rope_scaling": RopeScaling}
_counted: dict[tuple[object, ...], int] = {}


@dataclass(frozen=True)
class Architecture:
    """A model's design and sizes.

    Args:
        attention: The variant's name. `zoo list` shows them.
        attention_args: The variant's options. `zoo list NAME` shows them.
        routing: Read only some blocks of keys. `auto` routes only `moba`, and null is off.
        output_gate: Multiply the heads by a sigmoid gate before the output projection.
        d_model: Width of the residual stream.
        n_layers: Number of blocks.
        n_heads: Number of query heads.
        head_dim: Width of a head. Default: d_model / n_heads.
        ffn_dim: Width of the feed-forward layer, or `match` for the same parameter count as
            multi-head attention has at 8/3 of d_model.
        vocab_size: Rows of the embedding. In training, the tokenizer's, rounded up to 64s.
        rope_base: Base of the rotary frequencies.
        rope_scaling: Slower rotation, as long-context Llama models have.
        norm_eps: The epsilon of the blocks' norms.
        tie_embeddings: Use the embedding as the output head.
        zero_init: Start attention's and the feed-forward layer's output projections at zero.
        window: A query reads only the last this many tokens, itself included.
        sink: A learned logit for each head joins the softmax.
        rope: Rotate queries and keys by their position.
        conv: Each block's two normed inputs gain a causal convolution with this many taps.
        layers: A design for each layer, repeated to n_layers. Each entry is a variant's name, or
            settings that override those above.
    """

    attention: str = "mha"
    # A bare dict: given `Any`, the recipe parser would import any class that a value names.
    attention_args: dict = field(default_factory=dict)
    routing: RoutingPolicy | None = "auto"  # type: ignore[assignment]
    output_gate: bool = False
    d_model: int = 256
    n_layers: int = 4
    n_heads: int = 8
    head_dim: int | None = None
    ffn_dim: int | Literal["match"] = "match"
    vocab_size: int | None = None
    rope_base: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-6
    tie_embeddings: bool = True
    zero_init: bool = True
    window: int | None = None
    sink: bool = False
    rope: bool = True
    conv: int | None = None
    layers: list[str | dict] | None = None

    def __post_init__(self) -> None:
        require_type(str, attention=self.attention)
        require_type(dict, attention_args=self.attention_args)
        require_type(int, window=self.window, conv=self.conv)
        require_type(bool, output_gate=self.output_gate, sink=self.sink, rope=self.rope)
        sizes = "d_model", "n_layers", "n_heads", "head_dim", "vocab_size", "rope_base", "norm_eps"
        require_positive(**{name: getattr(self, name) for name in (*sizes, "window", "conv")})
        require_positive(ffn_dim=None if self.ffn_dim == "match" else int(self.ffn_dim))
        if self.head_dim is None and self.d_model % self.n_heads:
            raise ZooError(
                f"n_heads ({self.n_heads}) must divide d_model ({self.d_model}), "
                "unless head_dim is set."
            )
        for key, section in SUBSECTIONS.items():
            if isinstance(given := getattr(self, key), dict):
                require_known(f"model.{key}", section, given)
                object.__setattr__(self, key, section(**given))
        if self.routing == "auto":  # settled at once, so that None can only mean off
            object.__setattr__(self, "routing", default_routing(self.attention))
        self._check_layers()

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def layer(self, index: int) -> Layer:
        """The whole specification of one layer."""
        own = self._pattern[index % len(self._pattern)]
        site = Site(
            d_model=self.d_model,
            n_heads=own.n_heads,
            head_dim=own.head_width,
            vocab_size=self.vocab_size or 256,
            layer=index,
            output_gate=own.output_gate,
            window=own.window,
            sink=own.sink,
            rope=own.rope,
            norm_eps=self.norm_eps,
        )
        full = self.routing and index in (n % self.n_layers for n in self.routing.full_layers)
        routing, rotary = None if full else own.routing, Rope(own.rope_base, own.rope_scaling)
        return Layer(site, own.attention, own.attention_args or {}, routing, own.conv, rotary)

    def all_layers(self) -> list[Layer]:
        return [self.layer(index) for index in range(self.n_layers)]

    @property
    def head_width(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def routed(self) -> bool:
        """Whether any entry of its pattern has routing."""
        return any(own.routing for own in self._pattern)

    @property
    def needs_length(self) -> bool:
        """Whether any of its defaults depends on the training length."""
        return any(own._left_open(128) != own._left_open(2**16) for own in self._pattern)

    @property
    def variants(self) -> list[str]:
        """The distinct names, in the order of the layers."""
        return list(dict.fromkeys(own.attention for own in self._pattern))

    @property
    def is_built_in(self) -> bool:
        """Whether all its variants and routers are the zoo's own."""
        return all(map(registry.built_in, self.plugins))

    @property
    def plugins(self) -> list[type]:
        """The distinct classes of its variants and routers."""
        return list(dict.fromkeys(cls for layer in self.all_layers() for cls in layer.plugins))

    @property
    def identity(self) -> tuple[object, ...]:
        """A key for caching results. It holds the classes, as a name can be registered again."""
        return repr(self), *self.plugins

    @property
    def label(self) -> str:
        """The design in words."""
        runs = [(name, len(list(run))) for name, run in groupby(map(self._label, self._pattern))]
        parts = [runs[0][0]]
        if len(runs) > 1:
            parts = [" + ".join(f"{n} × ({name})" if n > 1 else f"({name})" for name, n in runs)]
        if self.routing and self.routing.full_layers:
            parts.append(f"{len(self.routing.full_layers)} layers full")
        if self.routing and self.routing.full_after is not None:
            parts.append(f"full after {self.routing.full_after:.0%}")
        return ", ".join(parts)

    def kind(self, index: int, routed: bool) -> str:
        """A name for the layer's design. Layers of one kind share their choice of kernel."""
        routed = routed and self.layer(index).routing is not None
        if not self.layers:
            return "routed" if routed else "full"
        own = self._pattern[index % len(self._pattern)]
        return self._label(own if routed else replace(own, routing=None))

    def overridden(self, changes: Mapping[str, Any]) -> "Architecture":
        """With some settings replaced. Those that are mappings merge by key."""
        unrouted = "routing" in changes and changes["routing"] is None
        settings = (self.without_routing() if unrouted else self).to_dict()
        try:
            return Architecture.from_dict(pattern.overridden(settings, changes))
        except TypeError as error:
            raise ZooError(f"The model cannot take {dict(changes)}: {error}.") from error

    def varied(self, changes: Callable[[Layer], Mapping[str, Any]]) -> "Architecture":
        """Add `changes(layer)` to each entry of `layers`, for the first layer of that entry."""
        entries = self._entries or [{}]
        more = (changes(self.layer(index)) for index in range(len(entries)))
        return replace(self, layers=list(map(pattern.merged, entries, more)))

    def without_routing(self) -> "Architecture":
        if not self.routed:
            return self
        layers: list[str | dict] = [entry | {"routing": None} for entry in self._entries]
        return replace(self, routing=None, layers=layers or None)

    def warmed_up(self) -> "Architecture":
        """Without its routers' warm-up, for a model that has been through it."""
        if not any(own.routing and own.routing.warmup for own in self._pattern):
            return self
        return self.overridden({"routing": {"warmup": 0.0}})

    def shallow(self, n_layers: int) -> "Architecture":
        """Only its first layers, but at least one whole pattern, and no `routing.full_layers`."""
        n_layers = min(self.n_layers, max(n_layers, len(self.layers or [])))
        routing = self.routing and replace(self.routing, full_layers=[])
        return replace(self, n_layers=n_layers, routing=routing)

    def resolved(self, seq_len: int = 2048, vocab_size: int = 256) -> "Architecture":
        """The same model with every open setting decided, for training on such data."""
        routing = self.routing and replace(self.routing, **self.routing.defaults_for(seq_len))
        vocab_size = self.vocab_size or math.ceil(vocab_size / 64) * 64
        sized = replace(self, routing=routing, head_dim=self.head_width, vocab_size=vocab_size)
        changes = [own._left_open(seq_len) for own in sized._pattern]
        if self.layers and any(changes):
            sized = replace(sized, layers=list(map(pattern.merged, sized._entries, changes)))
        elif changes[0]:
            sized = sized.overridden(changes[0])
        return replace(sized, ffn_dim=sized._matched_ffn()) if self.ffn_dim == "match" else sized

    @property
    def _entries(self) -> list[dict[str, Any]]:
        return entries_of(self.to_dict())

    @cached_property
    def _pattern(self) -> list["Architecture"]:
        """For each entry of `layers`, the model that has only that design."""
        if not self.layers:
            return [self]
        settings = self.to_dict() | {"head_dim": self.head_width}
        model, designs = {each.name: settings[each.name] for each in fields(Architecture)}, []
        for number, entry in enumerate(self._entries):
            try:
                designs.append(Architecture.from_dict(pattern.with_entry(model, entry)))
            except (ZooError, TypeError) as error:
                raise ZooError(f"model.layers[{number}]: {error}") from error
        return designs

    def _left_open(self, seq_len: int) -> dict[str, dict[str, Any]]:
        """The variant's and the router's defaults for the settings that are not given."""
        args, given = registry.variant(self.attention).defaults_for(seq_len), self.attention_args
        changes = {
            "attention_args": {key: args[key] for key in args if key not in (given or {})},
            "routing": self.routing.defaults_for(seq_len) if self.routing else {},
        }
        return {key: settings for key, settings in changes.items() if settings}

    def _label(self, own: "Architecture") -> str:
        layer = replace(own.layer(0), routing=own.routing)
        ours = {key: getattr(self, key) for key in pattern.GEOMETRY} | {"head_dim": self.head_width}
        apart = (key for key in pattern.GEOMETRY if getattr(own, key) not in (ours[key], None))
        return ", ".join([layer.label, *(f"{key}={getattr(own, key)}" for key in apart)])

    def _check_layers(self) -> None:
        if self.layers is not None and not isinstance(self.layers, list | tuple):
            raise ZooError(f"model.layers must be a list, such as [mla, gqa], not {self.layers!r}.")
        if len(self._pattern) > self.n_layers:
            raise ZooError(
                f"model.layers has {len(self._pattern)} entries, and n_layers is {self.n_layers}."
            )
        if self.attention_args and self.attention not in self.variants:
            raise ZooError(
                f"model.attention_args is for {self.attention}, which no entry of model.layers "
                "uses. Give the options in the entries."
            )
        if not isinstance(self.routing, RoutingPolicy | None):
            raise ZooError(f"routing takes settings, `auto` or null, not {self.routing!r}.")
        full_layers = self.routing.full_layers if self.routing else []
        if any(not -self.n_layers <= layer < self.n_layers for layer in full_layers):
            raise ZooError(
                f"routing.full_layers is {full_layers}, but the layers run from 0 to "
                f"{self.n_layers - 1}."
            )
        if self.window and self.routing and not self.layers:
            raise ZooError(
                "A layer cannot have both a window and routing. To mix them, give each entry of "
                "model.layers one of the two, and set the other to null."
            )

    def _matched_ffn(self) -> int:
        """The width that brings the parameters level with multi-head attention's."""
        if (key := self.identity) not in _counted:  # a run resolves its model many times
            _counted[key] = sum(map(_parameters_beside_ffn, self.all_layers()))
        d, ours = self.d_model, _counted[key]
        spare = 4 * d * self.n_heads * self.head_width - ours / self.n_layers
        width = multiple_of_8(8 * d / 3) + spare / (3 * d)
        if width < 4:
            raise ZooError(
                f"ffn_dim cannot match: this {self.label} alone has more parameters than a "
                "whole multi-head block. Give ffn_dim as a number."
            )
        return multiple_of_8(width)


def _parameters_beside_ffn(layer: Layer) -> int:
    with torch.device("meta"):
        attention, conv = layer.build_attention(), layer.build_conv("either")
        parts = attention, layer.build_router(attention), conv, conv
    return sum(count_parameters(part)[0] for part in parts if part is not None)


def count_parameters(module: nn.Module) -> tuple[int, int]:
    """The dense parameters, and those in embedding tables, which cost no matrix products."""
    tables = sum(m.weight.numel() for m in module.modules() if isinstance(m, nn.Embedding))
    return sum(p.numel() for p in module.parameters()) - tables, tables
