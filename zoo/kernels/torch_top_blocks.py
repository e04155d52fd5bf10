"""The choice of blocks in PyTorch operations and linear memory."""

import torch
from torch import Tensor

from zoo.kernels.call import Ranking
from zoo.kernels.operators import ranking_operator

_SCORES_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}


def top_blocks(x: Ranking) -> Tensor:
    # A decoding step has no loop to hide from the compiler, and is spared the operator's overhead.
    return _of_some_queries(x) if x.q.size(1) == 1 else _of_all_queries(x)


def _in_slices(x: Ranking) -> Tensor:
    (batch, queries, heads, _), slots = x.q.shape, x.summaries.size(1)
    summaries = x.summaries.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # slots last
    numbers = x.q.new_empty(batch, queries, heads, x.picks, dtype=torch.int32)
    step = max(1, _SCORES_AT_ONCE[x.q.device.type] // (batch * heads * slots))
    for first in range(0, queries, step):
        now = slice(first, first + step)
        # Each block's worth of later queries rules out one more of the last slots.
        reached = max(slots - max(queries - now.stop, 0) // x.size, 1)
        some = x.q[:, now], summaries[:, :reached], x.starts[:, now], x.positions[:, now]
        numbers[:, now] = _of_some_queries(Ranking(*some, x.size, x.picks))
    return numbers


def _of_some_queries(x: Ranking) -> Tensor:
    _, slots, kv_heads, _ = x.summaries.shape
    q = x.q.unflatten(2, (kv_heads, -1)).float()
    scores = torch.einsum("btgrd,bsgd->btgrs", q, x.summaries).flatten(2, 3)
    first, end = (bound[..., None, None] for bound in x.candidates())
    slot = torch.arange(slots, device=q.device)
    earlier = (slot >= first) & (slot < end)
    best, winners = _best_of(scores.where(earlier, -torch.inf), x.picks)
    return (winners - first).where(best > -torch.inf, -1).int()


def _best_of(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, which does not say how it breaks ties; here the lowest index wins."""
    if count > 8:
        if scores.size(-1) < count:
            scores = torch.nn.functional.pad(scores, (0, count - scores.size(-1)), value=-torch.inf)
        best, slot = scores.sort(dim=-1, descending=True, stable=True)
        return best[..., :count], slot[..., :count]
    rounds = []
    for _ in range(count):
        rounds.append(scores.max(dim=-1, keepdim=True))
        scores.scatter_(-1, rounds[-1].indices, -torch.inf)
    return torch.cat([r.values for r in rounds], -1), torch.cat([r.indices for r in rounds], -1)


_of_all_queries = ranking_operator("top_blocks", _in_slices)
