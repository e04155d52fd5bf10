"""The settings that define a model, and the rules that fill in those left open."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import nn

from zoo import attention
from zoo.attention import Attention, Site
from zoo.attention.rope import RopeScaling
from zoo.attention.sizes import multiple_of_8
from zoo.errors import ZooError, require_known, require_positive
from zoo.kernels import Routing


@dataclass(frozen=True)
class RoutingPolicy:
    """MoBA's routing, and where and when it applies.

    Args:
        block_size: Keys per block. Default: a sixteenth of the training length, at least 16.
        top_k: Blocks that a query reads, its own included.
        full_layers: Layers that keep full attention. Negative numbers count from the last.
        full_after: The share of training after which all layers turn to full attention.
        decode: Whether generated tokens are routed, as in training, or read everything.
    """

    block_size: int | None = None
    top_k: int = 3
    full_layers: list[int] = field(default_factory=list)
    full_after: float | None = None
    decode: Literal["routed", "full"] = "routed"


SUBSECTIONS = {"routing": RoutingPolicy, "rope_scaling": RopeScaling}


@dataclass(frozen=True)
class Architecture:
    """A model's shape.

    Args:
        attention: The variant's name. `zoo list` shows them.
        attention_args: The variant's options. `zoo list NAME` shows them.
        routing: MoBA's routing, on any variant. `auto` routes only `moba`, and null is off.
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

    def __post_init__(self) -> None:
        sizes = "d_model", "n_layers", "n_heads", "head_dim", "vocab_size", "rope_base", "norm_eps"
        require_positive(**{name: getattr(self, name) for name in sizes})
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
        if self.routing is not None:
            self._check_routing(self.routing)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def overridden(self, changes: Mapping[str, Any]) -> "Architecture":
        """With some settings replaced. Those that are mappings merge by key."""
        settings = self.to_dict()
        if changes.get("attention", self.attention) != self.attention and self.routing is None:
            settings["routing"] = "auto"
        for key, value in changes.items():
            both = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if both else value
        try:
            return Architecture.from_dict(settings)
        except TypeError as error:
            raise ZooError(f"The model cannot take {dict(changes)}: {error}.") from error

    def resolved(self, seq_len: int = 2048, vocab_size: int = 256) -> "Architecture":
        """The same model with every open setting decided, for training on such data."""
        routing = self.routing
        if routing is not None and routing.block_size is None:
            routing = replace(routing, block_size=max(16, seq_len // 16))
        sized = replace(
            self,
            routing=routing,
            head_dim=self.site(0).head_dim,
            vocab_size=self.vocab_size or math.ceil(vocab_size / 64) * 64,
        )
        return replace(sized, ffn_dim=sized._matched_ffn()) if self.ffn_dim == "match" else sized

    def site(self, layer: int) -> Site:
        head_dim, vocab_size = self.head_dim or self.d_model // self.n_heads, self.vocab_size or 256
        return Site(self.d_model, self.n_heads, head_dim, vocab_size, layer, self.output_gate)

    def build_attention(self, layer: int) -> Attention:
        return attention.build(self.attention, self.site(layer), self.attention_args)

    def routing_in(self, layer: int) -> Routing | None:
        policy = self.routing
        if policy is None or layer in (n % self.n_layers for n in policy.full_layers):
            return None
        assert policy.block_size is not None, "resolve the architecture first"
        return Routing(policy.block_size, policy.top_k)

    @property
    def label(self) -> str:
        """The variant with whatever sets it apart, so that no run is sparse by accident."""
        parts = [self.attention, *(f"{key}={value}" for key, value in self.attention_args.items())]
        if self.output_gate:
            parts.append("gated")
        if policy := self.routing:
            parts.append(f"top-{policy.top_k} of {policy.block_size}-blocks")
            if policy.full_layers:
                parts.append(f"{len(policy.full_layers)} layers full")
            if policy.full_after is not None:
                parts.append(f"full after {policy.full_after:.0%}")
        return ", ".join(parts)

    def _check_routing(self, policy: RoutingPolicy) -> None:
        require_positive(**{"routing.block_size": policy.block_size, "routing.top_k": policy.top_k})
        if any(not -self.n_layers <= layer < self.n_layers for layer in policy.full_layers):
            raise ZooError(
                f"routing.full_layers is {policy.full_layers}, but the layers run from 0 to "
                f"{self.n_layers - 1}."
            )
        if policy.decode not in ("routed", "full"):
            raise ZooError(f"routing.decode must be routed or full, not {policy.decode}.")
        if policy.full_after is not None and not 0 < policy.full_after < 1:
            raise ZooError(f"routing.full_after must be between 0 and 1, not {policy.full_after}.")

    def _matched_ffn(self) -> int:
        d, site = self.d_model, self.site(0)
        with torch.device("meta"):
            layers = [self.build_attention(layer) for layer in range(self.n_layers)]
        ours = sum(count_parameters(layer)[0] for layer in layers) / self.n_layers
        width = multiple_of_8(8 * d / 3) + (4 * d * site.n_heads * site.head_dim - ours) / (3 * d)
        if width < 4:
            raise ZooError(
                f"ffn_dim cannot match: this {self.attention} alone has more parameters than a "
                "whole multi-head block. Give ffn_dim as a number."
            )
        return multiple_of_8(width)


def default_routing(variant: str) -> RoutingPolicy | None:
    return RoutingPolicy() if attention.variant(variant).routed_by_default else None


def count_parameters(module: nn.Module) -> tuple[int, int]:
    """The dense parameters, and those in embedding tables, which cost no matrix products."""
    tables = sum(m.weight.numel() for m in module.modules() if isinstance(m, nn.Embedding))
    return sum(p.numel() for p in module.parameters()) - tables, tables
