"""Sparse attention on a CPU that scores every key, and masks those that a query does not read.

That is faster than gathering where queries read a large share of their keys, or small blocks.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from zoo.kernels import panels
from zoo.kernels.call import Operands, Upstream
from zoo.kernels.composed import placed_results, summed_gradients
from zoo.kernels.panel_masks import CausalBlocks, Named
from zoo.kernels.pieces import Piece, document_pieces


def blocks_forward(x: Operands) -> tuple[Tensor, Tensor]:
    numbers = _block_numbers(x)

    def attend(q: Tensor, k: Tensor, v: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        return panels.dense(q, k, v, CausalBlocks(q, k, numbers, x.block_size), x.scale)

    if x.positions is None:
        return attend(x.q, x.k, x.v, numbers)
    x = x.contiguous()
    return placed_results(
        x, document_pieces(x), lambda piece: attend(*piece.inputs(x), piece.of_queries(numbers))
    )


def blocks_backward(x: Operands, upstream: Upstream) -> list[Tensor]:
    numbers = _block_numbers(x)

    def backward(q: Tensor, k: Tensor, v: Tensor, numbers: Tensor, given: Upstream) -> list[Tensor]:
        mask = CausalBlocks(q, k, numbers, x.block_size)
        return panels.dense_backward(q, k, v, given, mask, x.scale)

    def of_piece(piece: Piece, given: Upstream) -> list[Tensor]:
        return backward(*piece.inputs(x), piece.of_queries(numbers), given)

    if x.positions is None:
        return backward(x.q, x.k, x.v, numbers, upstream)
    x = x.contiguous()
    return summed_gradients(x, upstream.map(Tensor.contiguous), document_pieces(x), of_piece)


def _block_numbers(x: Operands) -> Tensor:
    """`[B, T, H, picks + 1]`: the blocks that each query reads. Its own stands in for -1."""
    assert x.chosen is not None
    starts, positions = (t[..., None, None] for t in x.query_places())
    offsets = F.pad(x.chosen, (0, 1), value=-1).sub_(starts)
    offsets = offsets.bitwise_and_(2**31 - 1).minimum(positions)  # without its sign, -1 is huge
    return offsets.double().div_(x.block_size).long()  # whole numbers divide far more slowly


def named_forward(x: Operands) -> tuple[Tensor, Tensor]:
    assert x.named is not None
    return panels.dense(x.q, x.k, x.v, Named(x.q, x.k, x.named), x.scale)


def named_backward(x: Operands, upstream: Upstream, learning: Sequence[Tensor]) -> list[Tensor]:
    assert x.named is not None
    return panels.dense_backward(x.q, x.k, x.v, upstream, Named(x.q, x.k, x.named), x.scale)
