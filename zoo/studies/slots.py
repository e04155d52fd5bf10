"""Share out this machine's cores or GPUs among a study's runs."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence

import torch

from zoo.errors import ZooError
from zoo.studies.plan import Trial


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def runs_per_gpu(study: Sequence[Trial], jobs: int | None) -> int:
    """The fewest with which any `jobs` of the study's runs fit at once."""
    if not jobs or study[0].device != "cuda":
        return 1
    ranks = sum(sorted((trial.devices for trial in study), reverse=True)[:jobs])
    return math.ceil(ranks / count) if (count := torch.cuda.device_count()) else 1


class Slots:
    """A slot holds one rank. It is named by its GPU's id, or on a CPU by a number.

    Threads and memory change the rounding, so they follow from the whole study, not what is `left`.
    """

    def __init__(self, left: Sequence[Trial], study: Sequence[Trial], jobs: int | None) -> None:
        if any(trial.recipe["trainer"]["num_nodes"] > 1 for trial in left):
            raise ZooError("trainer.num_nodes is above 1, which needs --slurm.")
        needed = max(trial.devices for trial in left)
        if left[0].device == "cpu":
            names = list(map(str, range(jobs * needed if jobs else max(cores(), needed))))
        else:
            names = _gpus(needed)
        self.runs_per_gpu = runs_per_gpu(study, jobs)
        if self.runs_per_gpu > 1 and any(map(_spawns, left)):
            raise ZooError(
                "This trainer.strategy starts ranks that would not keep to their share of a GPU. "
                "Use ddp, or lower jobs."
            )
        self._free = Counter(dict.fromkeys(names, self.runs_per_gpu))
        at_once = min(self._free.total(), len(study) * left[0].devices)
        self.threads = int(os.getenv("OMP_NUM_THREADS") or max(1, cores() // at_once))

    def take(self, count: int) -> list[str]:
        """On as many different devices, the least busy. Empty if there is no room yet."""
        names = [name for name, free in self._free.most_common(count) if free]
        if len(names) < count:
            return []
        self._free.subtract(names)
        return names

    def give_back(self, names: list[str]) -> None:
        self._free.update(names)


def _gpus(needed: int) -> list[str]:
    if (count := torch.cuda.device_count()) < needed:
        raise ZooError(f"A run needs {needed} of this machine's {count} GPUs. Try --slurm.")
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _spawns(trial: Trial) -> bool:
    return bool(re.search("spawn|fork|notebook", str(trial.recipe["trainer"]["strategy"])))
