"""The learning rate's schedule, as a scheduler that Lightning steps and that stores nothing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zoo.errors import ZooError
from zoo.model.optimizers import Optimization
from zoo.registered import entries_of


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


def shared_steps(schedule: Optimization, architecture: Mapping[str, Any], steps: int) -> int | None:
    """How many first steps a run has in common with any longer one. None without a cooldown.

    They end at the first event that is placed by the run's length: the decay, the switch to full
    attention, or the end of a router's warm-up.
    """
    if schedule.cooldown is None:
        return None
    routings = [each.get("routing") for each in (architecture, *entries_of(architecture))]
    switches = [schedule.steps_before_decay(steps)]
    for routing in (each for each in routings if isinstance(each, Mapping)):
        switches.append(round(steps * (routing.get("full_after") or 1)))
        if routing.get("warmup"):
            switches.append(max(1, int(steps * routing["warmup"])))
    return min(switches)


def step_to_extend_from(header: dict[str, Any], step: int, steps: int) -> int | None:
    """The earlier step to go back to, if a run is lengthened when past its `shared_steps`."""
    schedule, planned = stored_schedule(header)
    start = shared_steps(schedule, header["architecture"], planned)
    return start if start is not None and steps > planned and step > start else None


def warmup_on_resuming(
    new: Optimization, header: dict[str, Any], step: int, steps: int
) -> int | None:
    """The warm-up steps that a run with a cooldown keeps, even if its length changes."""
    if new.cooldown is None:
        return None
    if (start := step_to_extend_from(header, step, steps)) is not None:
        raise ZooError(
            f"This checkpoint is from step {step}, and a longer run differs after step {start}. "
            "Extend the run from a checkpoint of that step or earlier."
        )
    unchanged = new.warmup == header["recipe"]["optimizer"]["warmup"]
    return header["warmup_steps"] if unchanged else None
