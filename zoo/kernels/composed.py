"""Document masks, routing and cached keys on top of any library's dense kernel.

The pieces' softmaxes are merged by their log-sum-exp. Given the merged output and log-sum-exp,
each piece's ordinary backward pass yields its exact share of the gradients.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from zoo.kernels.call import Operands, Upstream
from zoo.kernels.dense import HUGE, Dense, DenseBackward
from zoo.kernels.operators import empty_results
from zoo.kernels.pieces import MOST_SEGMENTS, Piece, earlier_pieces, own_pieces


@dataclass(frozen=True)
class Composed:
    """The two passes of `attention_operator`, for one-part keys and no window."""

    dense: Dense
    dense_backward: DenseBackward

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        if x.plain:
            return self.dense(x.q, x.k, x.v, True, x.scale)
        x = x.contiguous()
        out, lse = self._own_forward(x)
        if not x.block_size and not x.past:
            return out, lse

        # Running sums of values and of weights, both relative to exp(running_max).
        values, weights, running_max = out.to(lse.dtype), torch.ones_like(lse), lse
        for piece in earlier_pieces(x):
            part, part_lse = self.dense(*piece.inputs(x), False, x.scale)
            rows = piece.queries.flatten()
            part_lse = part_lse.where(piece.real[..., None], -HUGE).flatten(0, 1)
            old = piece.rows(running_max)[rows]
            piece.rows(running_max).scatter_reduce_(
                0, rows[:, None].expand_as(old), part_lse, "amax"
            )
            new = piece.rows(running_max)[rows]
            rescale, weight = (old - new).exp(), (part_lse - new).exp()
            piece.rows(weights)[rows] *= rescale
            piece.rows(values)[rows] *= rescale[..., None]
            piece.rows(weights).index_add_(0, rows, weight)
            piece.rows(values).index_add_(0, rows, part.flatten(0, 1) * weight[..., None])
        return values.div_(weights[..., None]).to(x.q.dtype), running_max + weights.log()

    def backward(self, x: Operands, upstream: Upstream) -> list[Tensor]:
        upstream = upstream.map(Tensor.contiguous)
        if x.plain:
            return self.dense_backward(x.q, x.k, x.v, upstream, True, x.scale)
        x = x.contiguous()
        q, k, v, pieces, totals = x.q, x.k, x.v, earlier_pieces(x), None
        if length := _regular_length(x):

            def cut(t: Tensor) -> Tensor:
                return t.view(-1, length, *t.shape[2:])

            own = self.dense_backward(cut(q), cut(k), cut(v), upstream.map(cut), True, x.scale)
            totals = [
                grad.to(upstream.lse.dtype).contiguous().view_as(t)
                for grad, t in zip(own, (q, k, v), strict=True)
            ]
        else:
            pieces = chain(own_pieces(x), pieces)

        def of_piece(piece: Piece, given: Upstream) -> list[Tensor]:
            return self.dense_backward(*piece.inputs(x), given, piece.causal, x.scale)

        return summed_gradients(x, upstream, pieces, of_piece, totals)

    def _own_forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        if length := _regular_length(x):
            q, k, v = (t.view(-1, length, *t.shape[2:]) for t in (x.q, x.k, x.v))
            out, lse = self.dense(q, k, v, True, x.scale)
            return out.contiguous().view(*x.q.shape[:3], -1), lse.contiguous().view(x.q.shape[:3])
        return placed_results(x, own_pieces(x), lambda p: self.dense(*p.inputs(x), True, x.scale))


def placed_results(
    x: Operands, pieces: Iterable[Piece], forward: Callable[[Piece], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, from pieces that hold each query once."""
    out, lse = empty_results(x.q, x.v)
    for piece in pieces:
        part, part_lse = forward(piece)
        rows = piece.queries[piece.real]
        piece.rows(out)[rows] = part[piece.real]
        piece.rows(lse)[rows] = part_lse[piece.real]
    return out, lse


def summed_gradients(
    x: Operands,
    upstream: Upstream,
    pieces: Iterable[Piece],
    backward: Callable[[Piece, Upstream], list[Tensor]],
    totals: list[Tensor] | None = None,
) -> list[Tensor]:
    """The pieces' gradients, added to any `totals`. All tensors are contiguous."""
    totals = totals or [torch.zeros_like(t, dtype=upstream.lse.dtype) for t in (x.q, x.k, x.v)]
    for piece in pieces:
        given = upstream.map(piece.of_queries)
        given = given._replace(lse=given.lse.where(piece.real[..., None], HUGE))
        places = piece.queries, piece.keys, piece.keys
        for total, rows, part in zip(totals, places, backward(piece, given), strict=True):
            piece.rows(total).index_add_(0, rows.flatten(), part.flatten(0, 1).to(total.dtype))
    return [total.to(x.q.dtype) for total in totals]


def _regular_length(x: Operands) -> int:
    """The length of the `own_pieces` if all have the same, so that a view gives them; else 0."""
    length = x.k.size(1)
    size = min(x.block_size or length, length)
    regular = x.positions is None and x.q.size(1) == length and length % size == 0
    return size if regular and len(x.q) * length // size <= MOST_SEGMENTS else 0
