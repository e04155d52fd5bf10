import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import python
from zoo import attention
from zoo.storage.checkpoints import Checkpoint

TWO = "--trainer.devices=2"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(*options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]


def on_two_ranks(commands):
    script = Path(__file__).with_name("ranks.py")
    launch = torchrun("--nproc-per-node=2", f"--master-port={free_port()}")
    python(*launch, script, json.dumps(commands), timeout=400)


def fit(name, *args):
    return ["fit", "--config=small.yaml", f"--name={name}", *args]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes_train_as_one_does(lab, strategy):
    """With clipping, accumulation, and five validation sequences or one."""
    short = (
        "--trainer.max_steps=4",
        "--trainer.val_check_interval=2",
        "--trainer.gradient_clip_val=0.5",
    )
    cases = {name: [f"--config={name}", *short] for name in attention.names()}
    cases["eg_mla"] += [
        "--model.n_layers=3",
        "--model.attention_args.layer_group=2",
        "--model.recompute=true",
        "--data.micro_batch_size=1",
    ]
    cases["mla"] += ["--data.micro_batch_size=2", "--config=muon", "--model.ffn_dim=33"]
    cases["tpa"] += ["--config=dsa", "--model.routing.warmup=0.5"]
    cases["mqa"] += ["--model.conv=2", "--model.layers=[{window: 8, sink: true}, {}]"]
    cases["mlra4"] += ["--config=muon"]
    cases["gqa"] += ["--data.eval_tokens=64"]
    lab.fit("teacher", "--model.d_model=16", "--trainer.max_steps=2")
    cases["mla"] += [f"--model.teacher={lab.checkpoint('teacher')}", "--model.teacher_weight=0.5"]
    cases["gqa"] += [f"--model.teacher={lab.checkpoint('teacher')}", "--model.teacher_weight=0.2"]
    cases["gqa"] += ["--model.trainable=['*.attention.*', 'embedding.*']"]
    if strategy == "ddp":  # it asks only that every weight gets a gradient, as all variants' do
        cases = {name: args for name, args in cases.items() if len(args) > 1 + len(short)}
    on_two_ranks(
        [fit(f"two/{n}", *args, TWO, f"--trainer.strategy={strategy}") for n, args in cases.items()]
    )
    for name, args in cases.items():
        lab.zoo(*fit(f"one/{name}", *args))
        assert lab.record(f"two/{name}")["devices"] == 2
        assert lab.curve(f"two/{name}", "train/grad_norm")[0][1] > 0.5
        lab.assert_same_run(f"one/{name}", f"two/{name}", tolerance=2e-5)
    one, two = (lab.curve(f"{n}/mla", "train/auxiliary/teacher_kl")[-1] for n in ("one", "two"))
    assert two == pytest.approx(one, abs=2e-5)


def test_a_run_resumes_on_another_number_of_devices(lab):
    saving, sharded = "--checkpoint.every_steps=5", [TWO, "--trainer.strategy=fsdp2"]
    lab.fit("one", saving)
    middle = str(lab.checkpoint("one", stem="step-5"))
    on_two_ranks(
        [
            ["fit", "--ckpt_path", middle, "--name=to-sharded", *sharded],
            ["fit", "--ckpt_path", middle, "--name=to-ddp", TWO],
            fit("sharded", saving, *sharded),
            ["fit", "--ckpt_path", str(lab.checkpoint("sharded", stem="step-5")), "--name=again"],
            ["validate", "--ckpt_path", str(lab.checkpoint("sharded"))],
        ]
    )
    one = "--trainer.devices=1", "--trainer.strategy=auto"
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("sharded", stem="step-5"), "--name=to-one", *one)
    want = zoo.load(lab.checkpoint("one")).state_dict()
    for name in ("to-sharded", "to-ddp", "to-one"):
        torch.testing.assert_close(
            zoo.load(lab.checkpoint(name)).state_dict(), want, atol=1e-3, rtol=0
        )
        got, unbroken = (torch.tensor(lab.curve(n, "train/loss")[-3:]) for n in (name, "one"))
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


def test_signalling_one_rank_saves_and_stops_all(lab):
    endless = fit("run", TWO, "--trainer.max_steps=1000000", "--data.num_workers=1")
    job = subprocess.Popen(
        [sys.executable, "-m", "zoo", *endless],
        stdout=subprocess.PIPE,
        text=True,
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


def test_compiled_blocks_train_under_either_strategy(lab):
    small = "--model.n_layers=1", "--trainer.max_steps=4", "--trainer.val_check_interval=2"
    compiled = *small, TWO, "--model.compile=true", "--data.micro_batch_size=2"
    on_two_ranks([fit(s, *compiled, f"--trainer.strategy={s}") for s in ("ddp", "fsdp2")])
    lab.zoo(*fit("eager", *small))
    for strategy in ("ddp", "fsdp2"):
        assert lab.record(strategy)["compiled"]
        lab.assert_same_run("eager", strategy, tolerance=1e-4)
