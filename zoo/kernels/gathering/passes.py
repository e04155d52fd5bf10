"""Both passes of the `torch` back end, a tile of queries at a time.

The backward pass computes the weights again. Autograd differentiates only a `score_mod`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Operands, Upstream
from zoo.kernels.gathering.tiles import Tile, tiles
from zoo.kernels.operators import empty_results
from zoo.kernels.score_mods.tiled import gradients


def forward(x: Operands) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(x.q, x.v)
    for tile in tiles(x):
        scores = _scores(tile, _queries(x, tile), x.scale)
        if x.score_mod is not None:
            scores = scores.copy_(x.score_mod(scores, *tile.indices()))
        weights = tile.hide_(scores, -torch.inf).softmax(dim=-1)
        largest, mixed = scores.amax(dim=-1), tile.reader.mix(weights.to(tile.v.dtype), tile.v)
        tile_lse = largest - weights.amax(dim=-1).log_()
        keyless = largest == -torch.inf  # such a query has only NaN so far
        if not keyless.is_cpu or keyless.any():
            mixed.masked_fill_(keyless[..., None], 0)
            tile_lse.masked_fill_(keyless, -torch.inf)
        tile.of(out).copy_(mixed)
        tile.of(lse).copy_(tile_lse)
    return out, lse


def backward(x: Operands, upstream: Upstream, learning: Sequence[Tensor]) -> list[Tensor]:
    _, lse, d_out, d_lse = upstream
    keyless, wide, dq = lse[..., None] == -torch.inf, lse.dtype, x.q.new_empty(x.q.shape)
    lse = lse[..., None].masked_fill(keyless, 0)
    _, *sources = x.differentiable().values()
    dk, dv, *d_shared = (t.new_zeros(t.movedim(2, 0).shape, dtype=wide) for t in sources)
    d_learning = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, wide)) for t in learning]
    for tile in tiles(x):
        reader, dtype, queries = tile.reader, tile.v.dtype, _queries(x, tile)
        modified = scores = _scores(tile, queries, x.scale)
        if x.score_mod is not None:
            tile.hide_(scores, 0).requires_grad_()
            with torch.enable_grad():
                modified = x.score_mod(scores, *tile.indices()).to(wide).expand_as(scores)
        weights = tile.hide_((modified - tile.of(lse)).exp_(), 0).contiguous()
        d_mixed = tile.of(d_out).to(dtype).contiguous()
        d_scores = tile.hide_(reader.dots(d_mixed, tile.v).to(wide), 0).contiguous()
        aten.softmax_backward_(d_scores, weights)
        if d_lse is not None:
            d_scores.addcmul_(weights, tile.of(d_lse)[..., None])
        if x.score_mod is not None:
            d_scores, *grads = gradients(modified, [scores, *learning], d_scores)
            d_scores = tile.hide_(d_scores.contiguous(), 0)
            for total, grad in zip(d_learning, grads, strict=True):
                total += grad.masked_fill(tile.of(keyless).all(), 0)  # if no query has a key

        reader.spread_(dv[tile.groups, tile.rows], weights.to(dtype), d_mixed)
        d_products = d_scores.mul_(x.scale).to(dtype)
        totals = [dk[tile.groups, tile.rows], *(total[:, tile.rows] for total in d_shared)]
        parts = tile.keys, totals, queries, _split(tile, dq)
        for k, total, q, dq_part in zip(*parts, strict=True):
            dq_part.copy_(reader.mix(d_products, k))
            reader.spread_(total, d_products, q)
    if x.q.size(1) == 1:  # a query without keys points at key 0, which may hold NaN
        dq.masked_fill_(keyless, 0)
    return [dq, *(total.movedim(0, 2) for total in (dk, dv, *d_shared)), *d_learning]


def _queries(x: Operands, tile: Tile) -> list[Tensor]:
    return [part.to(tile.v.dtype).contiguous() for part in _split(tile, x.q)]


def _split(tile: Tile, like_q: Tensor) -> Sequence[Tensor]:
    """The tile's columns for each part of the keys."""
    return tile.of(like_q).split_with_sizes([part.size(3) for part in tile.keys], dim=-1)


def _scores(tile: Tile, queries: Sequence[Tensor], scale: float) -> Tensor:
    """`[H, B, T, picks]`, in float32 or wider."""
    own, *shared = (tile.reader.dots(q, k) for q, k in zip(queries, tile.keys, strict=True))
    return sum(shared, own.to(torch.promote_types(own.dtype, torch.float32))).mul_(scale)
