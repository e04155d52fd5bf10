"""Decisions that all ranks must share."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy

from zoo.errors import ZooError


def on_first_rank[T](strategy: Strategy, decide: Callable[[], T]) -> T:
    """Run `decide` once, and give every rank its result or its error."""
    outcome: Any = None
    if strategy.is_global_zero:
        try:
            outcome = decide()
        except ZooError as error:
            outcome = error
    outcome = strategy.broadcast(outcome)
    if isinstance(outcome, ZooError):
        raise outcome
    return outcome


def largest_over_ranks(strategy: Strategy, *values: int) -> list[int]:
    if getattr(strategy, "world_size", 1) == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.long, device=strategy.root_device)
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
    return shared.tolist()
