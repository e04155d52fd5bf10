"""A run's speed and memory, logged beside its loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from zoo.model.measuring.timing import now, peak_flops
from zoo.model.network import Network
from zoo.training.machine import peak_memory


class Speed(Callback):
    """Times training steps alone, less the first of each phase, which may compile."""

    def __init__(self) -> None:
        self._timed_tokens, self._timed_seconds = 0, 0.0
        self._window: tuple[int, float] | None = None  # its first step, and when that began

    @property
    def tokens_per_s(self) -> float | None:
        """The mean over all timed steps."""
        return self._timed_tokens / self._timed_seconds if self._timed_tokens else None

    def on_train_start(self, trainer: Trainer, module: Any, /) -> None:
        self._peak_flops = trainer.world_size * peak_flops(module.device, module.compute_dtype)
        if module.device.type == "cuda":  # the matrices that measured the peak are not the run's
            torch.cuda.reset_peak_memory_stats(module.device)
        self._phase: tuple[bool, ...] | None = None

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step = trainer.global_step
        if (phase := _phase(module.model)) != self._phase:
            self._phase, self._window = phase, None
        if not module.logs_at(step):
            self._window = self._window or (step, now(module.device))
            return
        scalars, ended = {}, now(module.device)
        if self._window:
            first, began = self._window
            tokens = (step - first) * module.tokens_per_step
            self._timed_tokens += tokens
            self._timed_seconds += ended - began
            speed = scalars["perf/tokens_per_s"] = tokens / (ended - began)
            scalars["perf/utilisation"] = speed * module.cost.flops_per_token / self._peak_flops
        self._window = step, ended
        module.report(scalars | {"perf/peak_memory_gib": peak_memory(module.device) / 2**30}, step)

    def on_validation_start(self, trainer: Trainer, module: Any, /) -> None:
        self._paused = now(module.device)

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        self._leave_out(self._paused, module.device)

    @contextmanager
    def untimed(self, device: torch.device) -> Iterator[None]:
        began = now(device)
        yield
        self._leave_out(began, device)

    def _leave_out(self, began: float, device: torch.device) -> None:
        if self._window:
            self._window = self._window[0], self._window[1] + now(device) - began


def _phase(model: Network) -> tuple[bool, ...]:
    """Whether it routes, and which routers are still warming up."""
    warmups = (layer.routing.warmup or 0 for layer in model.layers if layer.routing)
    return model.routed, *(model.progress < warmup for warmup in warmups)
