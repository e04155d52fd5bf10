"""The learning rate's schedule, as a scheduler that Lightning steps and that stores nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zoo.errors import ZooError
from zoo.model.optimizers import Optimization


class Schedule(LRScheduler):
    """`apply` sets the optimiser up for the trainer's next step, from today's settings."""

    def __init__(self, optimizer: Optimizer, apply: Callable[[Optimizer], None]) -> None:
        self.apply = apply
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        self.apply(self.optimizer)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimiser has just loaded a checkpoint's settings, which must not beat new ones."""
        self.step()


def stored_schedule(header: dict[str, Any]) -> tuple[Optimization, int]:
    """The schedule that a checkpoint's run followed, and that run's length."""
    settings = Optimization(**header["recipe"]["optimizer"])
    followed = replace(settings, warmup=header["warmup_steps"])
    return followed, header["recipe"]["trainer"]["max_steps"]


def step_to_extend_from(header: dict[str, Any], step: int, steps: int) -> int | None:
    """If a run with a cooldown is made longer once it has begun to decay: where that began."""
    schedule, planned = stored_schedule(header)
    start = schedule.steps_before_decay(planned)
    return start if schedule.cooldown and steps > planned and step > start else None


def warmup_on_resuming(
    new: Optimization, header: dict[str, Any], step: int, steps: int
) -> int | None:
    """A run with a cooldown keeps its warm-up, even one given as a share of another length."""
    if new.cooldown is None:
        return None
    if (start := step_to_extend_from(header, step, steps)) is not None:
        raise ZooError(
            f"This checkpoint is from step {step}, and its rate began to decay after step {start}. "
            "Extend the run from a checkpoint of that step or earlier."
        )
    unchanged = new.warmup == header["recipe"]["optimizer"]["warmup"]
    return header["warmup_steps"] if unchanged else None
