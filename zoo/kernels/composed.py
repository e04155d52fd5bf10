"""Document masks, routing and cached keys on top of any library's dense kernel.

The pieces' softmaxes are merged by their log-sum-exp. Given the merged output and log-sum-exp,
each piece's ordinary backward pass yields its exact share of the gradients.
"""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from zoo.kernels.call import Operands, Upstream
from zoo.kernels.dense import Dense, DenseBackward
from zoo.kernels.operators import empty_results
from zoo.kernels.pieces import MOST_SEGMENTS, earlier_pieces, own_pieces

_HUGE = 1e30  # a log-sum-exp that leaves padding no weight, without the NaNs of infinity


@dataclass(frozen=True)
class Composed:
    """The two passes of `attention_operator`, for one-part keys and no window."""

    dense: Dense
    dense_backward: DenseBackward

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        if x.plain:
            return self.dense(x.q, x.k, x.v, True, x.scale)
        q, k, v = x.q.contiguous(), x.k.contiguous(), x.v.contiguous()
        out, lse = self._own_forward(x, q, k, v)
        if not x.block_size and q.size(1) == k.size(1):
            return out, lse

        # Running sums of values and of weights, both relative to exp(running_max).
        values, weights, running_max = out.to(lse.dtype), torch.ones_like(lse), lse
        for piece in earlier_pieces(x):
            part, part_lse = self.dense(
                piece.of_queries(q), piece.of_keys(k), piece.of_keys(v), False, x.scale
            )
            rows = piece.queries.flatten()
            part_lse = part_lse.where(piece.real[..., None], -_HUGE).flatten(0, 1)
            old = piece.rows(running_max)[rows]
            piece.rows(running_max).scatter_reduce_(
                0, rows[:, None].expand_as(old), part_lse, "amax"
            )
            new = piece.rows(running_max)[rows]
            fade, weight = (old - new).exp(), (part_lse - new).exp()
            piece.rows(weights)[rows] *= fade
            piece.rows(values)[rows] *= fade[..., None]
            piece.rows(weights).index_add_(0, rows, weight)
            piece.rows(values).index_add_(0, rows, part.flatten(0, 1) * weight[..., None])
        return values.div_(weights[..., None]).to(q.dtype), running_max + weights.log()

    def backward(self, x: Operands, upstream: Upstream) -> list[Tensor]:
        upstream = upstream.map(Tensor.contiguous)
        if x.plain:
            return self.dense_backward(x.q, x.k, x.v, upstream, True, x.scale)
        q, k, v, lse = x.q.contiguous(), x.k.contiguous(), x.v.contiguous(), upstream.lse
        pieces = earlier_pieces(x)
        if length := _regular_length(x):

            def cut(t: Tensor) -> Tensor:
                return t.view(-1, length, *t.shape[2:])

            own = self.dense_backward(cut(q), cut(k), cut(v), upstream.map(cut), True, x.scale)
            dq, dk, dv = (
                grad.to(lse.dtype).contiguous().view_as(t)
                for grad, t in zip(own, (q, k, v), strict=True)
            )
        else:
            dq, dk, dv = (torch.zeros_like(t, dtype=lse.dtype) for t in (q, k, v))
            pieces = chain(own_pieces(x), pieces)

        for piece in pieces:
            given = upstream.map(piece.of_queries)
            given = given._replace(lse=given.lse.where(piece.real[..., None], _HUGE))
            inputs = piece.of_queries(q), piece.of_keys(k), piece.of_keys(v)
            parts = self.dense_backward(*inputs, given, piece.causal, x.scale)
            places = piece.queries, piece.keys, piece.keys
            for total, rows, part in zip((dq, dk, dv), places, parts, strict=True):
                piece.rows(total).index_add_(0, rows.flatten(), part.flatten(0, 1).to(total.dtype))
        return [dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)]

    def _own_forward(self, x: Operands, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if length := _regular_length(x):
            q_, k_, v_ = (t.view(-1, length, *t.shape[2:]) for t in (q, k, v))
            out, lse = self.dense(q_, k_, v_, True, x.scale)
            return out.contiguous().view(*q.shape[:3], -1), lse.contiguous().view(q.shape[:3])
        out, lse = empty_results(q, v)
        for piece in own_pieces(x):
            part, part_lse = self.dense(
                piece.of_queries(q), piece.of_keys(k), piece.of_keys(v), True, x.scale
            )
            rows = piece.queries[piece.real]
            piece.rows(out)[rows] = part[piece.real]
            piece.rows(lse)[rows] = part_lse[piece.real]
        return out, lse


def _regular_length(x: Operands) -> int:
    """The one length of all the `own_pieces`, which are then a mere view; otherwise 0."""
    length = x.k.size(1)
    size = min(x.block_size or length, length)
    regular = x.positions is None and x.q.size(1) == length and length % size == 0
    return size if regular and len(x.q) * length // size <= MOST_SEGMENTS else 0
