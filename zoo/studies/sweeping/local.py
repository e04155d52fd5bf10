"""Run workers on this machine, each in a process with its share of the cores or GPUs."""

import math
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from zoo.errors import ZooError
from zoo.lightning.budget import RANKS_AT_ONCE
from zoo.studies.judging.results import ERROR
from zoo.studies.sweeping.planning import RunPlan
from zoo.studies.sweeping.worker import SWEEP_PIPE, Worker, stop_with_the_sweep
from zoo.training.parcels import without_the_users_script

OUTPUT = "output.txt"
_WATCH_SECONDS = 5


def run_here(
    workers: Sequence[Worker],
    jobs: int | None,
    study: Sequence[RunPlan],
    watch: Callable[[list[Worker]], None] = lambda _: None,
) -> Generator[Worker, None, None]:
    """Yields each worker as its process ends. If closed early, it has the rest save and stop.

    Every few seconds, `watch` is given the workers that are running.
    """
    if not workers:
        return
    machine = Slots([worker.plan for worker in workers], study, jobs)
    # Each run is forked from a clean process that has imported Lightning once for them all.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with _deaf_to_ctrl_c():
        forkserver.ensure_running()
    waiting = [replace(worker, runs_per_gpu=machine.runs_per_gpu) for worker in workers]
    running: dict[Any, tuple[Any, Worker, list[str]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while waiting or running:
                for worker in list(waiting):
                    below_limit = len(running) < (jobs or len(workers))
                    if below_limit and (slots := machine.take(worker.plan.devices)):
                        process = context.Process(
                            target=_work, args=(worker, slots, machine, scratch)
                        )
                        with without_the_users_script():
                            process.start()
                        running[process.sentinel] = process, worker, slots
                        waiting.remove(worker)
                watch([worker for _, worker, _ in running.values()])
                for sentinel in wait(list(running), _WATCH_SECONDS):
                    process, worker, slots = running.pop(sentinel)
                    process.join()
                    machine.give_back(slots)
                    if process.exitcode and not (error := worker.run.logs / ERROR).exists():
                        error.write_text(f"It ended with status {process.exitcode}. See {OUTPUT}.")
                    yield worker
        finally:
            for process, *_ in running.values():
                process.terminate()
            for process, *_ in running.values():
                process.join()


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """A process started meanwhile ignores Ctrl-C for good. The sweep stops its workers itself."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _work(worker: Worker, slots: list[str], machine: "Slots", scratch: str) -> None:
    with (worker.run.logs / OUTPUT).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ["OMP_NUM_THREADS"] = str(machine.threads)
    os.environ[RANKS_AT_ONCE] = str(machine.at_once)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]  # the run is no task of the allocation that the sweep may be in
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    if worker.plan.device == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slots)
    if worker.plan.device == "cuda" or len(slots) > 1:  # CUDA and DDP want a fresh interpreter
        file = Path(scratch, f"{os.getpid()}.pickle")
        file.write_bytes(pickle.dumps(worker))
        os.set_inheritable(sweep.sentinel, True)
        os.environ[SWEEP_PIPE] = str(sweep.sentinel)
        os.execv(sys.executable, [sys.executable, "-m", "zoo.studies.sweeping.worker", str(file)])
    torch.set_num_threads(machine.threads)
    stop_with_the_sweep(sweep.sentinel)
    worker()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def runs_per_gpu(study: Sequence[RunPlan], jobs: int | None) -> int:
    """How many runs must share a GPU, so that any `jobs` of the study's runs fit at once."""
    if not jobs or study[0].device != "cuda":
        return 1
    ranks = sum(sorted((plan.devices for plan in study), reverse=True)[:jobs])
    return math.ceil(ranks / count) if (count := torch.cuda.device_count()) else 1


class Slots:
    """A slot holds one rank. It is named by its GPU's id, or on a CPU by a number.

    Threads and memory change the rounding, so they follow from the whole study, not what is `left`.
    """

    def __init__(self, left: Sequence[RunPlan], study: Sequence[RunPlan], jobs: int | None) -> None:
        if any(plan.recipe["trainer"]["num_nodes"] > 1 for plan in left):
            raise ZooError("trainer.num_nodes is above 1, which needs --slurm.")
        needed = max(plan.devices for plan in left)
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
        self.at_once = min(self._free.total(), len(study) * left[0].devices)
        self.threads = int(os.getenv("OMP_NUM_THREADS") or max(1, cores() // self.at_once))

    def take(self, count: int) -> list[str]:
        """A slot on each of the `count` least busy devices. Empty if there is no room yet."""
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


def _spawns(plan: RunPlan) -> bool:
    return bool(re.search("spawn|fork|notebook", str(plan.recipe["trainer"]["strategy"])))
