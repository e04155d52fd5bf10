"""What a run logs, and when. The step of a value is the number of optimiser steps behind it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from zoo.model.timing import now, peak_flops
from zoo.training.machine import peak_memory
from zoo.training.runs import POSITION_RANGES
from zoo.training.saving import require_finite


class Monitor(Callback):
    """Logs to all the trainer's loggers. Speed counts only training, without the first step.

    Attributes:
        latest: The newest value of each scalar.
        by_position: The newest held-out loss at each position.
    """

    def __init__(self, tokens_per_step: int, train_tokens: int, flops_per_token: float) -> None:
        self.flops_per_token = flops_per_token
        self.tokens_per_step, self.train_tokens = tokens_per_step, train_tokens
        self.latest: dict[str, float] = {}
        self.by_position: list[float] = []
        self.timed_steps, self.timed_seconds = 0, 0.0
        self._window: tuple[int, float] | None = None  # its first step, and when that began
        self._first_step_began = time.perf_counter()

    @property
    def tokens_per_s(self) -> float | None:
        """The mean over all timed steps."""
        return (
            self.timed_steps * self.tokens_per_step / self.timed_seconds
            if self.timed_steps
            else None
        )

    def on_train_start(self, trainer: Trainer, module: Any, /) -> None:
        self._peak_flops = trainer.world_size * peak_flops(module.device, module.compute_dtype)
        if module.device.type == "cuda":  # those matrices are not the run's
            torch.cuda.reset_peak_memory_stats(module.device)
        self._first_step_began = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        step = trainer.global_step
        trainer.should_stop |= step == trainer.max_steps  # Lightning then validates once more
        if step % trainer.log_every_n_steps == 0 or trainer.should_stop:
            self._log_training(trainer, module)
        elif self._window is None:
            self._window = step, now(module.device)

    def _log_training(self, trainer: Trainer, module: Any) -> None:
        require_finite(trainer, module)
        step, ended = trainer.global_step, now(module.device)
        first, began = self._window or (step - 1, self._first_step_began)
        if self._window:
            self.timed_steps += step - first
            self.timed_seconds += ended - began
        self._window = step, ended
        tokens = step * self.tokens_per_step
        speed = (step - first) * self.tokens_per_step / (ended - began)
        scalars = {
            "train/loss": module.train_loss.compute()["loss"].item(),
            "train/lr": trainer.optimizers[0].param_groups[0]["lr"],
            "train/grad_norm": module.grad_norm.item(),
            "train/tokens": tokens,
            "train/passes": tokens / self.train_tokens,
            "perf/tokens_per_s": speed,
            "perf/utilisation": speed * self.flops_per_token / self._peak_flops,
            "perf/peak_memory_gib": peak_memory(module.device) / 2**30,
        }
        module.train_loss.reset()
        trainer.callback_metrics["train/loss"] = torch.tensor(scalars["train/loss"])
        self._log(trainer, scalars)

    def on_validation_start(self, trainer: Trainer, module: Any, /) -> None:
        require_finite(trainer, module)
        self._paused = now(module.device)

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        prefix = "test" if trainer.testing else "val"
        scalars: dict[str, float] = {}
        for name, scores in module.scores.items():
            if not name or len(module.scores) > 2:
                group = f"{prefix}/{name}" if name else prefix
                scalars |= {f"{group}/{k}": v.item() for k, v in scores.items() if not v.dim()}
        nats, tokens = (
            module.scores[""][f"{k}_by_position"].reshape(-1) for k in ("nats", "tokens")
        )
        self.by_position = (nats / tokens).tolist()
        self._log(trainer, scalars | _by_range(f"{prefix}_by_position", nats, tokens))
        self._leave_out(self._paused, module.device)

    def on_test_start(self, trainer: Trainer, module: Any, /) -> None:
        self.on_validation_start(trainer, module)

    def on_test_end(self, trainer: Trainer, module: Any, /) -> None:
        self.on_validation_end(trainer, module)

    @contextmanager
    def untimed(self, device: torch.device) -> Iterator[None]:
        began = now(device)
        yield
        self._leave_out(began, device)

    def _leave_out(self, began: float, device: torch.device) -> None:
        if self._window:
            self._window = self._window[0], self._window[1] + now(device) - began

    def _log(self, trainer: Trainer, scalars: Mapping[str, float]) -> None:
        self.latest |= scalars
        for logger in trainer.loggers:
            logger.log_metrics(dict(scalars), trainer.global_step)


def _by_range(prefix: str, nats: Tensor, tokens: Tensor) -> dict[str, float]:
    digits = len(str(len(nats) - 1))
    return {
        f"{prefix}/{span[0]:0{digits}}-{span[-1]:0{digits}}": (nats[span].sum() / count).item()
        for span in torch.arange(len(nats), device=nats.device).tensor_split(POSITION_RANGES)
        if (count := tokens[span].sum())
    }
