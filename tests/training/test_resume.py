import os
import signal
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.helpers import python
from zoo.lightning.module import LanguageModel
from zoo.storage import checkpoints
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import Run

DROPOUT = """
    import torch.nn.functional as F
    from zoo.attention.grouped import MHA

    class Dropped(MHA):
        def mix(self, q, state, ctx):
            return F.dropout(super().mix(q, state, ctx), 0.2, self.training)
"""


@pytest.fixture
def during_step(monkeypatch):
    """Has something happen once, while a step (counted from 1) runs."""
    actions, training_step = {}, LanguageModel.training_step

    def eventful(self, batch):
        actions.pop(self.global_step + 1, lambda module: None)(self)
        return training_step(self, batch)

    monkeypatch.setattr(LanguageModel, "training_step", eventful)
    return actions.__setitem__


@pytest.fixture
def stop_after(lab, during_step):
    def stop_after(step, name, *args, signum=signal.SIGTERM):
        during_step(step, lambda module: os.kill(os.getpid(), signum))
        with pytest.raises(SystemExit) as stop:
            lab.fit(name, *args)
        assert stop.value.code == 128 + signum
        assert Checkpoint(lab.checkpoint(name)).step == step
        assert f"zoo fit --ckpt_path {lab.checkpoint(name)}" in lab.capsys.readouterr().out

    return stop_after


def board(folder, tag):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return [(point.step, point.value) for point in events.Scalars(tag)]


@pytest.mark.parametrize(
    ("step", "signum", "args"),
    [
        (4, signal.SIGINT, "--data.micro_batch_size=2 --data.num_workers=2"),
        (5, signal.SIGUSR1, "--config muon --config mlra4 --config hybrid"),
        (7, signal.SIGTERM, "--trainer.precision=16-mixed --model.attention=dropped"),
        (2, signal.SIGTERM, "--data.path=short.txt --trainer.precision=bf16-mixed"),
    ],
    ids=["workers", "muon", "dropout", "several-passes"],
)
def test_a_signalled_run_resumes_bit_for_bit(lab, install, stop_after, step, signum, args):
    install("dropped", DROPOUT, dropped="Dropped")
    Path("short.txt").write_text(Path("text.txt").read_text()[:1100])
    lab.fit("unbroken", *args.split())
    stop_after(step, "broken", *args.split(), signum=signum)
    assert lab.record("broken")["status"] == "stopped"
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("broken"))
    lab.assert_same_run("unbroken", "broken")


def test_a_new_process_in_another_folder_resumes(lab, stop_after):
    Path("short.txt").write_text(Path("text.txt").read_text()[:2200])  # a pass ends in step 6
    args = "--data.micro_batch_size=2", "--data.num_workers=2", "--data.path=short.txt"
    lab.fit("unbroken", *args)
    stop_after(4, "broken", *args)
    assert 1 < lab.curve("unbroken", "train/passes")[-1][1] < 10 / 4
    Path("elsewhere").mkdir()
    python("-m", "zoo", "fit", "--ckpt_path", ".." / lab.checkpoint("broken"), cwd="elsewhere")
    lab.assert_same_run("unbroken", "broken")
    assert not list(Path("elsewhere").iterdir())


def test_after_a_crash_the_curves_have_no_gap_and_no_double(lab, during_step):
    lab.fit("unbroken")
    during_step(10, lambda module: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lab.fit("crashed", "--checkpoint.every_steps=5")
    assert lab.record("crashed")["status"] == "failed"
    for torn in (next(lab.logs("crashed").glob("events.*")), lab.logs("crashed") / "metrics.jsonl"):
        torn.write_bytes(torn.read_bytes()[:-9])
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("crashed"))
    lab.assert_same_run("unbroken", "crashed")
    for tag in ("train/loss", "val/loss", "val/loss_by_position"):
        assert board(lab.logs("crashed"), tag) == board(lab.logs("unbroken"), tag)


def test_last_is_the_last_step_and_an_older_one_starts_a_new_version(lab):
    rising = "--optimizer.lr=0.03", "--model.tie_embeddings=false", "--trainer.val_check_interval=5"
    Path("unseen.txt").write_text("ёж" * 200)
    saving = "--trainer.max_steps=7", "--checkpoint.every_steps=5"
    lab.fit("run", *saving, *rising, "--data.val=unseen.txt")
    (_, at_5), (_, at_7) = lab.curve("run", "val/loss")
    assert at_7 > at_5
    assert Checkpoint(lab.checkpoint("run")).step == 7
    finished = lab.checkpoint("run").read_bytes()
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("run", stem="step-5"))
    assert lab.checkpoint("run").read_bytes() == finished
    assert lab.curve("run", "val/loss", version=1) == lab.curve("run", "val/loss")


def test_resuming_a_finished_run_changes_nothing(lab):
    lab.fit("run")
    before = lab.record("run")["results"], board(lab.logs("run"), "val/loss_by_position")
    assert "already finished" in lab.zoo("fit", "--ckpt_path", lab.checkpoint("run"))
    assert (lab.record("run")["results"], board(lab.logs("run"), "val/loss_by_position")) == before


def test_a_changed_setting_takes_effect_and_is_recorded(lab):
    lab.fit("run")
    changes = (
        "--optimizer.lr=0.5 --optimizer.final_lr=1 --model.kernel=reference --trainer.max_steps=12"
    )
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("run"), *changes.split())
    assert lab.curve("run", "train/lr", version=1)[-1] == (12, 0.5)
    record = lab.record("run", version=1)
    assert record["kernels"]["full"]["name"] == "reference"
    assert {"step": 10, "setting": "optimizer.lr", "from": 0.01, "to": 0.5} in record["changes"]
    config = yaml.safe_load((lab.logs("run", 1) / "config.yaml").read_text())
    assert (config["optimizer"]["lr"], config["model"]["kernel"]) == (0.5, "reference")
    assert len(board(lab.logs("run", 1), "val/loss_by_position")) == 64


def test_other_changes_are_refused(lab, stop_after):
    stop_after(3, "run")
    resume = "fit", "--ckpt_path", lab.checkpoint("run")
    for key, value in {
        "model.d_model": 64,
        "model.attention": "mha",
        "model.rope_base": 5,
        "data.batch_size": 2,
        "data.seq_len": 32,
        "optimizer.name": "muon",
        "seed_everything": 5,
        "trainer.max_steps": 2,
    }.items():
        assert key in lab.error(*resume, f"--{key}", value)
    Path("text.txt").write_text(Path("text.txt").read_text().replace("self", "this"))
    assert "the tokens differ" in lab.error(*resume)
    assert lab.record("run")["status"] == "stopped"


def test_last_continues_only_its_own_run(lab, stop_after):
    lab.fit("unbroken")
    stop_after(3, "job", "--ckpt_path=last")
    lab.fit("job", "--ckpt_path=last", "--optimizer.lr=0.02")
    assert lab.curve("job", "train/loss", version=1)[0][0] == 3
    assert "from step 3" in lab.fit("job", "--ckpt_path=last", "--data.num_workers=1")
    lab.assert_same_run("unbroken", "job")
    refusal = lab.error(
        "fit", "-c", "small.yaml", "--name=job", "--ckpt_path=last", "--trainer.max_steps=20"
    )
    assert f"--ckpt_path {lab.checkpoint('job')}" in refusal


def test_last_never_starts_a_finished_run_over_in_place(lab):
    lab.fit("job", "--ckpt_path=last")
    lab.checkpoint("job").unlink()
    before = lab.record("job")
    lab.fit("job", "--ckpt_path=last")
    assert lab.record("job") == before
    assert lab.record("job", version=1)["status"] == "finished"


def test_weights_alone_are_refused_before_the_run_is_touched(lab):
    lab.fit("run")
    contents, before = torch.load(lab.checkpoint("run")), lab.record("run")
    del contents["optimizer_states"], contents["lr_schedulers"]
    torch.save(contents, lab.checkpoint("run"))
    resume = "fit", "--ckpt_path", lab.checkpoint("run"), "--trainer.max_steps=20"
    assert "only weights" in lab.error(*resume)
    assert lab.record("run") == before


def test_slurms_stray_checkpoints_are_ignored(lab, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    for name in ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"):
        monkeypatch.setenv(name, "0")
    Path("hpc_ckpt_1.ckpt").write_text("another run's")
    lab.fit("run")
    assert lab.record("run")["step"] == 10


def test_two_processes_never_write_one_run(lab, stop_after):
    stop_after(3, "run")
    with Run(Path(), "run", 0).lock():
        assert "Another process is writing" in lab.error(
            "fit", "--ckpt_path", lab.checkpoint("run")
        )
    assert lab.record("run")["status"] == "stopped"


@pytest.mark.parametrize("poisoned", ["loss", "gradient"])
def test_a_non_finite_step_stops_the_run_and_keeps_the_last_good_checkpoint(
    lab, during_step, poisoned
):
    def poison(module):
        if poisoned == "loss":
            module.model.norm.weight.data[0] = torch.nan
        else:
            module.model.norm.weight.register_hook(lambda grad: grad * torch.inf)

    during_step(5, poison)
    always = "--checkpoint.every_minutes=1e-9"
    assert "not finite at step 5" in lab.error("fit", "-c", "small.yaml", "--name=run", always)
    assert Checkpoint(lab.checkpoint("run")).step == 4
    assert all(weight.isfinite().all() for weight in zoo.load(lab.checkpoint("run")).parameters())


def test_an_overflow_that_the_loss_scaler_skips_is_no_failure(lab, during_step):
    during_step(2, lambda module: module.trainer.precision_plugin.scaler.update(2.0**22))
    lab.fit("run", "--trainer.precision=16-mixed")
    assert torch.load(lab.checkpoint("run"))["MixedPrecision"]["scale"] < 2**22
    assert lab.record("run")["status"] == "finished"


def test_a_full_disk_leaves_the_last_checkpoint_whole(lab, during_step):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    during_step(6, lambda module: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1])))
    try:
        message = lab.error("fit", "-c", "small.yaml", "--name=run", "--checkpoint.every_steps=4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot save" in message
    assert sorted(p.name for p in lab.checkpoint("run").parent.iterdir()) == [
        "last.ckpt",
        "step-4.ckpt",
    ]
    assert "from step 4" in lab.zoo("fit", "--ckpt_path", lab.checkpoint("run"))


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_runs_no_code(lab, install, stop_after, monkeypatch):
    install("marker", "open('ran', 'w').close()")
    monkeypatch.setenv("SECRET", "leaked")
    stop_after(3, "run")
    contents = torch.load(lab.checkpoint("run"))
    torch.save(contents | {"extra": Payload()}, "pickle.ckpt")
    assert "more than tensors" in lab.error("fit", "--ckpt_path", "pickle.ckpt")

    recipe, spec = contents["zoo"]["recipe"], {"class_path": "marker.Class"}
    recipe["trainer"] |= {
        "callbacks": [spec],
        "logger": spec,
        "strategy": "marker.Class",
        "profiler": "marker.Class",
    }
    recipe["name"] = "${oc.env:SECRET}"
    torch.save(contents, "named.ckpt")
    assert "trainer.callbacks names code" in lab.zoo("fit", "--ckpt_path", "named.ckpt")
    assert lab.logs("${oc.env:SECRET}").exists()
    for key, value in {
        "attention_args": {"kv_heads": spec},
        "routing": spec,
        "d_model": spec,
    }.items():
        torch.save(
            contents | {"zoo": contents["zoo"] | {"recipe": {"model": {key: value}}}}, "m.ckpt"
        )
        assert key in lab.error("fit", "--ckpt_path", "m.ckpt")
    assert not Path("ran").exists()


def test_unreadable_checkpoints_say_why(lab, stop_after):
    stop_after(3, "run")
    whole, contents = lab.checkpoint("run").read_bytes(), torch.load(lab.checkpoint("run"))
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    Path("empty.ckpt").touch()
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(contents | {"zoo": {"format": checkpoints.FORMAT + 1}}, "newer.ckpt")
    contents["zoo"]["architecture"]["attention"] = contents["zoo"]["recipe"]["model"][
        "attention"
    ] = "absent"
    torch.save(contents, "plugin.ckpt")
    reasons = {
        "cut": "truncated",
        "empty": "truncated",
        "foreign": "not a zoo",
        "newer": "Upgrade",
        "plugin": "install",
    }
    for stem, reason in reasons.items():
        assert reason in lab.error("fit", "--ckpt_path", f"{stem}.ckpt")
        with pytest.raises(zoo.ZooError, match=reason):
            zoo.load(f"{stem}.ckpt")


def test_twenty_kills_end_in_the_weights_of_an_unbroken_run(lab):
    args = "--config=small.yaml", "--trainer.max_steps=120", "--data.batch_size=2"
    requeued = *args, "--name=killed", "--ckpt_path=last"
    killer = Path(__file__).with_name("killer.py")
    struck = python(killer, 20, *requeued, "--checkpoint.every_minutes=1e-9").stdout
    assert int(struck) == 20
    lab.zoo("fit", *requeued)
    lab.zoo("fit", *args, "--name=unbroken")
    lab.assert_same_run("unbroken", "killed")
    assert board(lab.logs("killed"), "val/loss") == board(lab.logs("unbroken"), "val/loss")


def test_curves_stay_in_order_when_a_run_resumes_on_a_slower_clock(lab, stop_after):
    lab.fit("unbroken")
    stop_after(4, "moved")
    for number, file in enumerate(sorted(lab.logs("moved").glob("events.out.*"))):
        file.rename(file.with_name(f"events.out.tfevents.9999999999.{number}{file.suffix}"))
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("moved"))
    assert board(lab.logs("moved"), "train/loss") == board(lab.logs("unbroken"), "train/loss")


def test_compiled_and_eager_runs_resume_each_other(lab, stop_after):
    small = "--config=mlra2", "--model.routing={}", "--model.n_layers=1"
    lab.fit("eager", *small)
    for name, first, then in [
        ("compiled-first", "true", "false"),
        ("eager-first", "false", "true"),
    ]:
        stop_after(4, name, *small, f"--model.compile={first}")
        lab.zoo("fit", "--ckpt_path", lab.checkpoint(name), f"--model.compile={then}")
        assert lab.record(name)["compiled"] == (then == "true")
        lab.assert_same_run("eager", name, tolerance=1e-4)


def test_validating_with_a_tokenizer_trained_on_other_text_is_refused(lab):
    lab.fit("run", "--data.tokenizer=bpe:300")
    Path("other.txt").write_text(Path("text.txt").read_text().upper())
    message = lab.error("validate", "--ckpt_path", lab.checkpoint("run"), "--data.path=other.txt")
    assert "data.tokenizer is not the one" in message
