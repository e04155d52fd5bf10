"""Blocks of tokens: where they lie in a row, and which of them a query reads.

Blocks count from a document's start, and only whole blocks can be chosen. The whole block that
starts at token `i` of a row is kept in *slot* `i // size`. Whole blocks never overlap, so no two
share a slot, however the documents lie in the row.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import ZooError
from zoo.kernels.call import Ranking, require_count


class Blocks(NamedTuple):
    """The earlier blocks that each query reads. It always reads its own block too, causally.

    Attributes:
        numbers: Integer `[batch, queries, heads or a divisor of them, picks]`: blocks by their
            number in the query's document, or -1 for none. Consecutive heads share a choice.
        size: Tokens in a block.
        checked: Set by `sound`. While it is the very tensor `numbers`, those are trusted.
            Otherwise any that repeat, or name no earlier block, are dropped.
    """

    numbers: Tensor
    size: int
    checked: Tensor | None = None

    @classmethod
    def sound(cls, numbers: Tensor, size: int) -> "Blocks":
        """For numbers that are known to be valid: -1 or an earlier block's, and never repeated."""
        return cls(numbers, size, numbers)

    def first_tokens(self, starts: Tensor, positions: Tensor, heads: int) -> Tensor:
        """`[B, T, heads, picks]` int32: the index of each chosen block's first token, or -1.

        Args:
            starts: `[B or 1, T]`: the index of the first token of each query's document.
            positions: `[B or 1, T]`: each query's position in its document.
            heads: How many query heads there are.
        """
        numbers = self.numbers
        if numbers is not self.checked:
            numbers = numbers.long().clamp(-1, 2**31)
            earlier = (numbers + 1) * self.size <= positions[..., None, None]
            numbers = numbers.where(earlier & ~repeats(numbers), -1)
        tokens = torch.add(starts.int()[..., None, None], numbers.int(), alpha=self.size)
        tokens = tokens.masked_fill_(numbers < 0, -1)
        if (sharing := heads // tokens.size(2)) == 1:
            return tokens
        return tokens[:, :, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3)


def repeats(numbers: Tensor) -> Tensor:
    """True where a number has occurred before along the last axis."""
    found = torch.zeros_like(numbers, dtype=torch.bool)
    if numbers.size(-1) < 2:
        return found
    ordered, places = numbers.sort(dim=-1, stable=True)
    return found.scatter(-1, places[..., 1:], ordered[..., 1:] == ordered[..., :-1])


def within_row(positions: Tensor) -> Tensor:
    """int32 positions whose documents start within the row, so that no read is out of bounds."""
    token = torch.arange(positions.size(1), device=positions.device)
    return positions.clamp(min=0).minimum(token).int()


def slot_starts(positions: Tensor, size: int) -> Tensor:
    """`[B, S // size]` int32: the first token of each slot's whole block, or -1."""
    require_count("size", size)
    slots = positions.size(1) // size
    ends_block = within_row(positions)[:, size - 1 :] % size == size - 1
    token = torch.arange(ends_block.size(1), dtype=torch.int32, device=positions.device)
    starts = F.pad(token.where(ends_block, -1), (0, size), value=-1)
    return starts[:, : slots * size].unflatten(1, (slots, size)).amax(dim=-1)


def grouped(x: Tensor, size: int, positions: Tensor | None = None) -> Tensor:
    """`[B, S, ...]` as `[B, max(1, S // size), size, ...]`: the tokens of each slot's whole block.

    A slot without a whole block holds other tokens of its row. Without `positions` this is a view.
    """
    require_count("size", size)
    if x.dim() < 2 or x.size(1) == 0:
        raise ZooError(f"x must be [batch, time, ...] with at least 1 token, not {list(x.shape)}.")
    batch, length = x.shape[:2]
    if positions is not None and positions.shape not in ((batch, length), (1, length)):
        raise ZooError(f"positions must be [{batch}, {length}], not {list(positions.shape)}.")
    if length < size:
        return x[:, :1, None].expand(-1, -1, size, *x.shape[2:])
    if positions is None:
        return x[:, : length // size * size].unflatten(1, (length // size, size))
    rows = torch.arange(batch, device=x.device)[:, None, None]
    starts = slot_starts(positions, size).clamp(min=0)
    return x[rows, starts[..., None] + torch.arange(size, device=x.device)]


def mean_keys(k: Tensor, k_shared: Tensor | None, size: int, positions: Tensor | None) -> Tensor:
    """`[B, slots, G, width]` in float32, without gradient: MoBA's summary of each block."""
    means = [
        grouped(part.detach(), size, positions).mean(dim=2, dtype=torch.float32)
        for part in (k, k_shared)
        if part is not None
    ]
    return torch.cat([mean.expand(-1, -1, k.size(2), -1) for mean in means], dim=-1)


def ranking(
    q: Tensor, summaries: Tensor, size: int, picks: int, starts: Tensor, positions: Tensor
) -> Ranking:
    """The arguments of `top_blocks` as a back end takes them."""
    q = q.float() if q.dtype == torch.float64 else q
    return Ranking(q.detach(), summaries.detach().float(), starts, positions, size, picks)
