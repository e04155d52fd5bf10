"""A `score_mod` on a CPU: tiles of whole rows of scores, which the backward pass computes again.

Autograd differentiates only the `score_mod`. The rest is written out, as in `panels.py`, whose
layout this shares: `[B · G, T · H / G, width]`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Operands, ScoreMod, Upstream
from zoo.kernels.panels import (
    LN_2,
    WORTH_A_CALL,
    exponentiate,
    folded,
    packed,
    product,
    takes_onednn,
    unfolded,
)
from zoo.kernels.score_mods.diagonals import along_diagonals
from zoo.kernels.score_mods.recording import Replay
from zoo.kernels.score_mods.visibility import key_ranges, mask_mod_of

_SCORES_AT_ONCE = 2**21
_TALLEST = 256  # rows of a tile


class _Tile(NamedTuple):
    groups: slice  # of key heads, over all rows of the batch
    rows: slice  # of a key head's queries, which are ordered by token and then by head
    keys: slice
    indices: tuple[Tensor, ...]  # batch, head, query and key, which broadcast to `shape`
    shape: tuple[int, ...]  # groups, tokens, heads of a group, keys
    edges: list[tuple[slice, Tensor]]  # the columns that some query may not read, and which

    def hide_(self, x: Tensor, value: float) -> Tensor:
        for columns, hidden in self.edges:
            x[..., columns].masked_fill_(hidden, value)
        return x

    def without_masked_pairs(self) -> "_Tile":
        """The same tile, but where a key is masked the `score_mod` gets the query's own index."""
        batch, head, query, key = self.indices
        hidden = ~self.hide_(torch.ones(self.shape, dtype=torch.bool), False)
        return self._replace(indices=(batch, head, query, query.where(hidden, key)))


class _Room:
    """Memory that all tiles use in turn: fresh memory costs more in page faults than a softmax."""

    def __init__(self, x: Operands) -> None:
        size = max(_SCORES_AT_ONCE, _tokens(x) * x.q.size(2) // x.k.size(2) * x.k.size(1))
        wide = torch.promote_types(x.q.dtype, torch.float32)
        # Views of `data` have version counters of their own, so autograd does not mix them up.
        self.scores, self.weights, self.d_weights = (
            t.data for t in x.q.new_empty(3, size, dtype=wide)
        )
        self.narrow = None if x.q.dtype == wide else x.q.new_empty(size)

    def product(self, a: Tensor, b: Tensor, place: Tensor) -> Tensor:
        """`a @ b` in float32 or wider, in that place."""
        shape = *a.shape[:2], b.size(2)
        if self.narrow is None:
            return _product(a, b, _shaped(place, shape))
        return _shaped(place, shape).copy_(_product(a, b, _shaped(self.narrow, shape)))

    def narrowed(self, x: Tensor) -> Tensor:
        """`x` in the operands' dtype, until the next call."""
        return x if self.narrow is None else _shaped(self.narrow, x.shape).copy_(x)


def _shaped(room: Tensor, shape: Sequence[int]) -> Tensor:
    return room[: math.prod(shape)].view(shape)


def forward(x: Operands) -> tuple[Tensor, Tensor]:
    """For one-part keys, and a `score_mod` that is a `Replay`."""
    (q, k, v), room, by_diagonal = _folded_inputs(x), _Room(x), _by_diagonal(x)
    out = q.new_empty(*q.shape[:2], v.size(2))
    lse = q.new_empty(*q.shape[:2], 1, dtype=room.scores.dtype)
    for tile in _tiles(x):
        groups, rows, keys = tile.groups, tile.rows, tile.keys
        scores = room.product(q[groups, rows], packed(k[groups, keys]).mT, room.scores)
        modified = by_diagonal(scores.view(tile.shape), *tile.indices)
        weights, lse[groups, rows] = _softmax(tile, modified, room)
        out[groups, rows] = _product(room.narrowed(weights), v[groups, keys])
    return unfolded(out, x.q), unfolded(lse, x.q)[..., 0]


def backward(x: Operands, upstream: Upstream, learning: Sequence[Tensor]) -> list[Tensor]:
    assert x.score_mod is not None
    (q, k, v), room, by_diagonal = _folded_inputs(x), _Room(x), _by_diagonal(x)
    d_out = folded(upstream.d_out, x.k.size(2))
    d_lse = None if upstream.d_lse is None else folded(upstream.d_lse[..., None], x.k.size(2))
    dq, wide = torch.empty_like(q), room.scores.dtype
    dk, dv, *d_learning = (
        torch.zeros_like(t, dtype=torch.promote_types(t.dtype, wide)) for t in (k, v, *learning)
    )

    def through_softmax(tile: _Tile, score_mod: ScoreMod) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The weights, and the gradients of the unmodified scores and of the tensors that learn."""
        groups, rows, keys = tile.groups, tile.rows, tile.keys
        scores = room.product(q[groups, rows], packed(k[groups, keys]).mT, room.scores)
        scores = scores.view(tile.shape).detach().requires_grad_()
        with torch.enable_grad():
            modified = score_mod(scores, *tile.indices).to(wide).expand(tile.shape)
        weights, _ = _softmax(tile, modified, room)
        d_modified = room.product(d_out[groups, rows], packed(v[groups, keys]).mT, room.d_weights)
        aten.softmax_backward_(d_modified, weights)
        if d_lse is not None:
            d_modified.addcmul_(weights, d_lse[groups, rows])
        d_scores, *grads = gradients(modified, [scores, *learning], d_modified.view(tile.shape))
        return weights, tile.hide_(d_scores, 0).flatten(1, 2), grads

    for tile in _tiles(x):
        groups, rows, keys = tile.groups, tile.rows, tile.keys
        weights, d_scores, grads = through_softmax(tile, by_diagonal)
        if not all(grad.sum().isfinite() for grad in grads):  # perhaps a masked pair's 0 × ∞
            weights, d_scores, grads = through_softmax(tile.without_masked_pairs(), x.score_mod)
        for total, grad in zip(d_learning, grads, strict=True):
            total += grad
        dv[groups, keys].add_(_product(room.narrowed(weights).mT, d_out[groups, rows]))
        d_scores = room.narrowed(d_scores)
        dq[groups, rows] = _product(d_scores, k[groups, keys])
        dk[groups, keys].add_(_product(d_scores.mT, q[groups, rows]))
    return [unfolded(dq.mul_(x.scale), x.q), unfolded(dk, x.k), unfolded(dv, x.v), *d_learning]


def _by_diagonal(x: Operands) -> Replay:
    assert isinstance(x.score_mod, Replay)
    return Replay(along_diagonals(x.score_mod.recording), x.score_mod.used)


def gradients(result: Tensor, inputs: list[Tensor], d_result: Tensor) -> Sequence[Tensor]:
    """As `torch.autograd.grad`, with zeros for the inputs that `result` does not depend on."""
    if not result.requires_grad:
        return [torch.zeros_like(t) for t in inputs]
    return torch.autograd.grad(result, inputs, d_result, materialize_grads=True)


def _softmax(tile: _Tile, scores: Tensor, room: _Room) -> tuple[Tensor, Tensor]:
    """`[groups, rows, keys]` weights, and the log-sum-exp of each row."""
    exponents = _shaped(room.d_weights, tile.shape)  # which is not in use yet
    torch.mul(scores.detach().to(exponents.dtype).expand(tile.shape), 1 / LN_2, out=exponents)
    exponents = tile.hide_(exponents, -torch.inf).flatten(1, 2)
    weights = _shaped(room.weights, exponents.shape)
    sums, lse = exponentiate(exponents, weights)
    return weights.div_(sums), lse


def _tiles(x: Operands) -> Iterator[_Tile]:
    (batch, queries, heads, _), kv_heads = x.q.shape, x.k.size(2)
    together, reads, (possibly, surely) = heads // kv_heads, mask_mod_of(x), key_ranges(x)
    widest, tokens = x.window or x.k.size(1), _tokens(x)
    for first in range(0, queries, tokens):
        last = min(first + tokens, queries)
        query, stop = torch.arange(first, last).view(1, -1, 1, 1), x.past + last
        at_once = max(_SCORES_AT_ONCE // (tokens * together * min(widest + tokens, stop)), 1)
        for group in range(0, batch * kv_heads, at_once):
            groups = torch.arange(group, min(group + at_once, batch * kv_heads)).view(-1, 1, 1, 1)
            row = groups // kv_heads
            head = groups % kv_heads * together + torch.arange(together).view(-1, 1)
            start = int(possibly[row, query].min())
            key = torch.arange(start, stop).view(1, 1, 1, -1)
            # All of the tile's queries read the keys between its two edges.
            left, right = int(surely[row, query].max()) - start, x.past + first - start
            columns = [slice(left), slice(right, None)] if left < right else [slice(None)]
            yield _Tile(
                groups=slice(group, group + at_once),
                rows=slice(first * together, last * together),
                keys=slice(start, stop),
                indices=(row, head, query + x.past, key),
                shape=(len(groups), last - first, together, stop - start),
                edges=[
                    (some, ~reads(row, head, query, key[..., some]))
                    for some in columns
                    if some.stop != 0
                ],
            )


def _tokens(x: Operands) -> int:
    """Queries in a tile. Taller ones multiply faster, and compute more of what the mask hides."""
    widest, together = x.window or x.k.size(1), x.q.size(2) // x.k.size(2)
    return min(max(widest // 8, 32), max(_TALLEST // together, 32))


def _folded_inputs(x: Operands) -> tuple[Tensor, Tensor, Tensor]:
    kv_heads = x.k.size(2)
    return folded(x.q, kv_heads, x.scale), folded(x.k, kv_heads), folded(x.v, kv_heads)


def _product(a: Tensor, b: Tensor, room: Tensor | None = None) -> Tensor:
    """oneDNN takes only one matrix at a time, but the `score_mod` is best run on several."""
    scores = max(a[0].numel(), a.size(1) * b.size(2))
    if len(a) == 1 or not takes_onednn(a) or scores < WORTH_A_CALL:
        return product(a, b, room)
    return torch.cat(
        [product(*pair) for pair in zip(a.split(1), b.split(1), strict=True)], out=room
    )
