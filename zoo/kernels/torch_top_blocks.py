"""The choice of blocks in PyTorch operations and linear memory."""

import torch
from torch import Tensor

from zoo.kernels.best import best_places
from zoo.kernels.call import Ranking
from zoo.kernels.operators import ranking_operator

_SCORES_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}
_FEW_PICKS = {"cpu": 2, "cuda": 8}  # up to which a pass for each is faster than ranking


def top_blocks(x: Ranking) -> Tensor:
    # A decoding step has no loop to hide from the compiler, and is spared the operator's overhead.
    return _of_some_queries(x) if x.q.size(1) == 1 else _of_all_queries(x)


def _in_slices(x: Ranking) -> Tensor:
    (batch, queries, heads, _), slots = x.q.shape, x.summaries.size(1)
    summaries = x.summaries.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # slots last
    numbers = x.q.new_empty(batch, queries, heads, x.picks, dtype=torch.int32)
    step = max(1, _SCORES_AT_ONCE[x.q.device.type] // (batch * heads * slots))
    if x.q.is_cpu and queries // 8 >= step // 4:  # more slices score fewer slots that lie ahead
        step = min(step, max(1, queries // 8))
    for first in range(0, queries, step):
        now = slice(first, first + step)
        # Each block's worth of later queries rules out one more of the last slots.
        reached = max(slots - max(queries - now.stop, 0) // x.size, 1)
        # Earlier documents rule out the first slots, but finding out would stall a GPU.
        earliest = int(x.starts[:, now].min()) if x.q.is_cpu else 0
        passed = min(max(earliest, 0) // x.size, reached - 1)
        starts = x.starts[:, now] - passed * x.size
        some = x.q[:, now], summaries[:, passed:reached], starts, x.positions[:, now]
        numbers[:, now] = _of_some_queries(Ranking(*some, x.size, x.picks))
    return numbers


def _of_some_queries(x: Ranking) -> Tensor:
    _, slots, kv_heads, _ = x.summaries.shape
    q = x.q.unflatten(2, (kv_heads, -1)).float()
    scores = torch.einsum("btgrd,bsgd->btgrs", q, x.summaries).flatten(2, 3)
    first, end = (bound[..., None, None] for bound in x.candidates())
    slot = torch.arange(slots, device=q.device)
    earlier = (slot >= first) & (slot < end)
    if x.picks > _FEW_PICKS["cpu" if q.is_cpu else "cuda"]:
        winners = best_places(scores, earlier, x.picks)
    else:
        winners = _one_by_one(scores.where(earlier, -torch.inf), x.picks)
    return (winners - first).clamp_(min=-1).int()


def _one_by_one(scores: Tensor, count: int) -> Tensor:
    """`best_places`, of the scores above minus infinity."""
    rounds = []
    for _ in range(count):
        rounds.append(scores.max(dim=-1, keepdim=True))
        scores.scatter_(-1, rounds[-1].indices, -torch.inf)
    best, places = (torch.cat(each, dim=-1) for each in zip(*rounds, strict=True))
    return places.where(best > -torch.inf, -1)


_of_all_queries = ranking_operator("top_blocks", _in_slices)
