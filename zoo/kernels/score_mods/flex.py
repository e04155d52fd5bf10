"""A `score_mod` on a GPU, through compiled FlexAttention."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.overrides import TorchFunctionMode

from zoo.kernels.call import Operands, ScoreMod
from zoo.kernels.score_mods.recording import call_under
from zoo.kernels.score_mods.visibility import MaskMod, key_ranges, mask_mod_of

_TILE = 128
_NARROWEST = 16  # columns that its kernels accept
_MOST_COMPILATIONS = 256  # every `score_mod` in a process shares this one function's limit


def attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    if torch.compiler.is_compiling():
        return _attend(x)
    with torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS):
        return _compiled()(x)


@cache
def _compiled() -> Callable[[Operands], tuple[Tensor, Tensor | None]]:
    # Without `fullgraph`, what does not compile would run in quadratic memory.
    return torch.compile(_attend, fullgraph=True)


def _attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    v_dim, reads = x.v.size(3), mask_mod_of(x)
    x = x.padded(max(x.q.size(3), _NARROWEST), max(v_dim, _NARROWEST))
    out, aux = flex_attention(
        *(x.q.transpose(1, 2), x.k.transpose(1, 2), x.v.transpose(1, 2)),
        score_mod=_adapted(x, reads),
        block_mask=_block_mask(x, reads),
        scale=x.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=x.needs_lse),
    )
    return out.transpose(1, 2)[..., :v_dim], None if aux.lse is None else aux.lse.transpose(1, 2)


def _block_mask(x: Operands, reads: MaskMod) -> BlockMask:
    """Built from each tile's bounds, since `create_block_mask` would evaluate every pair."""
    queries, length, device = x.q.size(1), x.k.size(1), x.q.device
    first_query = torch.arange(0, queries, _TILE, device=device)[:, None]
    query = (first_query + torch.arange(_TILE, device=device)).clamp(max=queries - 1)
    first_key = torch.arange(0, length, _TILE, device=device)
    possibly, surely = (firsts[:, None, query] for firsts in key_ranges(x))
    touched = (first_key + _TILE > possibly.amin(-1, keepdim=True)) & (
        first_key <= x.past + query[:, -1:]
    )
    clear = (first_key >= surely.amax(-1, keepdim=True)) & (
        first_key + _TILE - 1 <= x.past + first_query
    )
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~clear),
        *_listed(clear),
        BLOCK_SIZE=_TILE,
        mask_mod=reads,
        seq_lengths=(queries, length),
    )


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How many of each row's tiles are true, and all their numbers with those first."""
    order = tiles.int().argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(dim=-1).int(), order.int().contiguous()


def _adapted(x: Operands, reads: MaskMod) -> ScoreMod:
    """The `score_mod` as FlexAttention needs it.

    It counts queries from 0, and has a gradient only for a tensor that is indexed exactly once.
    So each use of a tensor that learns gets a copy of its own, and a scalar is given an index.
    """
    score_mod, past = x.score_mod, x.past
    assert score_mod is not None
    index, probe = torch.zeros(1, dtype=torch.int32, device=x.q.device), _CopyLearned()
    if torch.is_grad_enabled():
        call_under(probe, score_mod, index.float(), index, index, index, index)
    copies = probe.copies

    def adapted(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if not copies:
            return score_mod(score.float(), batch, head, query + past, key)
        # A masked key takes the query's own index, so that no NaN reaches a gradient.
        key = torch.where(reads(batch, head, query, key), key, query + past)
        arguments = score.float(), batch, head, query + past, key
        return call_under(_UseCopies(copies, zero=head * 0), score_mod, *arguments)

    return adapted


class _CopyLearned(TorchFunctionMode):
    """Copies the indexed tensors and the scalars that learn, by operation and argument number."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.copies: dict[tuple[int, int], Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.operations += 1
        args = list(args)
        for place, x in enumerate(args):
            learns = isinstance(x, Tensor) and x.requires_grad
            if learns and (x.dim() == 0 or function is Tensor.__getitem__):
                self.copies[self.operations, place] = torch.atleast_1d(x).clone()
                args[place] = x.detach()  # so that what is made from it is not copied too
        return function(*args, **kwargs or {})


class _UseCopies(TorchFunctionMode):
    """Swaps those copies in, as the same operations run again."""

    def __init__(self, copies: dict[tuple[int, int], Tensor], zero: Tensor) -> None:
        super().__init__()
        self.operations, self.copies, self.zero = 0, copies, zero

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.operations += 1
        args = list(args)
        for place in range(len(args)):
            if (copy := self.copies.get((self.operations, place))) is not None:
                args[place] = copy if function is Tensor.__getitem__ else copy[self.zero]
        return function(*args, **kwargs or {})
