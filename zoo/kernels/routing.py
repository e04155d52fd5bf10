"""MoBA's choice of blocks in PyTorch operations and linear memory.

Only a whole block can be an earlier block, and whole blocks never overlap. So at most one starts
in each stretch of `block_size` tokens, its *slot*, however the documents lie in the row.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.call import Operands, Routing
from zoo.kernels.operators import routing_operator

_SCORES_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}


def slot_starts(positions: Tensor, block_size: int) -> Tensor:
    """`[B, S // block_size]` int32: the first token of each slot's whole block, or -1."""
    slots = positions.size(1) // block_size
    ends_block = positions[:, block_size - 1 :] % block_size == block_size - 1
    token = torch.arange(ends_block.size(1), dtype=torch.int32, device=positions.device)
    starts = F.pad(token.where(ends_block, -1), (0, block_size), value=-1)
    return starts[:, : slots * block_size].unflatten(1, (slots, block_size)).amax(dim=-1)


def _block_means(x: Operands, starts: Tensor, block_size: int) -> Tensor:
    """`[B, G, width, slots]`, in float32."""
    keys = x.joined_keys()
    if x.positions is None:
        blocks = keys[:, : starts.size(1) * block_size].unflatten(1, (-1, block_size))
    else:
        rows = torch.arange(len(keys), device=keys.device)[:, None, None]
        offsets = torch.arange(block_size, device=keys.device)
        blocks = keys[rows, starts.clamp(min=0)[..., None] + offsets]
    return blocks.mean(dim=2, dtype=torch.float32).permute(0, 2, 3, 1).contiguous()


def _choose_blocks(x: Operands, routing: Routing) -> Tensor:
    (batch, queries, heads, _), size = x.q.shape, routing.block_size
    positions = x.key_positions()
    length = positions.size(1)
    chosen = positions.new_full((batch, queries, heads, routing.top_k - 1), -1)
    if routing.top_k == 1 or length <= size:
        return chosen
    starts = slot_starts(positions, size)
    means = _block_means(x, starts, size)
    token = torch.arange(length, device=x.q.device)
    document = (token - positions)[:, -queries:, None]
    own_block = (token - positions % size)[:, -queries:, None]

    step = max(1, _SCORES_AT_ONCE[x.q.device.type] // (batch * heads * starts.size(1)))
    for first in range(0, queries, step):
        now = slice(first, first + step)
        slots = min(length, length - queries + first + step) // size
        if slots == 0:
            continue
        start = starts[:, None, :slots]
        earlier = (start >= document[:, now]) & (start < own_block[:, now])
        q = x.q[:, now].unflatten(2, (x.k.size(2), -1)).float()
        gate = torch.einsum("btgrd,bgds->btgrs", q, means[..., :slots]).flatten(2, 3)
        best, slot = best_of(gate.where(earlier[:, :, None], -torch.inf), routing.top_k - 1)
        picked = starts.gather(1, slot.flatten(1)).view_as(slot)
        chosen[:, now, :, : slot.size(-1)] = picked.where(best > -torch.inf, -1)
    return chosen


def best_of(gate: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, which does not say how it breaks ties; here the lowest index wins."""
    if count > 8:
        best, slot = gate.sort(dim=-1, descending=True, stable=True)
        return best[..., :count], slot[..., :count]
    rounds = []
    for _ in range(count):
        rounds.append(gate.max(dim=-1, keepdim=True))
        gate.scatter_(-1, rounds[-1].indices, -torch.inf)
    return torch.cat([r.values for r in rounds], -1), torch.cat([r.indices for r in rounds], -1)


choose_blocks = routing_operator("choose_blocks", _choose_blocks)
