"""The datamodule's loader, which wraps a DataLoader so that Lightning leaves its order alone."""

import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from zoo.data.batch import Batch

# Python's default start method would import PyTorch and the user's script again in every worker.
_START = "fork" if sys.platform == "linux" else None


class Loader:
    """Batches that are already this rank's own. Lightning would give a DataLoader a new sampler.

    `order` is called at the first batch, and so after any checkpoint has been restored.
    """

    def __init__(
        self,
        origin: tuple[int, str],
        windows: Dataset[Batch],
        order: Callable[[], Iterable[np.ndarray]],
        length: int,
        workers: int,
        trainer_device: torch.device | None,
    ) -> None:
        self.origin = origin  # the datamodule's id, and the split
        self.windows, self.order, self.length = windows, order, length
        self.workers, self.trainer_device = workers, trainer_device
        self._under_way: WeakSet[Generator[Batch, None, None]] = WeakSet()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        self._under_way.add(batches := self._batches())
        return batches

    def stop_workers(self) -> None:
        for batches in self._under_way:
            batches.close()

    def _batches(self) -> Generator[Batch, None, None]:
        device = self.trainer_device
        yield from DataLoader(
            self.windows,
            batch_size=None,
            sampler=self.order(),
            num_workers=self.workers,
            multiprocessing_context=_START if self.workers else None,
            worker_init_fn=_leave_signals_to_the_trainer if device else None,
            pin_memory=bool(device and device.type == "cuda"),
            generator=torch.Generator(),  # or each iteration would draw from the global one
        )

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that the loader resumes exactly. The trainer's step is all it needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Ctrl-C and schedulers signal the workers too, whose death would end the run unsaved."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
