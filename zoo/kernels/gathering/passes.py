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
        weights, lse[tile.at] = _softmax(tile, _modified(x, tile, _scores(x, tile)))
        mixed = tile.reader.mix(weights.to(out.dtype), x.v[tile.rows])
        out[tile.at] = mixed.masked_fill_(tile.idle, 0)
    return out, lse


def backward(x: Operands, upstream: Upstream, learning: Sequence[Tensor]) -> list[Tensor]:
    dtype, wide = x.q.dtype, upstream.lse.dtype
    dq = x.q.new_empty(x.q.shape)
    dv, *d_keys = (t.new_zeros(t.shape, dtype=wide) for t in (x.v, *_key_parts(x)))
    d_learning = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, wide)) for t in learning]
    for tile in tiles(x):
        reader, rows, d_out = tile.reader, tile.rows, upstream.d_out[tile.at]
        scores = _scores(x, tile).requires_grad_(x.score_mod is not None)
        with torch.enable_grad():
            modified = _modified(x, tile, scores)
        weights, _ = _softmax(tile, modified)
        d_scores = reader.dots(d_out, x.v[rows]).to(wide).contiguous()
        aten.softmax_backward_(d_scores, weights)
        if upstream.d_lse is not None:
            d_scores.addcmul_(weights, upstream.d_lse[tile.at][..., None])
        d_scores.masked_fill_(tile.idle, 0)
        if x.score_mod is not None:
            d_scores, *grads = gradients(modified, [scores, *learning], d_scores)
            d_scores = d_scores.masked_fill(tile.hidden, 0)
            for total, grad in zip(d_learning, grads, strict=True):
                total += grad.masked_fill(tile.idle.all(), 0)
        reader.spread_(dv[rows], weights.to(dtype), d_out)
        d_products = (d_scores * x.scale).to(dtype)
        parts = _key_parts(x), d_keys, _split(x, x.q[tile.at]), _split(x, dq[tile.at])
        for k, dk, q, dq_part in zip(*parts, strict=True):
            dq_part.copy_(reader.mix(d_products, k[rows]).masked_fill_(tile.idle, 0))
            reader.spread_(dk[rows], d_products, q)
    return [dq, d_keys[0], dv, *d_keys[1:], *d_learning]


def _scores(x: Operands, tile: Tile) -> Tensor:
    """`[B, T, H, picks]`, in float32 or wider."""
    pairs = zip(_split(x, x.q[tile.at]), _key_parts(x), strict=True)
    own, *shared = (tile.reader.dots(q, k[tile.rows]) for q, k in pairs)
    return sum(shared, own.to(torch.promote_types(own.dtype, torch.float32))).mul_(x.scale)


def _modified(x: Operands, tile: Tile, scores: Tensor) -> Tensor:
    if x.score_mod is None:
        return scores
    modified = x.score_mod(scores.masked_fill(tile.idle, 0), *tile.indices(scores.size(2)))
    return modified.to(scores.dtype).expand_as(scores)


def _softmax(tile: Tile, scores: Tensor) -> tuple[Tensor, Tensor]:
    scores = scores.masked_fill(tile.hidden, -torch.inf)
    weights, largest = scores.softmax(dim=-1), scores.amax(dim=-1, keepdim=True)
    weights.masked_fill_(largest == -torch.inf, 0)
    return weights, (largest - weights.amax(-1, keepdim=True).clamp_(min=1e-30).log_())[..., 0]


def _key_parts(x: Operands) -> list[Tensor]:
    return [x.k] if x.k_shared is None else [x.k, x.k_shared]


def _split(x: Operands, like_q: Tensor) -> Sequence[Tensor]:
    return like_q.split([part.size(3) for part in _key_parts(x)], dim=-1)
