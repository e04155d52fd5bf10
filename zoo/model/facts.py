"""What a survey finds out about a layer: what it keeps, and what it reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.attention import Read, State
from zoo.kernels import Blocks, Call, Routing
from zoo.kernels.delta.call import Call as DeltaCall

ROUTERS = "router."  # what the names in a router's state start with, in the cache
MEANS = "mean keys "  # and those of the blocks' means
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Reach(NamedTuple):
    """Which keys a query meets."""

    pooled: int = 1  # tokens in each key
    most: int | None = None  # a window's keys, or the chosen ones
    routing: Routing | None = None

    @classmethod
    def of(cls, read: Read, pooled: int = 1) -> "Reach":
        if isinstance(read.chosen, Blocks):
            return cls(routing=Routing(read.chosen.size, read.chosen.numbers.size(3) + 1))
        return cls(pooled, read.window if read.chosen is None else read.chosen.numbers.size(2))

    def keys(self, positions: Tensor) -> Tensor:
        """How many, for the queries at these positions of a document."""
        if self.routing is None:
            every = (positions + 1) // self.pooled
            return every if self.most is None else every.clamp(max=self.most)
        size = self.routing.block_size
        return positions % size + 1 + (positions // size).clamp(max=self.routing.top_k - 1) * size


class Reading(NamedTuple):
    """One call of `ctx.attend`, or of `ctx.attend_pooled` or `ctx.mask`."""

    call: Call | None  # None if it only made a mask, for the layer's own scoring
    reach: Reach
    pooled: bool = False

    @property
    def sparse(self) -> bool:
        return self.reach != Reach()


@dataclass
class LayerFacts:
    """One layer's findings. Its tensors are examples, for one row.

    Attributes:
        state: What it has for each token. A reused tensor is the very one that it came from.
        own: The names in `state` that nothing earlier holds, and so must be cached.
        fixed: Its recurrences, and the tails that it looks back at.
        pooled: Its entries and its mean keys, with the tokens in each.
        readings: How it reads, in training.
        delta_calls: What it asks of the delta rule's kernels.
        work: What kernels do for it in training: the FLOPs for a query and a key, and how many
            keys the queries at some positions meet.
        chooses: Whether it ranks keys or blocks, where rounding can tip a choice.
        looks_at: What `mix` and `decode` take from the context for all the cached tokens.
        ring: How many of the last tokens' states are kept, or None for all.
        recurrences: Their names.
        losses: The names of its auxiliary losses, which may have added to its `readings`.
        flops: Of its block's own matrix products, forward, for all the survey's tokens.
        looped_flops: For each token, of recurrences that have no scan.
    """

    state: State = field(default_factory=dict)
    own: list[str] = field(default_factory=list)
    fixed: dict[str, Tensor] = field(default_factory=dict)
    pooled: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list)
    delta_calls: list[DeltaCall] = field(default_factory=list)
    work: list[tuple[int, Callable[[Tensor], Tensor]]] = field(default_factory=list)
    chooses: bool = False
    looks_at: set[str] = field(default_factory=set)
    ring: int | None = None
    recurrences: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    flops: int = 0
    looped_flops: list[int] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [reading.call for reading in self.readings if reading.call is not None]

    @property
    def scores_itself(self) -> bool:
        """Whether it reads its tokens' states without the kernels."""
        return len(self.calls) < len(self.readings) or (bool(self.state) and not self.readings)

    def shapes(self, capacity: int) -> Shapes:
        """Of all that it caches for one row. Pooled entries have a spare slot."""
        tokens = min(capacity, self.ring or capacity)
        examples = {name: (self.state[name], tokens) for name in self.own}
        examples |= {name: (x, max(1, capacity // n) + 1) for name, (x, n) in self.pooled.items()}
        shapes = {name: ((time, *x.shape[2:]), x.dtype) for name, (x, time) in examples.items()}
        return shapes | {name: (tuple(x.shape[1:]), x.dtype) for name, x in self.fixed.items()}


def tail_name(name: str) -> str:
    return f"tail of {name}"


def means_name(call: int) -> str:
    return f"{MEANS}{call}"
