"""One layer's whole specification, which `Architecture.layer` gives."""

from dataclasses import dataclass, field
from typing import Literal

from zoo.attention import Attention, Rope, Router, ShortConv, Site, registry
from zoo.errors import ZooError, require_positive, require_type
from zoo.kernels import Routing


@dataclass(frozen=True)
class RoutingPolicy:
    """Which blocks of keys a query reads, and where and when that applies.

    Args:
        block_size: Keys per block. Default: a sixteenth of the training length, at least 16.
        top_k: Blocks that a query reads, its own included.
        full_layers: Layers that keep full attention. Negative numbers count from the last.
        full_after: The share of training after which all layers turn to full attention.
        decode: Whether generated tokens are routed, as in training, or read everything.
        router: What chooses the blocks. `zoo list` shows the routers.
        router_args: The router's options.
    """

    block_size: int | None = None
    top_k: int = 3
    full_layers: list[int] = field(default_factory=list)
    full_after: float | None = None
    decode: Literal["routed", "full"] = "routed"
    router: str = "moba"
    router_args: dict = field(default_factory=dict)  # bare, as `attention_args` is

    def __post_init__(self) -> None:
        sizes = {"routing.block_size": self.block_size, "routing.top_k": self.top_k}
        require_type(int, **sizes)
        require_positive(**sizes)
        if self.decode not in ("routed", "full"):
            raise ZooError(f"routing.decode must be routed or full, not {self.decode}.")
        if self.full_after is not None and not 0 < self.full_after < 1:
            raise ZooError(f"routing.full_after must be between 0 and 1, not {self.full_after}.")

    @property
    def label(self) -> str:
        router = [] if self.router == "moba" else [f"{self.router} router"]
        blocks = f"top-{self.top_k} of {self.block_size}-blocks"
        return ", ".join([*router, *_settings(self.router_args), blocks])


def default_routing(variant: str) -> RoutingPolicy | None:
    return RoutingPolicy() if registry.variant(variant).routed_by_default else None


@dataclass(frozen=True)
class Layer:
    """The settings of one block, after its entry in `model.layers` has had its say."""

    site: Site
    attention: str
    attention_args: dict
    routing: RoutingPolicy | None
    conv: int | None
    rotary: Rope

    @property
    def blocks(self) -> Routing | None:
        """The sizes of its routing."""
        if self.routing is None:
            return None
        assert self.routing.block_size is not None, "resolve the architecture first"
        return Routing(self.routing.block_size, self.routing.top_k)

    @property
    def plugins(self) -> list[type]:
        """The class of its variant, and that of its router."""
        router = [registry.router(self.routing.router)] if self.routing else []
        return [registry.variant(self.attention), *router]

    @property
    def label(self) -> str:
        """The variant with whatever sets it apart, so that no run is sparse by accident."""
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

    def build_attention(self) -> Attention:
        attention = registry.build(self.attention, self.site, self.attention_args)
        if self.rotary.scaling is not None and attention.site.rope:
            attention.scale *= self.rotary.scaling.score_gain
        return attention

    def build_router(self) -> Router | None:
        if self.routing is None or (blocks := self.blocks) is None:
            return None
        return registry.build_router(
            self.routing.router, self.site, blocks, self.routing.router_args
        )

    def build_conv(self, name: str) -> ShortConv | None:
        return ShortConv(name, self.site.d_model, self.conv) if self.conv else None


def _settings(args: dict) -> list[str]:
    return [f"{key}={value}" for key, value in args.items()]
