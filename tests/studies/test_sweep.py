import importlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import python
from zoo.data.datamodule import TextData
from zoo.errors import ZooError
from zoo.storage.checkpoints import Checkpoint
from zoo.studies.sweeping import folders, local, planning, study
from zoo.training import code
from zoo.training.settings import recipe_parser

PLUGIN = """
from zoo.attention.grouped import MQA

class Mine(MQA):
    pass
"""


def write(text):
    Path("s.yaml").write_text(f"base: small.yaml\n{text}")


def report(root="."):
    return json.loads(Path(root, "logs/s/report/report.json").read_text())


def pending(*flags):
    loaded = study.load("s.yaml")
    plans = planning.plan_runs(loaded, *recipe_parser().split(flags))
    with folders.claimed(loaded, plans, keep_optimizer=True) as (workers, _):
        return workers


def test_a_sweep_killed_halfway_finishes_with_the_same_table(lab):
    write("arms: [mha, mqa]\nseeds: 2")
    args = ["sweep", "s.yaml", "--jobs=1", "--trainer.max_steps=24", "--checkpoint.every_steps=4"]
    lab.zoo(*args, "--trainer.default_root_dir=whole")
    with subprocess.Popen([sys.executable, "-m", "zoo", *args], start_new_session=True) as process:
        while process.poll() is None and not lab.checkpoint("s/mha/seed-1").exists():
            time.sleep(0.002)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert lab.record("s/mha/seed-1")["status"] == "running"
    assert "2 of 4 runs are done" in lab.zoo(*args)
    assert ", from step" in (lab.logs("s/mha/seed-1") / "output.txt").read_text()

    def table(root):
        return [{k: v for k, v in a.items() if "per_s" not in k} for a in report(root)["arms"]]

    assert table(".") == table("whole")
    assert [arm["seeds"] for arm in table(".")] == [2, 2]
    assert {arm["arm"]: arm["cache_per_device"] for arm in table(".")} == {"mha": 32, "mqa": 32}
    assert [arm["cache_bytes_per_device"] for arm in table(".")] == [64, 64]


def test_a_result_is_reused_only_with_its_settings_data_and_source(lab, install, tmp_path):
    install("my_plugin", PLUGIN, mine="Mine")
    write("arms: {mha: mha, mine: {model.attention: mine}}\nseeds: 1")
    for worker in pending():
        worker()

    def left(*flags):
        return [worker.plan.arm for worker in pending(*flags)]

    assert left() == left("--data.num_workers=1") == []
    assert left("--optimizer.lr=0.02") == ["mha", "mine"]
    assert left() == []
    Path(sys.modules["my_plugin"].__file__).write_text(PLUGIN + "    honours_masks = True\n")
    with pytest.raises(ZooError, match="changed since it was imported"):
        left()
    importlib.reload(sys.modules["my_plugin"])
    assert left() == ["mine"]
    Path("text.txt").write_text(Path("text.txt").read_text() + "more")
    assert left() == ["mha", "mine"]


def test_a_failed_run_stops_no_other_and_shows_in_the_report_and_the_status(lab):
    write("arms: {bad: {optimizer.lr: 1e30}, good: gqa}\naxes: [optimizer.lr]\nseeds: 1")
    with pytest.raises(SystemExit) as stop:
        lab.zoo("sweep", "s.yaml")
    assert stop.value.code == 1
    assert [run["status"] for run in report()["runs"]] == ["failed", "finished"]
    assert "not finite" in Path("logs/s/report/report.html").read_text()


def test_a_search_scores_the_test_split_and_weights_outlive_the_optimiser(lab):
    write("arms: [gqa]\nseeds: 1\nlearning_rates: [1e-5, 1e-2]\nmax_runs: 2")
    assert "at the edge" in lab.zoo("sweep", "s.yaml", "--drop-optimizer")
    (arm,), last = report()["arms"], lab.checkpoint("s/gqa/lr=0.01/seed-0")
    assert (arm["metric"], arm["optimizer.lr"]) == ("test/loss", 1e-2)
    assert f"{arm['score']:.6f}" in lab.zoo("test", "--ckpt_path", last)
    assert not Checkpoint(last).resumable
    assert "optimizer_states" not in torch.load(last)
    assert zoo.load(last).architecture.attention == "gqa"
    assert not pending()


def test_two_sweeps_do_not_share_a_folder(lab):
    write("arms: [gqa]")
    loaded = study.load("s.yaml")
    with folders.claimed(loaded, planning.plan_runs(loaded), keep_optimizer=True):
        assert "Another sweep" in lab.error("sweep", "s.yaml")


def test_loss_by_position_can_keep_to_single_documents(lab):
    lines = (json.dumps({"text": f"{n} " * (5 + n)}) for n in range(60))
    Path("val.jsonl").write_text("\n".join(lines))

    def windows(seq_len, within):
        data = TextData("text.txt", seq_len=seq_len, val="val.jsonl", eval_within=within)
        return [row for batch in data.val_dataloader()[0] for row in batch["tokens"][:1].tolist()]

    assert any(255 in row for row in windows(32, None))
    assert {255 in row for row in windows(32, "document")} == {False}
    with pytest.raises(ZooError, match="inside one document"):
        windows(512, "document")


SCRIPT = """
import zoo
results = zoo.sweep("s.yaml", {"trainer.max_steps": 4}, seeds=2)
print(sorted(results.arms["arm"]), len(results.runs), results.curves["val/loss"].count())
"""


def test_a_script_can_sweep_without_guarding_its_main(lab):
    write("arms: [mha, mqa]")
    Path("script.py").write_text(SCRIPT)
    assert python("script.py").stdout.endswith("['mha', 'mqa'] 4 4\n")
    assert Path("logs/s/report/report.html").exists()


def test_stale_runs_are_named_and_can_be_kept(lab, monkeypatch):
    write("arms: [mha]\nseeds: 1")
    for worker in pending():
        worker()
    write("arms: [mha, mqa]\nseeds: 1")
    assert zoo.sweep("s.yaml", dry_run=True)["state"].tolist() == ["done", "to do"]
    assert not pending("--data.path=./text.txt")[1:]
    monkeypatch.setattr(code, "facts", lambda r, f=code.facts: f(r) | {"code": "edited"})
    listed = lab.zoo("sweep", "s.yaml", "--dry-run")
    assert "1 stale, as the shared code is edited, not as released." in listed

    def in_this_process(workers, *_):
        for worker in workers:
            worker()
            yield worker

    monkeypatch.setattr(local, "run_here", in_this_process)
    kept = zoo.sweep("s.yaml", keep_stale=True)
    assert "1 of 2 runs are done" in lab.capsys.readouterr().out
    assert not kept.arms["apart"].any()
    assert "Kept although out of date: mha/seed-0: the shared code" in " ".join(kept.notes)
    printed = " ".join(lab.zoo("sweep", "s.yaml").split())
    assert "new versions start" in printed
    assert "mha/seed-0: the shared code is edited" in printed
    assert [run["run"] for run in report()["runs"]] == [
        "mha/seed-0/version_1",
        "mqa/seed-0/version_0",
    ]
    assert "Kept" not in str(report()["notes"])
    other = zoo.sweep("s.yaml", {"optimizer.lr": 0.5}, keep_stale=True, dry_run=True)
    assert other["state"].tolist() == ["stale", "stale"]


def test_adding_a_rate_leaves_the_report_alone_too(lab):
    write("arms: [mha]\nseeds: 1\nlearning_rates: [1e-3]")
    for worker in pending():
        worker()
    before = zoo.compare("logs").arms
    write("arms: [mha]\nseeds: 1\nlearning_rates: [1e-3, 2e-3]")
    assert len(pending()) == len(before) == 1
    assert zoo.compare("logs").arms.equals(before)


def test_dropping_a_seed_that_diverged_gives_no_verdict(lab):
    write("arms: [mha, mqa]\nseeds: 2")
    for worker in pending():
        worker()
    (lab.logs("s/mqa/seed-1") / "error.txt").write_text("The loss was not finite at step 3.")
    write("arms: [mha, mqa]\nseeds: 1")
    assert not pending()
    assert zoo.compare("logs").arms["verdict"].tolist() == ["baseline", "failed"]


def test_a_changed_sweep_leaves_the_report_alone_until_its_runs_have_ended(lab):
    write("arms: [mha, mqa]\nseeds: 1")
    for worker in pending():
        worker()
    before = zoo.compare("logs").arms
    pending("--optimizer.lr=0.03")
    first, second = pending("--optimizer.lr=0.02")
    first()
    meanwhile = zoo.compare("logs")
    assert meanwhile.arms.equals(before)
    assert "Of its present 2 runs, 1 have ended" in " ".join(meanwhile.notes)
    second()
    assert zoo.compare("logs").arms["optimizer.lr"].tolist() == [0.02, 0.02]


def test_an_option_in_the_base_reaches_every_arm_that_takes_it(lab):
    arms = "arms: {gqa: gqa, gta: gta, mha: mha, own: [gta, {model.attention_args.kv_heads: 4}]}"
    Path("s.yaml").write_text(f"base: [small.yaml, {{model.attention_args.kv_heads: 2}}]\n{arms}")
    plans = planning.plan_runs(study.load("s.yaml", seeds=1), dry=True)
    options = {t.arm: t.recipe["model"]["attention_args"].get("kv_heads") for t in plans}
    assert options == {"gqa": 2, "gta": 2, "mha": None, "own": 4}
    Path("s.yaml").write_text(f"base: [small.yaml, {{model.attention_args.kv_head: 2}}]\n{arms}")
    assert "no arm takes the option model.attention_args.kv_head" in lab.error("sweep", "s.yaml")


def test_arms_are_never_ranked_on_different_held_out_text(lab):
    Path("lower.txt").write_text(Path("text.txt").read_text().lower())
    Path("val.txt").write_text("Held out from both. " * 30)
    write("grid: {data.path: [text.txt, lower.txt]}\nseeds: 1")
    for flags, apart in [((), 1), (("--data.val=val.txt", "--data.test_share=0"), 0)]:
        for worker in pending("--trainer.max_steps=4", *flags):
            worker()
        assert zoo.compare("logs").arms["apart"].str.contains("held-out text").sum() == apart


def alive_in_session(leader):
    stats = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats.append(file.read_text().rpartition(")")[2].split())
    return [stat for stat in stats if int(stat[3]) == leader and stat[0] != "Z"]


@contextmanager
def sweeping(*flags):
    write("arms: [mha]\nseeds: 1")
    command = [sys.executable, "-m", "zoo", "sweep", "s.yaml", "--trainer.max_steps=1e6", *flags]
    with Path("printed.txt").open("w") as out:
        job = subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True)
    try:
        yield job
        job.wait(60)
        deadline = time.monotonic() + 60
        while alive_in_session(job.pid):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_sweep_leaves_no_rank_training(lab):
    with sweeping("--trainer.devices=2") as job:
        while job.poll() is None and not lab.curve("s/mha/seed-0", "train/loss"):
            time.sleep(0.05)
        job.kill()
    assert lab.record("s/mha/seed-0")["status"] == "stopped"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_while_the_workers_import_ends_in_one_line(lab):
    with sweeping() as job:
        while job.poll() is None and "runs are done" not in Path("printed.txt").read_text():
            time.sleep(0.05)
        time.sleep(0.7)
        os.killpg(job.pid, signal.SIGINT)
    assert job.returncode == 130
    assert Path("printed.txt").read_text().endswith("The same command goes on from here.\n")
