"""A router decides which blocks of keys each query reads."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.keys import Read
from zoo.attention.sharding import CannotShard
from zoo.attention.site import Site
from zoo.attention.strategy import State
from zoo.kernels import Blocks, Routing


class Router(nn.Module, ABC):
    """The base class of every router. Its constructor's arguments after `routing` are its options.

    Args:
        site: That of the layer which it serves.
        routing: The size of a block, and how many a query reads, its own included.
    """

    paper: ClassVar[str] = ""
    """Where the router is published, for `zoo list`."""

    def __init__(self, site: Site, routing: Routing) -> None:
        super().__init__()
        self.site, self.block_size, self.top_k = site, routing.block_size, routing.top_k

    def project(self, x: Tensor, ctx: Context) -> tuple[Any, State]:
        """As a variant's: the router's own queries, and what it caches of each token."""
        return None, {}

    @abstractmethod
    def choose(self, q: Any, state: State, read: Read, ctx: Context) -> Blocks | None:
        """For one call of `ctx.attend`, the earlier blocks that each query reads. None is all."""

    def shard(self, rank: int, ranks: int) -> Self:
        """The router that makes this one's choices for one rank's heads."""
        raise CannotShard(f"{type(self).__name__} cannot be split over ranks: it has no `shard`.")

    def init_weights(self) -> None:
        """Called after the zoo's own initialisation, to depart from it."""
