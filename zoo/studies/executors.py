"""Run tasks on this machine's cores or GPUs, or hand them to Slurm."""

import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from zoo.errors import ZooError
from zoo.studies.plan import Trial
from zoo.studies.results import ERROR
from zoo.studies.slots import Slots
from zoo.studies.worker import SWEEP_PIPE, Task, stop_with_the_sweep
from zoo.training.parcels import without_the_users_script

OUTPUT, JOB = "output.txt", "slurm-job.txt"
_WATCH_SECONDS = 5


def run_here(
    tasks: Sequence[Task],
    jobs: int | None,
    study: Sequence[Trial],
    watch: Callable[[list[Task]], None] = lambda _: None,
) -> Generator[Task, None, None]:
    """Yields each task as its process ends. If closed early, it has the rest save and stop.

    Every few seconds, `watch` is given the tasks that are running.
    """
    if not tasks:
        return
    machine = Slots([task.trial for task in tasks], study, jobs)
    # Each run is forked from a clean process that has imported Lightning once for them all.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with _deaf_to_ctrl_c():
        forkserver.ensure_running()
    waiting = [replace(task, runs_per_gpu=machine.runs_per_gpu) for task in tasks]
    running: dict[Any, tuple[Any, Task, list[str]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while waiting or running:
                for task in list(waiting):
                    below_limit = len(running) < (jobs or len(tasks))
                    if below_limit and (slots := machine.take(task.trial.devices)):
                        process = context.Process(
                            target=_work, args=(task, slots, machine.threads, scratch)
                        )
                        with without_the_users_script():
                            process.start()
                        running[process.sentinel] = process, task, slots
                        waiting.remove(task)
                watch([task for _, task, _ in running.values()])
                for sentinel in wait(list(running), _WATCH_SECONDS):
                    process, task, slots = running.pop(sentinel)
                    process.join()
                    machine.give_back(slots)
                    if process.exitcode and not (error := task.run.logs / ERROR).exists():
                        error.write_text(f"It ended with status {process.exitcode}. See {OUTPUT}.")
                    yield task
        finally:
            for process, *_ in running.values():
                process.terminate()
            for process, *_ in running.values():
                process.join()


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """A process started meanwhile stays so. The sweep stops its workers, even as they import."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _work(task: Task, slots: list[str], threads: int, scratch: str) -> None:
    with (task.run.logs / OUTPUT).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]  # the run is no task of the allocation that the sweep may be in
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    if task.trial.device == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slots)
    if task.trial.device == "cuda" or len(slots) > 1:  # CUDA and DDP want a fresh interpreter
        file = Path(scratch, f"{os.getpid()}.pickle")
        file.write_bytes(pickle.dumps(task))
        os.set_inheritable(sweep.sentinel, True)
        os.environ[SWEEP_PIPE] = str(sweep.sentinel)
        os.execv(sys.executable, [sys.executable, "-m", "zoo.studies.worker", str(file)])
    torch.set_num_threads(threads)
    stop_with_the_sweep(sweep.sentinel)
    task()


def submit(
    tasks: Sequence[Task], folder: Path, options: Mapping[str, Any], cluster: str = "slurm"
) -> list[Any]:
    """Queue the tasks that are not queued yet, as one job array for each shape of run."""
    import submitit

    from zoo.studies import slurm

    queued = _queued() if cluster == "slurm" else set()
    arrays: dict[tuple[int, int, int], list[Task]] = {}
    for task in tasks:
        if not ((file := task.run.logs / JOB).exists() and file.read_text() in queued):
            recipe, devices = task.trial.recipe, task.trial.devices
            shape = recipe["trainer"]["num_nodes"], devices, recipe["data"]["num_workers"]
            arrays.setdefault(shape, []).append(task)
    jobs = []
    for (nodes, devices, _), array in arrays.items():
        executor = submitit.AutoExecutor(folder / "slurm", cluster, slurm_max_num_timeout=100)
        gpus = {"gpus_per_node": devices} if array[0].trial.device == "cuda" else {}
        asked = slurm.parameters(array[0].trial, options)
        try:
            executor.update_parameters(
                name=folder.name,
                timeout_min=asked["time"],
                nodes=nodes,
                tasks_per_node=devices,
                **gpus,
            )
            executor.update_parameters(**{f"slurm_{k}": value for k, value in asked.items()})
            with executor.batch():
                new = [executor.submit(slurm.Job(task)) for task in array]
        except (NameError, ValueError, submitit.core.utils.FailedJobError) as error:
            raise ZooError(f"--slurm: {error}") from error
        for task, job in zip(array, new, strict=True):
            (task.run.logs / JOB).write_text(job.job_id)
        jobs += new
    return jobs


def _queued() -> set[str]:
    if not shutil.which("sbatch"):
        raise ZooError("--slurm needs sbatch, which is not on this machine.")
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    if listing.returncode:
        raise ZooError(f"--slurm: {listing.stderr.strip()}")
    return set(listing.stdout.split())
