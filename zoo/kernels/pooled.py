"""Attention over entries that are each pooled from `size` tokens, on any back end's causal kernel.

A query reads the complete entries of its document, so `size` consecutive queries read the same
ones. They are folded into the head axis of one query, at the last of those entries. That leaves
plain causal attention over the entries, with `size` times as many query heads.
"""

import torch
from torch import Tensor

from zoo.kernels.front import attention
from zoo.kernels.selection import Kernel


def attend_pooled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    size: int,
    starts: Tensor,
    positions: Tensor,
    kernel: Kernel,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp: zeros and minus infinity for a query with no entry yet.

    `q` holds the newest tokens, and `k` and `v` the slots up to the last that they can complete.
    `starts` and `positions` are as `top_blocks` takes them.
    """
    (batch, queries, heads, width), (_, slots, kv_heads, _) = q.shape, k.shape
    starts, positions = starts.expand(batch, -1), positions.expand(batch, -1)
    first, count = starts // size, (positions + 1) // size
    recent = min(slots, queries // size + 3)  # slots that can be a new query's last
    last = (first + count - 1 - (slots - recent)).where(count > 0, recent)  # or a spare one
    rows, phase = torch.arange(batch, device=q.device)[:, None], (positions + 1) % size

    folded = q.new_zeros(batch, recent + 1, size, heads, width).index_put((rows, last, phase), q)
    folded = folded[:, :recent].unflatten(3, (kv_heads, -1)).transpose(2, 3).flatten(2, 4)
    slot = torch.arange(slots + 1, device=q.device).expand(batch, -1)
    documents = slot.scatter(1, last + slots - recent, first)[:, :slots]
    documents = documents.flip(1).cummin(dim=1).values.flip(1)  # each slot's document's first
    within = slot[:, :slots] - documents
    out, lse = attention(
        folded, k, v, scale=scale, positions=within, return_lse=True, kernel=kernel
    )

    def unfolded(x: Tensor) -> Tensor:
        x = x.unflatten(2, (kv_heads, size, -1)).transpose(2, 3).flatten(3, 4)
        return x[rows, last.clamp(max=recent - 1), phase]

    some = (count > 0)[..., None]
    return unfolded(out).where(some[..., None], 0), unfolded(lse).where(some, -torch.inf)
