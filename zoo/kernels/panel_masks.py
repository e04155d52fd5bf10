"""Which keys a panel of queries meets, and which of those it must not read.

A mask is made for one panel at a time, so its memory is linear in the length.
"""

from functools import lru_cache

import torch
from torch import Tensor

from zoo.kernels.dense import Mask

_LOWEST = -1e30  # hides a key, and gives no NaN in a product with 0
_FEW_BLOCKS = 8


class PanelMask:
    """The base class, which hides nothing.

    Attributes:
        height: Tokens in a panel.
    """

    def __init__(self, q: Tensor, k: Tensor) -> None:
        self.queries, self.keys, self.kv_heads = q.size(1), k.size(1), k.size(2)
        self.heads = q.size(2) // self.kv_heads  # of a key head
        self.height = min(max(1024 // self.heads, 1), self.queries)

    def end(self, tokens: slice) -> int:
        """How many of the first keys these queries meet."""
        return self.keys

    def hide_(self, scores: Tensor, groups: slice, tokens: slice) -> None:
        """Mask `[key heads over all rows, tokens, heads of a key head, keys]` scores in place."""

    def _add_by_row_(self, scores: Tensor, groups: slice, bias: Tensor) -> None:
        """Add `[B or 1, tokens, keys]`."""
        if len(bias) > 1:
            bias = bias[torch.arange(groups.start, groups.stop) // self.kv_heads]
        scores.add_(bias[:, :, None])

    def _causal_height(self) -> int:
        """Taller panels multiply faster, and compute more of what the mask hides."""
        tallest = max(256 // self.heads, 128 if 2048 <= self.keys <= 2**14 // self.heads else 64)
        return min(max(self.keys // 4, 64), tallest, self.queries)


class Added(PanelMask):
    """A `Mask` that is a tensor."""

    def __init__(self, q: Tensor, k: Tensor, bias: Tensor) -> None:
        super().__init__(q, k)
        self.bias, self.height = bias, min(1024, self.queries)

    def hide_(self, scores: Tensor, groups: slice, tokens: slice) -> None:
        self._add_by_row_(scores, groups, self.bias[:, tokens])


class Causal(PanelMask):
    """The queries are the last tokens."""

    def __init__(self, q: Tensor, k: Tensor) -> None:
        super().__init__(q, k)
        self.past, self.height = self.keys - self.queries, self._causal_height()

    def end(self, tokens: slice) -> int:
        return self.past + tokens.stop

    def hide_(self, scores: Tensor, groups: slice, tokens: slice) -> None:
        recent = scores[..., self.past + tokens.start :]
        recent.add_(_future(recent.size(1), recent.size(3), scores.dtype))


class CausalBlocks(Causal):
    """A query reads only the blocks that it has in `numbers`, which is `[B, T, H, any]` int64.

    Broadcasting each block's bias over its few keys is slow. So a matrix product adds the biases,
    a *stretch* of a few blocks at a time, and a panel's keys are padded to whole stretches.
    """

    def __init__(self, q: Tensor, k: Tensor, numbers: Tensor, size: int) -> None:
        super().__init__(q, k)
        self.numbers = numbers.unflatten(2, (self.kv_heads, -1)).transpose(1, 2).flatten(0, 1)
        self.size, self.stretch = size, size * max(2, 32 // size)

    def end(self, tokens: slice) -> int:
        end = super().end(tokens)
        return end if end <= _FEW_BLOCKS * self.size else end + -end % self.stretch

    def hide_(self, scores: Tensor, groups: slice, tokens: slice) -> None:
        keys = scores.size(3)
        stretch = keys if keys <= _FEW_BLOCKS * self.size else self.stretch
        spread = _blocks_of_keys(stretch, self.size, scores.dtype)
        barred = scores.new_full((*scores.shape[:3], keys // stretch * len(spread)), _LOWEST)
        barred.scatter_(3, self.numbers[groups, tokens], 0)
        scores.view(-1, stretch).addmm_(barred.view(-1, len(spread)), spread)
        super().hide_(scores, groups, tokens)


class Named(PanelMask):
    """A query reads only the keys in `index`, which is as for `attend_gathered`."""

    def __init__(self, q: Tensor, k: Tensor, index: Tensor) -> None:
        super().__init__(q, k)
        self.height = self._causal_height()
        index = index.to(torch.promote_types(index.dtype, torch.int32))
        self.index = (
            index.masked_fill(index >= self.keys, -1) if index.max() >= self.keys else index
        )
        self.last = self.index.amax(dim=(0, 2))
        self.bias, self.bias_of = q.new_empty(0), slice(0)

    def end(self, tokens: slice) -> int:
        # Rounded up, because oneDNN builds a kernel for each new shape.
        return min((max(int(self.last[tokens].max()), 0) // 64 + 1) * 64, self.keys)

    def hide_(self, scores: Tensor, groups: slice, tokens: slice) -> None:
        if tokens != self.bias_of:  # all heads share it
            column = self.index[:, tokens].clamp(min=-1).long().add_(1)  # -1 has a spare one
            bias = scores.new_full((*column.shape[:2], scores.size(3) + 1), -torch.inf)
            self.bias, self.bias_of = bias.scatter_(2, column, 0)[..., 1:], tokens
        self._add_by_row_(scores, groups, self.bias)


def panel_mask(mask: Mask | PanelMask, q: Tensor, k: Tensor) -> PanelMask:
    if isinstance(mask, PanelMask):
        return mask
    if isinstance(mask, Tensor):
        return Added(q, k, mask)
    return Causal(q, k) if mask else PanelMask(q, k)


@lru_cache(maxsize=64)
def _future(tokens: int, keys: int, dtype: torch.dtype) -> Tensor:
    return torch.full((tokens, keys), -torch.inf, dtype=dtype, device="cpu").triu(1)[:, None]


@lru_cache(maxsize=64)
def _blocks_of_keys(keys: int, size: int, dtype: torch.dtype) -> Tensor:
    """`[blocks, keys]`: 1 where the key is in the block."""
    blocks = torch.eye(-(-keys // size), dtype=dtype, device="cpu")
    return blocks.repeat_interleave(size, dim=1)[:, :keys].contiguous()
