"""When a run saves, and how it stops on a signal or a non-finite step."""

import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, Trainer

from zoo.errors import ZooError
from zoo.training.machine import largest_over_ranks
from zoo.training.settings import Saving

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1  # the last is Slurm's warning


class Interrupted(Exception):
    def __init__(self, signum: int) -> None:
        super().__init__(signal.Signals(signum).name)
        self.signum = signum


class Saver(Callback):
    """Acts only between steps, after any validation, when all ranks are in the same place."""

    def __init__(self, when: Saving, save: Callable[..., None]) -> None:
        self.when, self.save = when, save
        self.signum = 0

    def on_train_start(self, trainer: Trainer, module: Any, /) -> None:
        self.saved_step, self.saved_time = trainer.global_step, time.monotonic()
        self.signum = signal.SIGTERM * trainer.received_sigterm
        for signum in _STOP_SIGNALS:  # Lightning puts the earlier handlers back at the end
            signal.signal(signum, self._note)

    def _note(self, signum: int, frame: FrameType | None) -> None:
        if signum == self.signum == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signum = signum

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        overdue = time.monotonic() - self.saved_time >= 60 * self.when.every_minutes
        signum, due = largest_over_ranks(trainer, self.signum, overdue)
        if signum or due or self._numbered(trainer.global_step):
            self._save(trainer, module)
        if signum:
            raise Interrupted(signum)

    def on_train_end(self, trainer: Trainer, module: Any, /) -> None:
        self._save(trainer, module)

    def _numbered(self, step: int) -> bool:
        return self.when.every_steps is not None and step % self.when.every_steps == 0

    def _save(self, trainer: Trainer, module: Any) -> None:
        step = trainer.global_step
        if step > self.saved_step:
            require_finite(trainer, module)
            self.save("last", *([f"step-{step}"] if self._numbered(step) else []))
        self.saved_step, self.saved_time = step, time.monotonic()


def require_finite(trainer: Trainer, module: Any) -> None:
    """Called before anything is logged or saved, so that neither holds a broken step."""
    never = 2**62
    step = -largest_over_ranks(trainer, -(int(module.first_bad_step) or never))[0]
    if step != never:
        raise ZooError(
            f"The loss or the gradient was not finite at step {step}, so the run has stopped. "
            "Any checkpoint is from before that step. Try a lower optimizer.lr."
        )
