"""Top-k in which the earliest of equal scores always wins."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.operators import define

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_WORTH_NUMPY = 2**13  # scores


def best_places(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Where the highest allowed scores are along the last axis, best first, and then -1.

    Of equal scores, the earliest wins. `topk` does not promise that, and a stable sort is slow. So
    this ranks whole numbers, whose upper half orders the scores and whose lower half the places.
    """
    length = scores.size(-1)
    if not count:
        return scores.new_empty(*scores.shape[:-1], 0, dtype=torch.int32)
    bits = (scores.float() + 0.0).view(torch.int32)  # adding zero drops the sign of -0
    order = bits ^ ((bits >> 31) & _HIGHEST)  # a negative float falls as its other bits rise
    order = order.minimum(-allowed.int() ^ _LOWEST)  # the highest where allowed, or else the lowest
    # In this order, or Inductor folds 2³² - 1 into a 32-bit index, which Triton refuses.
    ranks = order.long().mul_(2**32).add_(2**32 - 1).sub_(torch.arange(length, device=order.device))
    if ranks.is_cpu and ranks.numel() >= _WORTH_NUMPY:
        best = _largest_on_a_cpu(ranks, min(count, length))
    else:
        best = ranks.topk(min(count, length)).values
    # The lower half is a place's complement. Clamping clears it where the score is not allowed.
    places = ~best.clamp(min=(_LOWEST + 1) * 2**32).int()
    return places if count <= length else F.pad(places, (0, count - length), value=-1)


def _largest(ranks: Tensor, count: int) -> Tensor:
    """NumPy sorts with vector instructions, ten times as fast as `topk` selects."""
    values = ranks.numpy()
    if values.shape[-1] > max(256, 2 * count):
        values = np.partition(values, -count)[..., -count:]
    return torch.from_numpy(np.sort(values))[..., -count:].flip(-1).contiguous()


_largest_on_a_cpu = define(
    "largest",
    "(Tensor ranks, SymInt count) -> Tensor",
    _largest,
    lambda ranks, count: ranks.new_empty(*ranks.shape[:-1], count),
)
