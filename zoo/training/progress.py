"""A progress bar in optimiser steps. In a log file, a line at each validation."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

_SHOWN = {
    "train/loss": "loss {:.3f}",
    "val/loss": "val {:.3f}",
    "val/accuracy": "accuracy {:.1%}",
    "perf/tokens_per_s": "{:,.0f} tok/s",
}


class StepBar(Callback):
    bar: Progress | None = None

    def on_train_start(self, trainer: Trainer, module: Any, /) -> None:
        if trainer.is_global_zero:
            columns = (
                BarColumn(24),
                MofNCompleteColumn(),
                TimeRemainingColumn(elapsed_when_finished=True),
            )
            self.bar = Progress(*columns, TextColumn("{task.description}"), refresh_per_second=2)
            self.task = self.bar.add_task(
                "", total=trainer.max_steps, completed=trainer.global_step
            )
            self.bar.disable = not self.bar.console.is_terminal
            self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.bar is not None:
            self.bar.update(self.task, completed=trainer.global_step, description=_status(module))

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        self.on_train_batch_end(trainer, module)
        if self.bar is not None and not self.bar.console.is_terminal:
            print(f"step {trainer.global_step}/{trainer.max_steps}  {_status(module)}", flush=True)

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


def _status(module: Any) -> str:
    latest = module.latest
    return "  ".join(text.format(latest[tag]) for tag, text in _SHOWN.items() if tag in latest)
