"""Move rows from one cache into another, where they have more padding."""

import torch
from torch import Tensor

from zoo.model.decoding.cache import Cache


def copy_rows(source: Cache, target: Cache, rows: list[int]) -> None:
    """Fill these rows of `target`, which has already advanced past them, with all of `source`.

    Padding gets copies of a real token's state, which is sure to give finite numbers.
    """
    theirs = torch.arange(len(rows), device=source.firsts.device)[:, None]
    ours = torch.tensor(rows, device=theirs.device)
    firsts, newest = target.firsts[ours], source.length - 1 - source.firsts

    def slots(count: int) -> Tensor:
        return torch.arange(count, device=theirs.device)

    def token_slots(ring: int | None) -> Tensor:
        """For each of the target's slots that is in use, the source's."""
        positions = slots(target.length) - firsts
        if ring is not None and ring < target.capacity:
            positions = newest - (newest - slots(ring)) % ring
        positions = positions.clamp(min=0)
        if ring is not None and ring < source.capacity:
            return positions % ring
        return positions + source.firsts

    def copy(old: Tensor, new: Tensor, places: Tensor) -> None:
        new[ours, : places.size(1)] = old[theirs, places]

    if source.ids is not None and target.ids is not None:
        copy(source.ids, target.ids, token_slots(None))
    for old, new in zip(source.layers, target.layers, strict=True):
        for name in old.facts.own:
            copy(old.buffers[name], new.buffers[name], token_slots(old.facts.ring))
        for name, (_, size) in old.facts.pooled.items():
            places = slots(target.length // size) - firsts // size + source.firsts // size
            entries = old.buffers[name]
            copy(entries, new.buffers[name], places.clamp(0, entries.size(1) - 1))
        for name in old.facts.fixed:
            new.buffers[name][ours] = old.buffers[name]
