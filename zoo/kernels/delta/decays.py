"""What decay does within a chunk, for one decay in each head or one for each column.

A chunk has C tokens. Its `readers`, `[..., 2, C, K]`, are its queries and then its keys, and its
`writers`, `[..., C, K]`, are its keys times β. `log_decay` is `[..., C, 1 or K]`.

Every factor here is the decay over a span of tokens, made from that span alone. None exceeds 1, so
nothing overflows or cancels however strong the decay, and a decay of 0 cuts a document off exactly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Decayed(NamedTuple):
    """What links a chunk to the states before and after it, or the gradients of that."""

    readers: Tensor  # decayed from the chunk's start
    writers: Tensor  # decayed to its end
    total: Tensor  # [..., 1 or K, 1]: the state's decay over the chunk, in float32 or wider


def decays(readers: Tensor, writers: Tensor, log_decay: Tensor) -> "ByHead | ByColumn":
    return (ByHead if log_decay.size(-1) == 1 else ByColumn)(readers, writers, log_decay)


class ByHead:
    """The decay between two tokens is a number, which multiplies their score."""

    def __init__(self, readers: Tensor, writers: Tensor, log_decay: Tensor) -> None:
        self.readers, self.writers, size = readers, writers, writers.size(-2)
        finite = log_decay.clamp(min=torch.finfo(log_decay.dtype).min)
        spans = (finite * finite.new_ones(size, size).tril(-1)).cumsum_(dim=-2)
        self.between = _exp(spans).tril_().to(writers.dtype)[..., None, :, :]
        from_start = _exp(log_decay.cumsum(dim=-2))
        self.from_start = from_start.to(writers.dtype)[..., None, :, :]
        self.to_end = self.between[..., 0, -1, :, None].contiguous()
        total = from_start[..., -1:, :]
        self.decayed = Decayed(readers * self.from_start, writers * self.to_end, total)

    def scores(self) -> Tensor:
        """`[..., 2, C, C]`: each reader's decayed product with each writer up to its own."""
        products = self.readers.flatten(-3, -2) @ self.writers.mT
        return products.unflatten(-2, (2, -1)).mul_(self.between)

    def gradients(self, d: Decayed, scores: Tensor, d_scores: Tensor) -> list[Tensor]:
        """Of the readers, the writers and `log_decay`. It overwrites the gradients that it gets."""
        wide = d.total.dtype
        # A token's decay lies in the span of every pair of an earlier writer and a later reader.
        pairs = torch.add(*(scores * d_scores).unbind(-3)).to(wide)
        pairs[..., -1, :] += (self.decayed.writers * d.writers).sum(dim=-1)
        from_state = (self.decayed.readers * d.readers).sum(dim=-1).sum(dim=-2, dtype=wide)
        from_state[..., -1:] += (self.decayed.total * d.total)[..., 0]
        by_writer = torch.cat([from_state[..., None], pairs[..., :-1]], dim=-1)
        d_log_decay = by_writer.cumsum_(dim=-1).tril_().sum(dim=-2)[..., None]

        d_products = d_scores.mul_(self.between).flatten(-3, -2)
        d_readers = (d_products @ self.writers).view_as(self.readers)
        d_writers = d_products.mT @ self.readers.flatten(-3, -2)
        d_readers.addcmul_(d.readers, self.from_start)
        return [d_readers, d_writers.addcmul_(d.writers, self.to_end), d_log_decay]


class ByColumn:
    """The decay between two tokens is a vector, which must be split between reader and writer.

    Any two tokens lie in the two halves of exactly one block of 2, 4, ... C tokens. The reader
    takes the decay since that block's middle, and the writer the decay up to it.
    """

    def __init__(self, readers: Tensor, writers: Tensor, log_decay: Tensor) -> None:
        self.readers, self.writers, dtype = readers, writers, writers.dtype
        self.decay = totals = _exp(log_decay)
        readers, writers = readers * totals[..., None, :, :], writers.to(totals.dtype, copy=True)
        self.levels: list[_Level] = []
        while totals.size(-2) > 1:
            size = writers.size(-2) // totals.size(-2)
            first, second = totals.unflatten(-2, (-1, 2, 1)).unbind(-3)
            late, early = _late(readers, size), _early(writers, size)
            halves = (x.to(dtype, copy=True, memory_format=_DENSE) for x in (late, early))
            self.levels.append(_Level(size, first, second, *halves))
            late *= first[..., None, :, :]
            early *= second
            totals = torch.threshold_(first * second, _negligible(totals), 0)[..., 0, :]
        self.decayed = Decayed(readers.to(dtype), writers.to(dtype), totals.mT)

    def scores(self) -> Tensor:
        """As `ByHead.scores`, less each key's score with itself."""
        scores = self.readers.new_zeros(*self.readers.shape[:-1], self.readers.size(-2))
        _own(scores).copy_((self.readers[..., 0, :, :] * self.writers).sum(dim=-1))
        for level in self.levels:
            products = level.readers.flatten(-3, -2) @ level.writers.mT
            _corners(scores, level.size).copy_(products.unflatten(-2, (2, -1)))
        return scores

    def gradients(self, d: Decayed, scores: Tensor, d_scores: Tensor) -> list[Tensor]:
        """As `ByHead.gradients`."""
        wide, dtype = d.total.dtype, self.writers.dtype
        to_end = (self.decayed.writers * d.writers).sum(dim=-2, dtype=wide)
        d_readers, d_writers = d.readers.to(wide), d.writers.to(wide)
        for level in reversed(self.levels):
            d_products = _corners(d_scores, level.size).flatten(-3, -2).contiguous()
            late, early = _late(d_readers, level.size), _early(d_writers, level.size)
            late.mul_(level.first[..., None, :, :])
            late.add_((d_products @ level.writers).view_as(level.readers))
            early.mul_(level.second).add_(d_products.mT @ level.readers.flatten(-3, -2))
        d_readers *= self.decay[..., None, :, :]
        # A token's decay is in the spans that end at it or later, less those that start there.
        d_sums = torch.add(*(d_readers * self.readers).unbind(-3))
        d_sums.addcmul_(d_writers, self.writers, value=-1)
        d_sums[..., -1, :] += to_end + (self.decayed.total * d.total)[..., 0]
        d_log_decay = d_sums.flip(-2).cumsum_(dim=-2).flip(-2)

        d_readers, d_writers = d_readers.to(dtype), d_writers.to(dtype)
        d_own = _own(d_scores)[..., None].contiguous()
        d_readers[..., 0, :, :].addcmul_(d_own, self.writers)
        return [d_readers, d_writers.addcmul_(d_own, self.readers[..., 0, :, :]), d_log_decay]


class _Level(NamedTuple):
    """A chunk cut into blocks of two halves."""

    size: int  # tokens in a half
    first: Tensor  # [..., blocks, 1, K]: the decay over the first half
    second: Tensor
    readers: Tensor  # [..., blocks, 2, size, K]: the second half's, decayed from the middle
    writers: Tensor  # [..., blocks, size, K]: the first half's, decayed to the middle


_DENSE = torch.contiguous_format


def _late(readers: Tensor, size: int) -> Tensor:
    return readers.unflatten(-2, (-1, 2, size))[..., 1, :, :].transpose(-4, -3)


def _early(writers: Tensor, size: int) -> Tensor:
    return writers.unflatten(-2, (-1, 2, size))[..., 0, :, :]


def _corners(scores: Tensor, size: int) -> Tensor:
    """`[..., blocks, 2, size, size]`: where each block's second half reads its first."""
    halves = scores.unflatten(-1, (-1, 2, size)).unflatten(-4, (-1, 2, size))
    return halves[..., 1, :, :, 0, :].diagonal(dim1=-4, dim2=-2).movedim(-1, -4)


def _own(scores: Tensor) -> Tensor:
    """Each query's score with its own token, which no decay touches."""
    return scores[..., 0, :, :].diagonal(dim1=-2, dim2=-1)


def _exp(logs: Tensor) -> Tensor:
    """`exp2` is several times as fast as `exp` on a CPU."""
    powers = torch.threshold_(logs / math.log(2), math.log2(_negligible(logs)), -math.inf)
    return powers.exp2_()


def _negligible(x: Tensor) -> float:
    """Smaller decays count as 0, since their products would be denormal and slow."""
    return torch.finfo(x.dtype).eps ** 2
