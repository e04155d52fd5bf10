"""Several runs on each GPU, with stand-ins for the GPUs."""

import os
import pickle
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import zoo
from tests.studies.test_sweep import pending, write
from zoo.errors import ZooError
from zoo.studies import running
from zoo.studies.sweeping import local, study
from zoo.studies.sweeping.local import Slots
from zoo.studies.sweeping.schedule import Schedule


@pytest.fixture
def worker(lab, monkeypatch):
    write("arms: [gqa]\nseeds: 1")
    (worker,) = pending("--trainer.max_steps=1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-b,2")
    return worker


def on_gpus(plan, devices=1, **settings):
    trainer = plan.recipe["trainer"] | {"accelerator": "cuda", "devices": devices, **settings}
    return replace(plan, recipe=plan.recipe | {"trainer": trainer})


def test_runs_are_spread_evenly_over_the_visible_gpus(worker):
    for devices, jobs, loads in [
        ([1] * 9, None, [1, 1, 1]),
        ([1] * 9, 2, [1, 1]),
        ([1] * 9, 4, [1, 1, 2]),
        ([1] * 3, 50, [1, 1, 1]),
        ([2] * 9, None, [1, 1]),
        ([2] * 9, 3, [2, 2, 2]),
        ([3, 1, 2, 1], 3, [2, 2, 2]),
    ]:
        plans = [on_gpus(worker.plan, count) for count in devices]
        slots = Slots(plans, plans, jobs)
        taken = [slots.take(count) for count in devices[:jobs]]
        assert all(len(set(gpus)) == len(gpus) for gpus in taken)
        assert sorted(Counter(gpu for gpus in taken for gpu in gpus).values()) == loads
        assert slots.runs_per_gpu == Slots(plans[-1:], plans, jobs).runs_per_gpu == max(loads)
    assert not slots.take(1)
    slots.give_back(taken[2])
    assert not slots.take(3)
    assert slots.take(2) == taken[2]


def work_until_the_exec(*args):
    def note(python, command):
        worker = pickle.loads(Path(command[-1]).read_bytes())
        Path(f"{os.getpid()}.gpus").write_text(
            f"{os.environ['CUDA_VISIBLE_DEVICES']} among {worker.runs_per_gpu}"
        )
        os._exit(0)

    os.execv = note
    local._work(*args)


def test_each_worker_is_told_its_gpus_and_its_share(worker, monkeypatch):
    monkeypatch.setattr(local, "_work", work_until_the_exec)
    workers = [replace(worker, plan=on_gpus(worker.plan, 2)) for _ in range(3)]
    assert len(list(local.run_here(workers, 3, [each.plan for each in workers]))) == 3
    told = {file.read_text() for file in Path().glob("*.gpus")}
    assert told == {"5,GPU-b among 2", "2,5 among 2", "GPU-b,2 among 2"}


def test_a_run_that_shares_keeps_to_its_memory_and_reports_no_speed(lab, monkeypatch):
    write("arms: {alone: gqa, shared: mha}\nseeds: 1")
    alone, shared = pending("--trainer.max_steps=4")
    calls = []
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", calls.append)
    alone()
    assert not calls
    shared = replace(shared, runs_per_gpu=3)
    shared()
    assert calls == [0, pytest.approx(0.3)]
    arms = zoo.compare("logs").arms.set_index("arm")
    assert arms["perf/tokens_per_s"].isna().to_dict() == {"alone": False, "shared": True}
    assert arms["score"].notna().all()
    monkeypatch.setenv("LOCAL_RANK", "1")
    shared()
    assert calls[2:] == [1, pytest.approx(0.3)]


def test_sharing_is_refused_where_it_would_mislead_or_overrun(worker):
    by_speed = replace(study.load("s.yaml"), metric="perf/tokens_per_s")
    with pytest.raises(ZooError, match="cannot be ranked by perf/tokens_per_s"):
        running.carry_out(
            Schedule(by_speed, lambda _: [on_gpus(worker.plan)] * 4), running.Options(jobs=4)
        )
    spawning = [on_gpus(worker.plan, 2, strategy="ddp_spawn")] * 2
    assert Slots(spawning, spawning, None).take(2)
    with pytest.raises(ZooError, match="share of a GPU"):
        Slots(spawning, spawning, 2)
