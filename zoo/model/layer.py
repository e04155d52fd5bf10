"""One layer's whole specification, which `Architecture.layer` gives."""

from dataclasses import dataclass, field
from typing import Any, Literal

from zoo.attention import Attention, Rope, Router, RouterSite, ShortConv, Site, registry
from zoo.errors import ZooError, require_positive, require_type
from zoo.kernels import Routing


@dataclass(frozen=True)
class RoutingPolicy:
    """Which blocks of keys a query reads, and where and when that applies.

    Args:
        block_size: Keys per block. Default: the router's. MoBA's is a sixteenth of the training
            length, at least 16.
        top_k: Blocks that a query reads, its own included. Default: the router's. MoBA's is 3.
        full_layers: Layers that keep full attention. Negative numbers count from the last.
        full_after: The share of training after which all layers turn to full attention.
        decode: Whether generated tokens are routed, as in training, or read everything.
        router: What chooses the blocks. `zoo list` shows the routers.
        router_args: The router's options.
        warmup: The share of training in which attention stays full while the router learns.
            Validation is always routed. Default: the router's.
    """

    block_size: int | None = None
    top_k: int | None = None
    full_layers: list[int] = field(default_factory=list)
    full_after: float | None = None
    decode: Literal["routed", "full"] = "routed"
    router: str = "moba"
    router_args: dict = field(default_factory=dict)  # bare, as `attention_args` is
    warmup: float | None = None

    def __post_init__(self) -> None:
        sizes = {"routing.block_size": self.block_size, "routing.top_k": self.top_k}
        require_type(int, **sizes)
        require_positive(**sizes)
        if self.top_k is None:
            object.__setattr__(self, "top_k", self.defaults_for(None).get("top_k"))
        if self.warmup is not None and not 0 <= self.warmup <= 1:
            raise ZooError(f"routing.warmup must be a share from 0 to 1, not {self.warmup}.")
        if self.decode not in ("routed", "full"):
            raise ZooError(f"routing.decode must be routed or full, not {self.decode}.")
        if self.full_after is not None and not 0 < self.full_after < 1:
            raise ZooError(f"routing.full_after must be between 0 and 1, not {self.full_after}.")

    def defaults_for(self, seq_len: int | None) -> dict[str, Any]:
        """The router's default for each setting that is not given."""
        defaults = registry.router(self.router).defaults_for(seq_len)
        return {key: value for key, value in defaults.items() if getattr(self, key) is None}

    @property
    def label(self) -> str:
        router = [] if self.router == "moba" else [f"{self.router} router"]
        blocks = f"top-{self.top_k} of {self.block_size}-blocks"
        if self.block_size == 1:
            blocks = f"top-{self.top_k} tokens"
        warmup = [f"full for {self.warmup * 100:g}%"] if self.warmup else []
        return ", ".join([*router, *_settings(self.router_args), blocks, *warmup])


def default_routing(variant: str) -> RoutingPolicy | None:
    return RoutingPolicy() if registry.variant(variant).routed_by_default else None


@dataclass(frozen=True)
class Layer:
    """The settings of one block: the model's, overridden by its entry in `model.layers`."""

    site: Site
    attention: str
    attention_args: dict
    routing: RoutingPolicy | None
    conv: int | None
    rotary: Rope

    @property
    def blocks(self) -> Routing | None:
        """Its routing's `block_size` and `top_k`, as the kernels take them."""
        if self.routing is None:
            return None
        if self.routing.block_size is None or self.routing.top_k is None:
            raise ZooError(f"The router {self.routing.router} needs routing.block_size and top_k.")
        return Routing(self.routing.block_size, self.routing.top_k)

    @property
    def plugins(self) -> list[type]:
        """The class of its variant, and that of its router."""
        router = [registry.router(self.routing.router)] if self.routing else []
        return [registry.variant(self.attention), *router]

    @property
    def label(self) -> str:
        """The variant's name with each option that is on, so that a summary hides none."""
        site = self.site
        options = {
            "gated": site.output_gate,
            f"window {site.window}": site.window,
            "sink": site.sink,
            "no RoPE": not site.rope,
            f"conv {self.conv}": self.conv,
        }
        parts = [self.attention, *_settings(self.attention_args)]
        parts += [name for name, on in options.items() if on]
        return ", ".join([*parts, self.routing.label] if self.routing else parts)

    def has_router_of(self, other: "Layer") -> bool:
        """Whether both are routed, by routers of one kind."""
        return bool(self.routing and other.routing and self.routing.router == other.routing.router)

    def build_attention(self) -> Attention:
        attention = registry.build(self.attention, self.site, self.attention_args)
        if self.rotary.scaling is not None and attention.site.rope:
            attention.scale *= self.rotary.scaling.score_gain
        return attention

    def build_router(self, attention: Attention) -> Router | None:
        if self.routing is None or (blocks := self.blocks) is None:
            return None
        return registry.build_router(
            self.routing.router, RouterSite.of(attention), blocks, self.routing.router_args
        )

    def build_conv(self, name: str) -> ShortConv | None:
        return ShortConv(name, self.site.d_model, self.conv) if self.conv else None


def _settings(args: dict) -> list[str]:
    return [f"{key}={value}" for key, value in args.items()]
