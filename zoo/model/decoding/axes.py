"""Where tokens lie in the cache: in a buffer that grows, or in a ring buffer for a window.

Rows are padded on the left, so all of them end at the same index and grow together. A row's padding
is a document of its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo.attention.keys import Places


@dataclass
class Pass:
    """One forward pass over new tokens.

    A pass that is `fixed` will be replayed from a CUDA graph. Its shapes then follow `visible`, and
    its indices the tensor `ends`, since the host's `end` would be frozen into the graph.
    """

    count: int  # of new tokens in each row
    end: int  # the index after the last of them
    visible: int  # `end`, or more if fixed
    fixed: bool
    padding: tuple[int, ...]
    firsts: Tensor  # [batch, 1]: `padding`, which is each row's first token
    ends: Tensor  # [1, 1]: `end`

    @property
    def padded(self) -> bool:
        return any(self.padding)

    @cached_property
    def index(self) -> Tensor:
        """`[1, count]`: the new tokens' indices in their rows."""
        return self.last(self.count)

    @cached_property
    def places(self) -> Places:
        positions = self.positions_of(self.index)
        return Places(self.index - positions, positions)

    @cached_property
    def rows(self) -> Tensor:
        return self.arange(len(self.padding)).T

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.ends.device)[None]

    def last(self, count: int) -> Tensor:
        """The indices of that many tokens, up to the newest."""
        return torch.arange(-count, 0, device=self.ends.device) + self.ends

    def positions_of(self, index: Tensor) -> Tensor:
        return index - self.firsts.where(index >= self.firsts, 0) if self.padded else index


class Axis(ABC):
    """The tokens that a layer sees in a pass.

    Attributes:
        length: How many tokens it sees.
        whole: Whether a step reads all of them in every row, so that it needs no `span`.
    """

    now: Pass
    length: int
    whole: bool

    @abstractmethod
    def write(self, buffer: Tensor, new: Tensor) -> None: ...

    @abstractmethod
    def read(self, buffer: Tensor) -> Tensor:
        """`[batch, length, ...]`, after `write`."""

    @property
    @abstractmethod
    def index(self) -> Tensor:
        """`[batch or 1, length]`: where in its row each token stands."""

    @cached_property
    def positions(self) -> Tensor:
        positions = self.now.positions_of(self.index)
        return positions.expand(len(self.now.padding), -1) if self.now.padded else positions

    @cached_property
    def span(self) -> Tensor:
        """`[batch, 2]` int32: where on this axis a step's keys start and end."""
        bounds = torch.cat([self.now.firsts, self.now.ends.expand_as(self.now.firsts)], dim=1)
        return (bounds - self.index[:, :1]).clamp(min=0).int()

    @property
    def query(self) -> Tensor:
        """`[batch]`: where on this axis a step's own token is."""
        return self.span[:, 1].long() - 1

    def of_ids(self, ids: Tensor) -> Tensor:
        """The ids of the tokens on this axis, out of all the cached ones."""
        return ids[self.now.rows, self.index.clamp(min=0)]


class Growing(Axis):
    """Every token so far, each at its own index."""

    def __init__(self, now: Pass) -> None:
        self.now, self.length, self.whole = now, now.visible, not (now.fixed or now.padded)

    def write(self, buffer: Tensor, new: Tensor) -> None:
        buffer.index_copy_(1, self.now.index[0], new)

    def read(self, buffer: Tensor) -> Tensor:
        return buffer[:, : self.length]

    @cached_property
    def index(self) -> Tensor:
        return self.now.arange(self.length)

    def of_ids(self, ids: Tensor) -> Tensor:
        return self.read(ids)


class Ring(Axis):
    """A step's view of a ring, in place. A token's slot is its position modulo the ring's size.

    So a row that has not filled the ring has filled its first slots, however it is padded.
    """

    def __init__(self, now: Pass, size: int) -> None:
        self.now, self.size, self.length = now, size, min(now.visible, size)
        self.whole = not now.fixed and now.end - max(now.padding) >= self.length

    def slots(self, index: Tensor) -> tuple[Tensor, Tensor]:
        return self.now.rows, (index - self.now.firsts) % self.size

    @cached_property
    def written(self) -> tuple[Tensor, Tensor]:
        return self.slots(self.now.index[:, -self.size :])

    def write(self, buffer: Tensor, new: Tensor) -> None:
        buffer[self.written] = new[:, -self.size :]

    def read(self, buffer: Tensor) -> Tensor:
        return buffer[:, : self.length]

    @cached_property
    def index(self) -> Tensor:
        age = (self.written[1] - self.now.arange(self.length)) % self.size
        return (self.now.index - age).clamp(min=0)

    @cached_property
    def span(self) -> Tensor:
        filled = (self.now.ends - self.now.firsts).clamp(0, self.size)
        return torch.cat([torch.zeros_like(filled), filled], dim=1).int()

    @property
    def query(self) -> Tensor:
        return self.written[1][:, 0].clamp(max=self.length - 1)  # padding may lie further on


class Unrolled(Axis):
    """A copy of a ring's tokens, oldest first, and then all the new ones."""

    def __init__(self, now: Pass, size: int) -> None:
        self.now, self.ring = now, Ring(now, size)
        self.length = min(now.visible, size - 1 + now.count)
        self.whole = not now.fixed and now.end - max(now.padding) >= self.length
        self.copies: dict[int, Tensor] = {}  # for the layers that share a buffer

    def write(self, buffer: Tensor, new: Tensor) -> None:
        old = buffer[self.ring.slots(self.index[:, : self.length - self.now.count])]
        self.copies[id(buffer)] = torch.cat([old, new], dim=1)
        self.ring.write(buffer, new)

    def read(self, buffer: Tensor) -> Tensor:
        if id(buffer) in self.copies:
            return self.copies[id(buffer)]
        return buffer[self.ring.slots(self.index)]  # a step, in which another layer wrote in place

    @cached_property
    def index(self) -> Tensor:
        return self.now.last(self.length)
