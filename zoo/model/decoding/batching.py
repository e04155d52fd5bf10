"""Split sequences of unequal lengths into batches, so that little of the work is padding."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch

_TOKENS_WORTH_A_PASS = {"cpu": 256, "cuda": 4096}


def by_length(
    lengths: Sequence[int], overhead: int, cost: Callable[[int], int] = lambda length: length
) -> list[list[int]]:
    """The rows of each batch, longest first. No batch's padding costs more than another batch.

    Args:
        lengths: Each row's length.
        overhead: What a batch costs, whatever it holds.
        cost: What a row costs, given the length that it is padded to.
    """
    batches: list[list[int]] = []
    wasted = 0
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    for length, alike in groupby(order, key=lengths.__getitem__):
        rows = list(alike)
        if batches:
            wasted += len(rows) * (cost(lengths[batches[-1][0]]) - cost(length))
        if not batches or wasted > overhead:
            batches.append([])
            wasted = 0
        batches[-1] += rows
    return batches


def for_passes(lengths: Sequence[int], device: torch.device) -> list[list[int]]:
    """`by_length`, for one forward pass over each batch."""
    return by_length(lengths, _TOKENS_WORTH_A_PASS["cpu" if device.type == "cpu" else "cuda"])
