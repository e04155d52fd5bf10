"""Under torch.compile on a CPU: the specification on a tile of queries at a time, recomputed."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from zoo.kernels import reference
from zoo.kernels.call import Operands

_QUERIES_AT_ONCE = 256


def attend(x: Operands) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.q.dtype, torch.float32)  # the tiles' gradients are summed in it
    k, v = x.joined_keys().to(wide), x.v.to(wide)
    tiles = [
        checkpoint(_tile, x, k, v, first, use_reentrant=False)
        for first in range(0, x.q.size(1), _QUERIES_AT_ONCE)
    ]
    return torch.cat([out for out, _ in tiles], dim=1), torch.cat([lse for _, lse in tiles], dim=1)


def _tile(x: Operands, k: Tensor, v: Tensor, first: int) -> tuple[Tensor, Tensor]:
    score_mod = x.score_mod
    assert score_mod is not None
    queries = slice(first, first + _QUERIES_AT_ONCE)
    start = max(x.past + first - x.window + 1, 0) if x.window else 0
    keys = slice(start, x.past + first + _QUERIES_AT_ONCE)

    def shifted(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score_mod(score, batch, head, query + start, key + start)

    tile = x._replace(
        q=x.q[:, queries],
        k=k[:, keys].to(x.q.dtype),
        v=v[:, keys].to(x.q.dtype),
        k_shared=None,
        positions=None if x.positions is None else x.positions[:, keys],
        chosen=None if x.chosen is None else x.chosen[:, queries],
        score_mod=shifted,
    )
    return reference.attend(tile)
