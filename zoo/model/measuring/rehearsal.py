"""A dry run of the forward and backward passes, to count memory. It works on the meta device.

The attention kernels are replaced by stand-ins that keep what a GPU's kernel keeps for its backward
pass: its inputs, its output and a log-sum-exp, but no scores.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.attention import Attention, Context, Index, Read
from zoo.attention.strategy import Step, Strategy
from zoo.model.dispatch import MetaAutocast, Watcher
from zoo.model.network import Network
from zoo.model.surveying.facts import LayerFacts, Reach
from zoo.model.surveying.survey import Observer


@dataclass
class Rehearsal:
    """What a dry run found.

    Attributes:
        peak_bytes: The most that the passes hold at once, beyond the weights and their gradients.
        kept_bytes: What is still held when the last block has run forward.
        frozen_flops: The FLOPs per token of the kernels' backward passes that were not needed.
        learns: Whether the last block's output needs a gradient.
        index_scores: The most scores in any indexer's loss, over all its tiles.
    """

    peak_bytes: int = 0
    kept_bytes: int = 0
    frozen_flops: float = 0
    learns: bool = False
    index_scores: int = 0


def rehearse(
    model: Network, rows: int, length: int, dtype: torch.dtype, masked: bool = False
) -> Rehearsal:
    """Make the dry run. It leaves gradients behind, so give it a model that is thrown away."""
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.grad = torch.zeros_like(weight)  # as after a step's first micro-batch
    device, found, ledger = model.device, Rehearsal(), _Ledger()
    autocast_blocks = [] if dtype == model.embedding.weight.dtype else list(model.blocks)
    tokens = torch.zeros(rows, length, dtype=torch.long, device=device)
    positions = torch.arange(length, device=device).expand(rows, -1) if masked else None
    stand_ins = [_StandIn(block.attention, found, ledger) for block in model.blocks]
    for block in autocast_blocks:  # inside the block, so that recomputing has it too
        block.forward = _autocast(block.forward, device, dtype)
    try:
        with ledger, torch.enable_grad():
            contexts = model.contexts(tokens, positions, stand_ins, losses={})
            hidden, auxiliary = model.hidden(tokens, contexts)
            found.learns, found.kept_bytes = hidden.requires_grad, ledger.live
            if (loss := hidden.sum() + sum(auxiliary.values())).requires_grad:
                loss.backward()
    finally:
        for block in autocast_blocks:
            del block.forward
    found.peak_bytes = ledger.peak
    return found


class _Ledger(Watcher):
    """Counts each storage that an operator makes, for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def saw(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        given = _storages(inputs)
        for key, storage in _storages(outputs).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, count: int) -> None:
        self.live += count
        self.peak = max(self.peak, self.live)


def _storages(tensors: list[Tensor]) -> dict[int, torch.UntypedStorage]:
    storages = (x.untyped_storage() for x in tensors)
    return {id(storage): storage for storage in storages}


class _StandIn(Observer):
    """An observer whose results keep alive what the real kernels would."""

    def __init__(self, attention: Attention, found: Rehearsal, ledger: _Ledger) -> None:
        super().__init__(LayerFacts(), attention)
        self.found, self.ledger = found, ledger

    def remember(self, state: Any, ctx: Context) -> Any:
        return state, ctx

    def _claim(self, name: str) -> None:
        """Names may repeat, as recomputing runs a layer twice. Noted tensors are let go."""
        self.facts = LayerFacts()

    with_tail, recur, pool = Strategy.with_tail, Strategy.recur, Strategy.pool

    def _read(self, read: Read, reach: Reach, pooled: bool) -> tuple[Tensor, Tensor]:
        out, lse = super()._read(read, reach, pooled)
        operands = [x.to(read.q.dtype) for x in (read.q, *read.keys()) if x is not None]
        out = _Keeps.apply(out, lse, *operands)
        if not out.requires_grad:
            both_passes, keys = self.facts.work[-1]
            positions = torch.arange(read.q.size(1), dtype=torch.float64, device="cpu")
            self.found.frozen_flops += 2 / 3 * both_passes * keys(positions).mean().item()
        return out, lse

    def index_loss(self, index: Index, read: Read, ctx: Context) -> Tensor:
        heads = max(read.q.size(2), index.queries[0].size(2))
        scores = read.q.shape[:2].numel() * heads * index.keys.size(1)
        self.found.index_scores = max(self.found.index_scores, scores)
        return _Keeps.apply(read.q.new_zeros((), dtype=torch.float32), index.keys, *index.queries)

    def loop(
        self, step: Step, state: Tensor, inputs: Sequence[Tensor], reset: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """One token runs, and every other would keep as much."""
        before, time = self.ledger.live, inputs[0].size(1)
        out, state = Strategy.loop(self, step, state, [x[:, :1] for x in inputs], reset)
        kept = max(0, self.ledger.live - before) * (time - 1) if out.requires_grad else 0
        out = out.repeat_interleave(time, dim=1)
        return _Keeps.apply(out, out.new_empty(kept, dtype=torch.uint8), *inputs), state


class _Keeps(torch.autograd.Function):
    """`out`, as if a kernel had made it from the others, and needed them all again."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(out, *others)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(torch.zeros_like(x) if needed else None for x, needed in pairs)


def _autocast(forward: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Any:
    def narrowed(*inputs: Any) -> Any:
        if device.type == "meta":
            with MetaAutocast(dtype):
                return forward(*inputs)
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return forward(*inputs)

    return narrowed
