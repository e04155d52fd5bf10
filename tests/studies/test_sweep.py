import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import zoo
from zoo.data.datamodule import TextData
from zoo.errors import ZooError
from zoo.storage.checkpoints import Checkpoint
from zoo.studies import executors, plan, study, sweep
from zoo.training import machine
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
    with sweep.claimed(
        loaded, plan.trials(loaded, *recipe_parser().split(flags)), keep_optimizer=True
    ) as tasks:
        return tasks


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


def test_a_result_is_reused_only_with_its_settings_data_and_source(lab, install, tmp_path):
    install("my_plugin", PLUGIN, mine="Mine")
    write("arms: {mha: mha, mine: {model.attention: mine}}\nseeds: 1")
    for task in pending():
        task()

    def left(*flags):
        return [task.trial.arm for task in pending(*flags)]

    assert left() == left("--data.num_workers=1") == []
    assert left("--optimizer.lr=0.02") == ["mha", "mine"]
    assert "2 of 2 runs have not started" in lab.zoo("compare", "logs")
    assert left() == []
    Path(sys.modules["my_plugin"].__file__).write_text(PLUGIN + "    honours_masks = True\n")
    machine.source_digest.cache_clear()
    assert left() == ["mine"]
    Path("text.txt").write_text(Path("text.txt").read_text() + "more")
    assert left() == ["mha", "mine"]


def test_a_failed_run_stops_no_other_and_shows_in_the_report_and_the_status(lab):
    write("arms: {bad: {optimizer.lr: 1e30}, good: gqa}\nseeds: 1")
    with pytest.raises(SystemExit) as stop:
        lab.zoo("sweep", "s.yaml")
    assert stop.value.code == 1
    assert [run["status"] for run in report()["runs"]] == ["failed", "finished"]
    assert "not finite" in Path("logs/s/report/report.html").read_text()


def test_a_search_scores_the_test_split_and_weights_outlive_the_optimiser(lab):
    write("arms: [gqa]\nseeds: 1\nlearning_rates: [1e-5, 1e-2]")
    assert "at the edge" in lab.zoo("sweep", "s.yaml", "--drop-optimizer")
    (arm,), last = report()["arms"], lab.checkpoint("s/gqa/lr=0.01/seed-0")
    assert (arm["metric"], arm["optimizer.lr"]) == ("test/loss", 1e-2)
    assert f"{arm['score']:.6f}" in lab.zoo("test", "--ckpt_path", last)
    assert not Checkpoint(last).resumable
    assert "optimizer_states" not in torch.load(last)
    assert zoo.load(last).architecture.attention == "gqa"
    assert not pending()


def test_submitit_runs_a_task(lab):
    write("arms: [gqa]\nseeds: 1")
    (task,) = pending()
    (job,) = executors.submit([task], Path("logs/s"), {"partition": "any"}, cluster="local")
    job.result()
    assert task.done()


def test_two_sweeps_do_not_share_a_folder(lab):
    write("arms: [gqa]")
    loaded = study.load("s.yaml")
    with sweep.claimed(loaded, plan.trials(loaded), keep_optimizer=True):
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
