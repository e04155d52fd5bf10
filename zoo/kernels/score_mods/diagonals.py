"""Compute what depends only on `query - key` once for each diagonal of a tile, not for each score.

Relative biases look a distance up in a table. For each score, that lookup and its gradient would
take longer than all the rest of attention.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.score_mods.recording import Operation, Recording, is_name

_SUBTRACTIONS = Tensor.__sub__, Tensor.sub, torch.sub


def along_diagonals(recording: Recording) -> Recording:
    """The same function, for `[groups, queries, heads, keys]` tiles of consecutive tokens."""
    score, _, _, query, key, *_ = recording.inputs
    per_score, per_diagonal = {score, query, key}, set[str]()
    operations: list[Operation] = []

    def spread(x: Any) -> Any:
        if not is_name(x) or x not in per_diagonal:
            return x
        operations.append(Operation(_Spread.apply, ((x, query), {}), [f"{x} spread"]))
        return f"{x} spread"

    for operation in recording.operations:
        function, arguments, results, elementwise = operation
        used = operation.reads()
        if function in _SUBTRACTIONS and arguments in (((query, key), {}), ((key, query), {})):
            sign = 1 if arguments[0][0] == query else -1
            operation = Operation(_distances, ((query, key, sign), {}), results)
            per_diagonal.update(results)
        elif used & per_diagonal and not used & per_score and elementwise:
            per_diagonal.update(results)
        elif used & (per_diagonal | per_score):
            operation = operation.with_arguments(spread)
            per_score.update(results)
        operations.append(operation)
    return Recording(recording.inputs, operations, spread(recording.result))


def _distances(query: Tensor, key: Tensor, sign: int) -> Tensor:
    """`[1, 1, 1, diagonals]`, from the last query's first key to the first query's last key."""
    longest = query[:, -1:] - key[..., :1]
    return sign * (longest - torch.arange(query.numel() + key.numel() - 1))


class _Spread(torch.autograd.Function):
    """`[groups, 1, heads, diagonals]` as `[groups, queries, heads, keys]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, query: Tensor) -> Tensor:
        groups, _, heads, diagonals = x.shape
        return _skewed(x.expand(groups, query.numel(), heads, diagonals).contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        groups, queries, heads, keys = grad.shape
        straight = grad.new_zeros(groups, queries, heads, queries + keys - 1)
        _skewed(straight).copy_(grad)
        return straight.sum(dim=1, keepdim=True), None


def _skewed(x: Tensor) -> Tensor:
    """A view of `[groups, queries, heads, diagonals]` that starts one earlier for each query."""
    groups, queries, heads, diagonals = x.shape
    strides = queries * heads * diagonals, heads * diagonals - 1, diagonals, 1
    shape = groups, queries, heads, diagonals - queries + 1
    return x.as_strided(shape, strides, x.storage_offset() + queries - 1)
