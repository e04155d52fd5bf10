"""Links: how the zoo's tensors and those of transformers turn into each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.errors import ZooError, first_line

Convert = Callable[..., Sequence[Tensor]]
Named = Iterable[tuple[str, Tensor]]


def _same(*tensors: Tensor) -> Sequence[Tensor]:
    return tensors


@dataclass(frozen=True)
class Link:
    """The names of some tensors on each side, and the functions that convert between them."""

    ours: Sequence[str]
    theirs: Sequence[str]
    to_ours: Convert = _same
    to_theirs: Convert = _same

    def reversed(self) -> "Link":
        return Link(self.theirs, self.ours, self.to_theirs, self.to_ours)


def renamed(names: Mapping[str, str], leaf: str = "weight") -> list[Link]:
    """Modules that differ only in name, as ours: theirs."""
    return [Link([f"{ours}.{leaf}"], [f"{theirs}.{leaf}"]) for ours, theirs in names.items()]


def gains_from_zero(names: Mapping[str, str]) -> list[Link]:
    """Norms that store their gain less one."""
    return [
        replace(link, to_ours=lambda w: [w.float() + 1], to_theirs=lambda w: [w - 1])
        for link in renamed(names)
    ]


def zero_bias(theirs: str, width: int) -> Link:
    """A bias that the zoo lacks, but that their `attention_bias` adds. It must be all zeros."""

    def require_zero(bias: Tensor) -> list[Tensor]:
        if bias.any():
            raise ValueError("only queries, keys and values can have biases that are not zero")
        return []

    return Link([], [f"{theirs}.bias"], require_zero, lambda: [torch.zeros(width)])


def within(ours: str, theirs: str, links: Iterable[Link]) -> list[Link]:
    """The same links, inside a module of each side."""
    return [
        replace(
            link,
            ours=[f"{ours}.{name}" for name in link.ours],
            theirs=[f"{theirs}.{name}" for name in link.theirs],
        )
        for link in links
    ]


def converted(links: Sequence[Link], tensors: Named, source: str) -> Iterator[tuple[str, Tensor]]:
    """Convert their tensors to ours as they arrive. An unknown or missing tensor is an error."""
    awaited = {name: link for link in links for name in link.theirs}
    held: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name not in awaited:
            raise ZooError(f"{source} has a tensor that zoo cannot place: {name}.")
        link, held[name] = awaited.pop(name), tensor
        if all(part in held for part in link.theirs):
            try:
                yield from zip(link.ours, link.to_ours(*map(held.pop, link.theirs)), strict=True)
            except (RuntimeError, ValueError, IndexError) as error:
                raise ZooError(f"{name} in {source} does not fit: {first_line(error)}.") from error
    if awaited:
        raise ZooError(f"{source} lacks the tensor {next(iter(awaited))}.")
    for link in links:
        if not link.theirs:
            yield from zip(link.ours, link.to_ours(), strict=True)
