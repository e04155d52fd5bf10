"""The defaults fit the device."""

import resource
from dataclasses import replace

import pytest
import torch
from torch.profiler import profile

import zoo
from tests.helpers import DSA
from tests.lightning.stock import assert_same_weights, data, fitted, module
from zoo.lightning.budget import RANKS_AT_ONCE, Budget
from zoo.model import Architecture, Transformer, memory
from zoo.model.measuring.footprint import Footprint
from zoo.model.measuring.rehearsal import rehearse
from zoo.model.rounding import always_rounded
from zoo.training import cluster, machine

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore")


class Peeking(zoo.attention.MQA):
    """It cannot run without data, and takes one product in float32."""

    def project(self, x, ctx):
        assert x.isfinite().all()
        with torch.autocast(x.device.type, enabled=False):
            x = x + self.output(x.float()).to(x.dtype)
        return super().project(x, ctx)


class Looping(zoo.attention.MQA):
    """It keeps a large state for every token."""

    def project(self, x, ctx):
        def step(state, token):
            state = (state + token[:, :, None] * token[:, None]).tanh()
            return state.sum(dim=1), state

        return super().project(ctx.recur("m", x.new_zeros(len(x), 64, 64), step, x), ctx)


def allocated_at_most(work):
    with profile(profile_memory=True) as seen:
        work()
    events = [e for e in seen.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("name", "recompute"),
    [("mlra4", False), ("gqa", True), ("gdn", False), ("peeking", False), ("looping", False)],
)
def test_the_estimate_is_near_what_a_pass_allocates(name, recompute):
    zoo.register("peeking", Peeking)
    zoo.register("looping", Looping)
    shape = Architecture(name, d_model=64, n_layers=4, n_heads=4).resolved(64)
    estimate = Footprint(
        shape, 64, 16, CPU, torch.float32, torch.float32, recompute=recompute
    ).passes(6)
    model, tokens = Transformer(shape), torch.zeros(6, 64, dtype=torch.long)
    model.recompute = recompute
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)

    real = allocated_at_most(lambda: model(tokens, targets=tokens).total.backward())
    assert 0.85 < estimate / real < 1.4


@pytest.mark.parametrize("router", ["dsa", "msa"])
def test_the_estimate_has_room_for_an_indexers_loss(router):
    shape = Architecture("gqa", routing={"router": router}, d_model=32, n_layers=1).resolved(256)
    estimate = Footprint(shape, 256, 2, CPU, torch.float32, torch.float32).passes(2)
    model, tokens = Transformer(shape), torch.zeros(2, 256, dtype=torch.long)
    real = []
    for model.progress in 0.0, 1.0:  # the warm-up's loss covers all keys, and takes the most
        real += [allocated_at_most(lambda: model(tokens, targets=tokens).total.backward())]
    assert 1 < estimate / max(real) < 4


@pytest.mark.parametrize("name", ["mlra4", "tpa"])
def test_the_meta_device_keeps_what_autocast_does(name):
    """Not against a real pass, where at this size a CPU's bf16 products take more for scratch."""
    kept = []
    for device in ("meta", "cpu"):
        with torch.device(device):
            model = Transformer(Architecture(name, d_model=64, n_layers=1, n_heads=4))
        kept.append(rehearse(model, 2, 64, torch.bfloat16).kept_bytes)
    assert kept[0] == pytest.approx(kept[1], rel=0.15)


def room_for(monkeypatch, rows):
    """Gives every run a device on which that many of its rows just fit."""
    plain = Budget.__init__

    def sized(self, *args):
        plain(self, *args)
        self.ample, self.planned = False, self.need(rows)
        self.capacity = 2 * self.planned

    monkeypatch.setattr(Budget, "__init__", sized)


@pytest.mark.parametrize("over_rows", [False, True])
def test_memory_never_chooses_a_micro_batch_that_changes_the_loss(lab, monkeypatch, over_rows):
    class Balanced(zoo.attention.MQA):
        def project(self, x, ctx):
            ctx.add_loss("balance", x.mean(dim=(0, 1) if over_rows else 1).square())
            return super().project(x, ctx)

    zoo.register("balanced", Balanced)
    room_for(monkeypatch, 4)
    flags = ["--model.attention=balanced", "--trainer.max_steps=1"]
    if over_rows:
        assert "Set data.micro_batch_size" in lab.error("fit", "-c", "small.yaml", *flags)
        flags.append("--data.micro_batch_size=3")
    lab.fit("run", *flags)
    assert lab.record("run")["plan"]["rows"] == 3


def test_the_micro_batch_is_chosen_recorded_and_kept(lab, monkeypatch):
    with monkeypatch.context() as small:
        room_for(small, 4)
        assert "3 of a device's 6 sequences" in lab.fit("chosen", "--checkpoint.every_steps=5")
    assert lab.record("chosen")["recipe"]["data"]["micro_batch_size"] is None
    lab.fit("given", "--data.micro_batch_size=3")
    lab.assert_same_run("chosen", "given")
    halfway = lab.checkpoint("chosen", stem="step-5")
    lab.zoo("fit", "--ckpt_path", halfway, "--name=larger")
    lab.assert_same_run("chosen", "larger")
    lab.zoo("fit", "--ckpt_path", halfway, "--name=told", "--data.micro_batch_size=6")
    room_for(monkeypatch, 2)
    lab.zoo("fit", "--ckpt_path", halfway, "--name=smaller")
    names = "chosen", "larger", "told", "smaller"
    assert [lab.record(name)["plan"]["rows"] for name in names] == [3, 3, 6, 2]


def test_a_stock_trainer_chooses_too(lab, monkeypatch):
    def text(**settings):
        return data(path="text.txt", val=None, test=None, **settings)

    given = fitted(text=text(micro_batch_size=4), max_steps=2)
    room_for(monkeypatch, 5)
    assert_same_weights(fitted(module(), text(), max_steps=2), given)


def test_what_cannot_fit_is_refused_before_it_is_built(lab, monkeypatch):
    def build(*_):
        raise AssertionError("it was built")

    monkeypatch.setattr(memory, "capacity", lambda *_: 2**30)
    monkeypatch.setattr(zoo.LanguageModel, "_build", build)
    small = "fit", "--config=small.yaml"
    said = lab.error(*small, "--model.d_model=8192", "--model.n_layers=8")
    assert "need 96.0 GiB on each device, and this one has 1.0 GiB" in said
    assert "trainer.strategy fsdp2" in said
    long = "--data.seq_len=4096", "--model.n_layers=6", "--model.ffn_dim=4096"
    assert "set model.recompute to true" in lab.error(*small, *long)
    assert "lower data.micro_batch_size" in lab.error(*small, *long, "--data.micro_batch_size=6")
    with pytest.raises(AssertionError, match="it was built"):
        lab.zoo(*small, *long, "--model.recompute=true")


def test_runs_that_share_a_cpu_plan_for_their_share(lab, monkeypatch):
    sizes = "--data.seq_len=1024", "--data.batch_size=2", "--data.eval_tokens=1024"
    short = *sizes, "--trainer.max_steps=1"
    budgets = []

    def note(budget, plain=Budget.require_fit):
        budgets.append(budget)
        plain(budget)

    monkeypatch.setattr(Budget, "require_fit", note)
    lab.fit("alone", *short)
    room_for_one_row = budgets[0].need(1) + budgets[0].need(2)  # half of it is planned for
    monkeypatch.setenv(RANKS_AT_ONCE, str(budgets[0].capacity // room_for_one_row))
    lab.fit("shared", *short)
    assert [lab.record(name)["plan"]["rows"] for name in ("alone", "shared")] == [2, 1]
    monkeypatch.setenv(RANKS_AT_ONCE, str(budgets[0].capacity // 1000))
    assert "lower the sweep's jobs" in lab.error("fit", "--config=small.yaml", *short)


def test_running_out_all_the_same_names_the_settings(lab, monkeypatch):
    monkeypatch.setattr(zoo.LanguageModel, "training_step", lambda *_: torch.empty(2**60))
    assert "Lower data.micro_batch_size" in lab.error("fit", "--config=small.yaml")


def test_a_cpus_memory_is_that_of_its_job(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN", tmp_path)
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "cgroup": "0::/job/step",
        "job/memory.max": "6000000",
        "job/step/memory.max": "max",
        "statm": "30 20 0",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.capacity(CPU, processes=2) == 3_000_000
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**6, 10**6))
    assert memory.capacity(CPU) == 10**6 - 10 * resource.getpagesize()


@pytest.mark.parametrize(("share", "has"), [(1.0, 70), (0.5, 50)])
def test_a_gpus_memory_is_what_is_free_of_this_process_share(monkeypatch, share, has):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share)
    assert memory.capacity(torch.device("cuda", 0)) == has


def test_only_weights_that_autocast_rounds_may_be_gathered_in_bf16():
    zoo.register("peeking", Peeking)
    shape = Architecture("mqa", d_model=32, n_heads=4, routing=DSA).resolved()
    plain, peeking = (
        always_rounded(each, CPU, torch.bfloat16)
        for each in (shape, replace(shape, attention="peeking"))
    )
    assert plain - peeking == {"attention.output.weight"}
    assert "ffn.up.weight" in peeking
    assert not any("norm" in name for name in plain)


@pytest.mark.parametrize(("present", "used"), [(1, 1), (3, 2), (5, 4), (6, 4), (7, 4), (8, 8)])
def test_auto_takes_as_many_gpus_as_share_the_batch(monkeypatch, present, used):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: present)
    trainer = {"devices": "auto", "accelerator": "cuda", "num_nodes": 1}
    assert cluster.devices(trainer, 16) == used
    assert cluster.devices(trainer | {"devices": -1}, 16) == present
    assert cluster.devices(trainer | {"num_nodes": 2}, 16) == present


def test_a_gpu_that_pytorch_cannot_use_is_not_overlooked(lab, monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old.\nUpdate it.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(machine, "_DEVICE_FILES", lab.folder)
    assert machine.unusable_gpu() is None
    (lab.folder / "nvidia0").touch()
    auto = "fit", "--config=small.yaml", "--trainer.accelerator=auto", "--trainer.max_steps=1"
    zoo.cli.main(auto)
    assert "driver on your system is too old" in lab.capsys.readouterr().err
    monkeypatch.setattr("zoo.training.experiment._LONG_ON_A_CPU", 1e6)
    assert "set trainer.accelerator to cpu" in lab.error(*auto)
    lab.zoo(*auto, "--trainer.accelerator=cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lab.zoo(*auto)
