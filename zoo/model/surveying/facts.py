"""What a survey finds out about a layer: what it keeps, and what it reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.attention import Read, State
from zoo.kernels import Blocks, Call, Routing
from zoo.kernels.delta.call import Call as DeltaCall

ROUTERS = "router."  # in the cache, the prefix of the names in a router's state
MEANS = "mean keys "  # and that of the blocks' mean keys
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Reach(NamedTuple):
    """What limits the number of keys that a query reads."""

    pooled: int = 1  # tokens in each key
    most: int | None = None  # a window's keys, or the chosen ones
    routing: Routing | None = None

    @classmethod
    def of(cls, read: Read, pooled: int = 1) -> "Reach":
        if isinstance(read.chosen, Blocks):
            return cls(routing=Routing(read.chosen.size, read.chosen.numbers.size(3) + 1))
        return cls(pooled, read.window if read.chosen is None else read.chosen.numbers.size(2))

    def keys(self, positions: Tensor) -> Tensor:
        """How many keys the queries at these positions of a document read."""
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
    """What one layer keeps and reads. The tensors are examples, for one row.

    Attributes:
        state: What it keeps for each token. A reused tensor is the same object as its source.
        own: The names in `state` that no earlier layer holds, so that this one must cache them.
        fixed: State of a fixed size: its recurrences, and the last tokens for `ctx.lookback`.
        pooled: Its pooled entries and mean keys, each with the number of tokens in an entry.
        readings: Its calls of `ctx.attend` and the like, in training.
        delta_calls: What it asks of the delta rule's kernels.
        work: For each kernel that it runs in training, the FLOPs for one query and one key, and a
            function from the queries' positions to how many keys each reads.
        chooses: Whether it ranks keys or blocks, where rounding can tip a choice.
        looks_at: Which of `ctx.tokens`, `ctx.previous` and `ctx.earlier` it uses in `mix` or
            `decode`, where they must cover the cached tokens.
        ring: How many of the last tokens' states are kept, or None for all.
        recurrences: The names in `fixed` that are recurrences.
        losses: The names of its auxiliary losses, which may have added to its `readings`.
        flops: The forward FLOPs of its block outside the kernels, for all the survey's tokens.
        looped_flops: One token's FLOPs, for each recurrence that has no scan.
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
        """The shape and dtype of each buffer, for one row. Pooled entries have a spare slot."""
        tokens = min(capacity, self.ring or capacity)
        examples = {name: (self.state[name], tokens) for name in self.own}
        examples |= {name: (x, max(1, capacity // n) + 1) for name, (x, n) in self.pooled.items()}
        shapes = {name: ((time, *x.shape[2:]), x.dtype) for name, (x, time) in examples.items()}
        return shapes | {name: (tuple(x.shape[1:]), x.dtype) for name, x in self.fixed.items()}


def tail_name(name: str) -> str:
    return f"tail of {name}"


def means_name(call: int) -> str:
    return f"{MEANS}{call}"
