"""The base class of routers. A router chooses the blocks or tokens that each query reads."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention
from zoo.attention.keys import Read, Tokens
from zoo.attention.sharding import CannotShard
from zoo.attention.site import Site
from zoo.attention.strategy import State
from zoo.kernels import Blocks, Routing


@dataclass(frozen=True)
class RouterSite(Site):
    """The `Site` of the layer that a router serves, with three more of that layer's sizes."""

    kv_heads: int = 1
    rope_dim: int = 0
    query_latent_dim: int = 0

    @classmethod
    def of(cls, layer: Attention) -> Self:
        latent = layer.query_latent_dim or layer.site.d_model
        return cls(
            **asdict(layer.site),
            kv_heads=layer.kv_heads,
            rope_dim=layer.rope_dim,
            query_latent_dim=latent,
        )


class Router(nn.Module, ABC):
    """The base class of every router. Its constructor's arguments after `routing` are its options.

    Args:
        site: The sizes of the layer that it serves.
        routing: The size of a block, and how many a query reads, its own included.
    """

    paper: ClassVar[str] = ""
    """Where the router is published, for `zoo list`."""

    def __init__(self, site: RouterSite, routing: Routing) -> None:
        super().__init__()
        self.site, self.block_size, self.top_k = site, routing.block_size, routing.top_k

    @classmethod
    def defaults_for(cls, seq_len: int | None) -> dict[str, Any]:
        """Defaults for `model.routing`. If `seq_len` is None, only those that do not need it."""
        return {"top_k": 3} | ({} if seq_len is None else {"block_size": max(16, seq_len // 16)})

    def project(self, x: Tensor, ctx: Context) -> tuple[Any, State]:
        """As a variant's: the router's own queries, and what it caches of each token."""
        return None, {}

    @abstractmethod
    def choose(self, q: Any, state: State, read: Read, ctx: Context) -> Blocks | Tokens | None:
        """For one call of `ctx.attend`, what each query reads. None is everything."""

    def shard(self, rank: int, ranks: int) -> Self:
        """The router that makes this one's choices for one rank's heads."""
        raise CannotShard(f"{type(self).__name__} cannot be split over ranks: it has no `shard`.")

    def init_weights(self) -> None:
        """Called after the zoo's own initialisation, to depart from it."""
