"""submitit's real batch scripts and signal handlers, with stand-ins for Slurm's commands."""

import multiprocessing
import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from functools import wraps
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from submitit.core.submission import process_job

from tests.studies.test_sweep import pending, write
from zoo.errors import ZooError
from zoo.lightning.module import LanguageModel
from zoo.storage.checkpoints import Checkpoint
from zoo.studies.judging.results import ERROR
from zoo.studies.sweeping import local, slurm
from zoo.training import launch

COMMANDS = {
    "sbatch": "echo >> jobs.txt; echo Submitted batch job $(($(wc -l < jobs.txt)))",
    "squeue": "",
    "srun": 'echo "${SRUN_CPUS_PER_TASK-unset} ${OMP_NUM_THREADS-unset}"',
    "scontrol": 'echo "$@" >> scontrol.txt; cp -R checkpoints at-requeue 2> /dev/null; true',
}
FOLDER, REQUEUED = Path("logs/s"), 255


@pytest.fixture(autouse=True)
def _cluster(lab, monkeypatch):
    Path("bin").mkdir()
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(lab.folder / "bin"), prepend=os.pathsep)


def queue(*flags, study="arms: [gqa]", **options):
    write(f"{study}\nseeds: 1")
    workers = pending(*flags)
    return workers, slurm.submit(workers, FOLDER, options)


def requeued():
    return Path("scontrol.txt").read_text().splitlines() if Path("scontrol.txt").exists() else []


def run_task(job_id, **environment):
    """The exit status of what srun would start, here in this process."""
    signums = signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2
    handlers = {signum: signal.getsignal(signum) for signum in signums}
    environment |= {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": job_id, "SUBMITIT_FOLDER": ""}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        try:
            process_job(FOLDER / "slurm")
        except SystemExit as stop:
            return stop.code % 256
        finally:
            for signum, handler in handlers.items():
                signal.signal(signum, handler)
    return 0


@contextmanager
def signalled(owner, function, *signums, step=None):
    """As that function begins."""
    original = getattr(owner, function)

    @wraps(original)  # Lightning reads its hooks' signatures
    def eventful(*args):
        if step is None or args[0].global_step + 1 == step:
            for signum in signums:
                signal.raise_signal(signum)
        return original(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, function, eventful)
        yield


def during_step(step, *signums):
    return signalled(LanguageModel, "training_step", *signums, step=step)


def asked(job):
    lines = job.paths.submission_file.read_text().splitlines()
    return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}


def test_a_job_asks_for_cores_and_time_to_save_unless_told_otherwise():
    workers, jobs = queue(study="arms: {plain: gqa, loading: [mha, {data.num_workers: 3}]}")
    assert asked(jobs[0]) >= {"cpus-per-task=4", "time=1440", "signal=USR2@300", "requeue"}
    assert "cpus-per-task=7" in asked(jobs[1])

    def given(**options):
        return slurm.submit(workers[:1], FOLDER, options)[0]

    def cores(**options):
        return [flag for flag in asked(given(**options)) if flag.startswith("cpus")]

    def seen_by_srun(job):
        command = ["bash", job.paths.submission_file]
        return subprocess.check_output(command, env=os.environ | {"SLURM_CPUS_PER_TASK": "4"})

    assert cores(cpus_per_task=2) == ["cpus-per-task=2"]
    assert cores(additional_parameters={"cpus-per-task": 2}) == ["cpus-per-task=2"]
    assert cores(cpus_per_gpu=6, gpus_per_task=1) == ["cpus-per-gpu=6"]
    assert asked(given(time=4)) >= {"time=4", "signal=USR2@60"}
    assert seen_by_srun(jobs[0]) == b"4 unset\n"
    assert seen_by_srun(given(setup="export OMP_NUM_THREADS=3")) == b"4 3\n"
    with pytest.raises(ZooError, match="number of minutes"):
        given(time="1-00:00:00")


def test_threads_are_the_tasks_cores_less_its_loader_workers(monkeypatch):
    _, (job,) = queue("--data.num_workers=2")
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(launch, "train", lambda *_: None)
    monkeypatch.delenv("OMP_NUM_THREADS")
    run_task(job.job_id, SLURM_CPUS_PER_TASK=7)
    assert (threads, os.environ["OMP_NUM_THREADS"]) == ([5], "5")
    run_task(job.job_id, SLURM_CPUS_PER_TASK=7, OMP_NUM_THREADS=3)
    assert threads == [5, 3]


def test_a_job_loses_no_step_whenever_it_is_signalled(lab):
    (worker,), (job,) = queue(study="arms: [gqa]\nlearning_rates: [1e-2]")
    warning, term = signal.SIGUSR2, signal.SIGTERM
    for event, status, requeues, step in [
        (signalled(launch, "train", warning), REQUEUED, 1, 0),
        (during_step(2, signal.SIGCONT, term), 128 + term, 1, 2),  # scancel
        (during_step(4, term, warning), REQUEUED, 2, 4),  # preemption
        (during_step(5, warning, term), REQUEUED, 3, 5),
        (during_step(10, warning), REQUEUED, 4, 10),  # with the test split still to score
        (signalled(launch, "score", warning), REQUEUED, 5, 10),
    ]:
        with event:
            assert run_task(job.job_id) == status
        assert requeued() == [f"requeue {job.job_id}"] * requeues
        assert (Checkpoint(worker.run.last).step if worker.run.last.exists() else 0) == step
        assert not (worker.run.logs / ERROR).exists()
        assert not worker.done()
    assert run_task(job.job_id) == 0
    assert worker.done()
    lab.fit("unbroken")
    lab.assert_same_run("unbroken", worker.run.name)


def test_a_loaders_worker_leaves_the_warning_to_its_rank(monkeypatch):
    _, (job,) = queue()
    worker = multiprocessing.get_context("fork").Process(
        target=signal.raise_signal, args=(signal.SIGUSR2,)
    )
    monkeypatch.setattr(launch, "train", lambda *_: (worker.start(), worker.join()))
    run_task(job.job_id)
    assert worker.exitcode == 0


def test_a_rank_that_the_first_left_behind_reports_no_failure(monkeypatch):
    (worker,), (job,) = queue()

    def left_behind(*_):
        raise RuntimeError("Connection closed by peer")

    monkeypatch.setattr(launch, "train", left_behind)
    with signalled(launch, "train", signal.SIGUSR2):
        assert run_task(job.job_id, SLURM_PROCID=1) == 0
    assert not (worker.run.logs / ERROR).exists()
    assert run_task(job.job_id, SLURM_PROCID=1) == 1
    assert "closed by peer" in (worker.run.logs / ERROR).read_text()
    assert not requeued()


def one_of_two_ranks(rank, environment, broken, unbroken):
    os.environ.update(environment, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
    rank_zero_only.rank = rank
    signums = [signal.SIGUSR2] if rank else []  # the first rank has not had its own yet
    with during_step(3, *signums):
        assert run_task(broken) == (0 if rank else REQUEUED)
    assert run_task(broken) == run_task(unbroken) == 0


def test_two_ranks_save_before_the_requeue_and_resume_bit_for_bit(lab):
    flags = "--trainer.devices=2", "--trainer.max_steps=6"
    (broken,), jobs = queue(*flags)
    (unbroken,), others = queue(*flags, "--trainer.default_root_dir=whole")
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = os.environ | {"MASTER_PORT": str(server.getsockname()[1])}
    environment |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    environment |= {"SLURM_NODEID": "0", "SLURM_NODELIST": "127.0.0.1"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([local.__name__])  # the server that the sweeps use
    ids = [job.job_id for job in jobs + others]
    ranks = [context.Process(target=one_of_two_ranks, args=(n, environment, *ids)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(100)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    assert requeued() == [f"requeue {ids[0]}"]
    assert Checkpoint(Path("at-requeue", *broken.run.last.parts[1:])).step == 3
    assert broken.run.record()["devices"] == 2
    weights = (dict(Checkpoint(worker.run.last).weights()) for worker in (broken, unbroken))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
