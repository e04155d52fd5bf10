"""Queue runs on Slurm, and have each save and requeue itself on Slurm's warning.

The warning is submitit's signal, SIGUSR2. It reaches every task before the time limit, and on
preemption if the cluster is set up for that. submitit's handler requeues and exits at once on the
first task, and does nothing on the others. SIGTERM alone never requeues: scancel sends it too.
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import submitit
import torch

from zoo.errors import ZooError
from zoo.studies.sweeping.local import cores
from zoo.studies.sweeping.planning import RunPlan
from zoo.studies.sweeping.worker import Worker
from zoo.training import saving
from zoo.training.recording import Interrupted

JOB = "slurm-job.txt"
CORES_PER_TASK = 4  # and one for each loader worker
_SETUP = (
    "unset OMP_NUM_THREADS",  # it was meant for the machine that queued the job
    # The srun of Slurm 22.05 and 23.02 does not inherit this from sbatch.
    '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK',
)


def submit(
    workers: Sequence[Worker], folder: Path, options: Mapping[str, Any], cluster: str = "slurm"
) -> list[Any]:
    """Queue the runs that are not queued yet, as one job array for each size of run."""
    queued = _queued() if cluster == "slurm" else set()
    arrays: dict[tuple[int, int, int], list[Worker]] = {}
    for worker in workers:
        if not ((file := worker.run.logs / JOB).exists() and file.read_text() in queued):
            recipe, devices = worker.plan.recipe, worker.plan.devices
            size = recipe["trainer"]["num_nodes"], devices, recipe["data"]["num_workers"]
            arrays.setdefault(size, []).append(worker)
    jobs = []
    for (nodes, devices, _), array in arrays.items():
        executor = submitit.AutoExecutor(folder / "slurm", cluster, slurm_max_num_timeout=100)
        gpus = {"gpus_per_node": devices} if array[0].plan.device == "cuda" else {}
        asked = _parameters(array[0].plan, options)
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
                new = [executor.submit(SlurmWorker(worker)) for worker in array]
        except (NameError, ValueError, submitit.core.utils.FailedJobError) as error:
            raise ZooError(f"--slurm: {error}") from error
        for worker, job in zip(array, new, strict=True):
            (worker.run.logs / JOB).write_text(job.job_id)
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


def _parameters(plan: RunPlan, options: Mapping[str, Any]) -> dict[str, Any]:
    """For submitit's Slurm executor: the user's options, over what suits the run."""
    minutes = options.get("time", options.get("timeout_min", 24 * 60))
    if not isinstance(minutes, int) or minutes < 1:  # submitit would fail only on the warning
        raise ZooError(f"--slurm: time is a number of minutes, not {minutes}.")
    setup, flags = options.get("setup") or [], options.get("additional_parameters") or {}
    named = {name.replace("-", "_") for name in (*options, *flags)}
    defaults = {"time": minutes, "signal_delay_s": min(300, 60 * minutes // 4)}
    if named.isdisjoint({"cpus_per_task", "cpus_per_gpu"}):  # sbatch refuses both together
        defaults["cpus_per_task"] = CORES_PER_TASK + _loader_workers(plan)
    requeue = {} if "no_requeue" in named else {"requeue": True}  # not every cluster's default
    return {
        **defaults,
        **options,
        "setup": [*_SETUP, *([setup] if isinstance(setup, str) else setup)],
        "additional_parameters": {**requeue, **flags},
    }


@dataclass(frozen=True)
class SlurmWorker:
    """What submitit calls on each of a run's ranks."""

    worker: Worker

    def __call__(self) -> None:
        _use_the_tasks_cores(self.worker.plan)
        warning = _Warning()
        with self.worker.recording_failure():
            try:
                self.worker.finish()
            except Interrupted as stop:
                warning.received |= stop.code == 128 + warning.signum  # another rank had it first
                if not warning.received:
                    raise
            except Exception:
                # The first rank may have left this one behind. A real fault will come again.
                if not warning.received:
                    raise
            finally:
                signal.signal(warning.signum, signal.SIG_IGN)
        if warning.received and not self.worker.done():
            warning.requeue(warning.signum, None)

    def checkpoint(self) -> Any:
        """submitit's handler queues what this returns."""
        return submitit.helpers.DelayedSubmission(self)


class _Warning:
    """Takes the place of submitit's handler, and keeps it for when the run has saved."""

    def __init__(self) -> None:
        job = submitit.JobEnvironment()
        self.signum = signal.Signals[f"SIG{job.USR_SIG}"]
        self.received, self.first_rank, self.pid = False, job.global_rank == 0, os.getpid()
        self.requeue: Any = signal.signal(self.signum, self._receive)

    def _receive(self, signum: int, frame: FrameType | None) -> None:
        if os.getpid() != self.pid:  # a loader's worker inherits the handler
            return
        self.received = True
        # Outside training there is nothing to save. The other ranks carry on until Slurm ends
        # them, or the first could be stuck waiting for them, and never requeue.
        if not saving.stop_after_this_step(signum) and self.first_rank:
            raise Interrupted(128 + signum)


def _use_the_tasks_cores(plan: RunPlan) -> None:
    granted = os.getenv("SLURM_CPUS_PER_TASK") or os.getenv("SLURM_CPUS_PER_GPU")
    own = int(granted) if granted else cores() // plan.devices
    # Without the variable, Lightning would choose again for a run with several ranks.
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(1, own - _loader_workers(plan))))
    torch.set_num_threads(int(threads))


def _loader_workers(plan: RunPlan) -> int:
    return plan.recipe["data"]["num_workers"]
