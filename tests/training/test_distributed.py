import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import python
from tests.lab import Lab
from zoo import attention
from zoo.cli import main
from zoo.storage.checkpoints import Checkpoint

TWO = "--trainer.devices=2"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(*options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]


def allocation(tasks, rank=None):
    """What a batch script sees, or with a rank, what one of srun's tasks does."""
    names = {"JOB_ID": 4242, "JOB_NAME": "train.sh", "NNODES": 1, "NODEID": 0}
    names |= {"NODELIST": "127.0.0.1", "NTASKS": tasks, "NTASKS_PER_NODE": tasks}
    names |= {"PROCID": rank or 0, "LOCALID": rank or 0}
    if rank is not None:
        names |= {"STEP_ID": 0, "STEP_NUM_TASKS": tasks}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def fit(name, *args):
    return ["fit", "--config=small.yaml", f"--name={name}", *args]


# With clipping, accumulation, and five validation sequences or one.
SHORT = "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.gradient_clip_val=0.5"
TAUGHT = "--model.teacher=checkpoints/teacher/version_0/last.ckpt"
OPTIONS = {
    "eg_mla": [
        "--model.n_layers=3",
        "--model.attention_args.layer_group=2",
        "--model.recompute=true",
        "--data.micro_batch_size=1",
    ],
    "gqa": [
        *(TAUGHT, "--model.teacher_weight=0.2", "--data.eval_tokens=64"),
        "--model.trainable=['*.attention.*', 'embedding.*']",
    ],
    "mla": [
        *(TAUGHT, "--model.teacher_weight=0.5", "--data.micro_batch_size=2"),
        *("--config=muon", "--model.ffn_dim=33"),
    ],
    "mlra4": ["--config=muon"],
    "mqa": ["--model.conv=2", "--model.layers=[{window: 8, sink: true}, {}]"],
    "tpa": ["--config=dsa", "--model.routing.warmup=0.5"],
}
# DDP asks only that every weight gets a gradient, as all variants' do.
VARIANTS = {"ddp": list(OPTIONS), "fsdp2": attention.names()}
ONE_LAYER = "--model.n_layers=1", "--trainer.max_steps=4", "--trainer.val_check_interval=2"


def variant(folder, name, *args):
    return fit(f"{folder}/{name}", f"--config={name}", *SHORT, *OPTIONS.get(name, []), *args)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of one two-rank launch that does every test's runs, as starting one is slow."""
    lab, saving = Lab(tmp_path_factory.mktemp("launch")), "--checkpoint.every_steps=5"
    middle = str(lab.checkpoint("unbroken", stem="step-5"))
    sharded = TWO, "--trainer.strategy=fsdp2"
    commands = [
        ["fit", "--ckpt_path", middle, "--name=to-sharded", *sharded],
        ["fit", "--ckpt_path", middle, "--name=to-ddp", TWO],
        fit("sharded", saving, *sharded),
        ["fit", "--ckpt_path", str(lab.checkpoint("sharded", stem="step-5")), "--name=again"],
        ["validate", "--ckpt_path", str(lab.checkpoint("sharded"))],
    ]
    for strategy, names in VARIANTS.items():
        two = TWO, f"--trainer.strategy={strategy}"
        commands += [variant(strategy, name, *two) for name in names]
        compiled = "--model.compile=true", "--data.micro_batch_size=2"
        commands.append(fit(f"compiled/{strategy}", *ONE_LAYER, *compiled, *two))
    with chdir(lab.folder):
        main(fit("teacher", "--model.d_model=16", "--trainer.max_steps=2"))
        main(fit("unbroken", saving))
        ranks = torchrun("--nproc-per-node=2", f"--master-port={free_port()}")
        python(*ranks, Path(__file__).with_name("ranks.py"), json.dumps(commands), timeout=800)
    return lab.folder


@pytest.fixture
def launched(launch, monkeypatch, capsys):
    monkeypatch.chdir(launch)
    return Lab(launch, capsys)


def test_two_processes_train_as_one_does(launched):
    lab = launched
    for name in attention.names():
        lab.zoo(*variant("one", name))
    for strategy, names in VARIANTS.items():
        for name in names:
            assert lab.record(f"{strategy}/{name}")["devices"] == 2
            assert lab.curve(f"{strategy}/{name}", "train/grad_norm")[0][1] > 0.5
            lab.assert_same_run(f"one/{name}", f"{strategy}/{name}", tolerance=2e-5)
        tag = "train/auxiliary/teacher_kl"
        one, two = (lab.curve(f"{folder}/mla", tag)[-1] for folder in ("one", strategy))
        assert two == pytest.approx(one, abs=2e-5)


def test_compiled_blocks_train_under_either_strategy(launched):
    launched.fit("eager", *ONE_LAYER)
    for name in ("compiled/ddp", "compiled/fsdp2"):
        assert launched.record(name)["compiled"]
        launched.assert_same_run("eager", name, tolerance=1e-4)


def test_a_run_resumes_on_another_number_of_devices(launched):
    lab, one = launched, ("--trainer.devices=1", "--trainer.strategy=auto")
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("sharded", stem="step-5"), "--name=to-one", *one)
    want = zoo.load(lab.checkpoint("unbroken")).state_dict()
    for name in ("to-sharded", "to-ddp", "to-one"):
        torch.testing.assert_close(
            zoo.load(lab.checkpoint(name)).state_dict(), want, atol=1e-3, rtol=0
        )
        got, unbroken = (torch.tensor(lab.curve(n, "train/loss")[-3:]) for n in (name, "unbroken"))
        torch.testing.assert_close(got, unbroken, atol=2e-5, rtol=0)
    again, unbroken = (zoo.load(lab.checkpoint(name)).state_dict() for name in ("again", "sharded"))
    torch.testing.assert_close(again, unbroken, atol=0, rtol=0)

    folder = lab.checkpoint("sharded").parent
    assert len(list(folder.glob("last.*.shards"))) == 1
    (folder / "last.ckpt").rename("alone.ckpt")
    with pytest.raises(zoo.ZooError, match="needs the folder"):
        zoo.load("alone.ckpt")


def test_two_nodes(lab):
    launch = "--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"
    command = "-m", "zoo", *fit("two", "--trainer.num_nodes=2", "--trainer.devices=1")
    nodes = [
        subprocess.Popen([sys.executable, *torchrun(*launch, f"--node-rank={n}"), *command])
        for n in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    lab.fit("one")
    lab.assert_same_run("one", "two", tolerance=2e-5)


def test_one_slurm_task_starts_its_ranks_and_a_signal_to_it_saves_and_stops_all(lab):
    endless = fit("run", TWO, "--trainer.max_steps=1000000", "--data.num_workers=1")
    job = subprocess.Popen(
        [sys.executable, "-m", "zoo", *endless],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | allocation(1),
        start_new_session=True,
    )
    try:
        while job.poll() is None and not lab.curve("run", "train/loss"):
            time.sleep(0.1)
        job.send_signal(signal.SIGTERM)
        printed = job.communicate(timeout=100)[0]
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 128 + signal.SIGTERM
    assert lab.record("run")["devices"] == 2
    assert f"after step {Checkpoint(lab.checkpoint('run')).step}. Resume with" in printed


def test_a_kill_during_a_sharded_save_leaves_a_whole_checkpoint(lab):
    always = (
        TWO,
        "--trainer.strategy=fsdp2",
        "--checkpoint.every_minutes=1e-9",
        "--trainer.max_steps=9999",
    )
    job = subprocess.Popen(
        [sys.executable, "-m", "zoo", *fit("run", *always)], start_new_session=True
    )
    last, steps = lab.checkpoint("run"), set()
    try:
        while len(steps) < 20:  # a frozen job has on the disk just what a killed one would leave
            assert job.poll() is None
            time.sleep(0.007)
            if not last.exists():  # frozen while starting a rank, it would never report the stop
                continue
            os.killpg(job.pid, signal.SIGSTOP)
            os.waitpid(job.pid, os.WUNTRACED)
            if len(list(last.parent.glob("*.shards"))) > 1:
                steps.add(Checkpoint(last).step)
                assert Checkpoint(last).joined()["optimizer_states"][0]["state"]
            if len(steps) < 20:
                os.killpg(job.pid, signal.SIGCONT)
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    one = "--trainer.devices=1", "--trainer.strategy=auto"
    lab.zoo("fit", "--ckpt_path", last, *one, f"--trainer.max_steps={Checkpoint(last).step + 1}")
    assert not list(last.parent.glob("*.shards"))
