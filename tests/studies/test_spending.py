import json
import os
import signal

import pytest

import zoo
from tests.helpers import ROOT
from tests.studies.simulated import write_run
from tests.studies.test_verdicts import drawn
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.reporting import figures
from zoo.training import machine, speed

SPEED = "perf/tokens_per_s"


def write_timed(folder, arm, seed, speeds, **fields):
    """A run of 1,000 steps of 32 tokens, with its speeds by step."""
    with (write_run(folder, arm, seed, 2.0, **fields) / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": n, SPEED: s}) + "\n" for n, s in speeds.items())


def test_seconds_follow_each_speed_and_ignore_an_old_runs_first_step(tmp_path):
    write_timed(tmp_path, "mha", 0, {1: 0.01, 500: 32, 750: 16})
    seconds = zoo.compare(tmp_path).curves.set_index("step")["seconds"]
    assert seconds.to_dict() == {1: 1, 250: 250, 500: 500, 750: 1000, 1000: 1500}


def test_flops_rise_faster_once_attention_is_full(tmp_path):
    hybrid = {"model.routing": {"block_size": 4, "top_k": 2, "full_after": 0.5}}
    write_run(tmp_path, "mha", 0, 2.0, hybrid, {"flops_per_token": 1, "dense_flops_per_token": 3})
    flops = [8000, 16_000, 40_000, 64_000]
    standings = zoo.compare(tmp_path)
    assert standings.curves["flops"].tolist() == flops
    assert standings.arms["flops"].item() == flops[-1]
    assert list(drawn(tmp_path, kind="curves", x="flops")["mha"].get_xdata()) == flops


def test_an_unfinished_run_has_not_yet_paid_for_full_attention(tmp_path):
    hybrid = {"model.routing": {"block_size": 4, "top_k": 2, "full_after": 0.5}}
    cost = {"flops_per_token": 1, "dense_flops_per_token": 3}
    metrics = write_run(tmp_path, "mha", 0, 2.0, hybrid, cost, status="stopped") / "metrics.jsonl"
    lines = metrics.read_text().splitlines(keepends=True)
    metrics.write_text("".join(line for line in lines if json.loads(line)["step"] <= 500))
    assert zoo.compare(tmp_path).arms["flops"].item() == 16_000


def overview(folder):
    *_, picture = figures.draw(compare(results.find([folder])), ["svg"])
    return picture.files["svg"].decode()


def test_a_curve_takes_its_seeds_mean_time_and_the_overview_what_helps(tmp_path):
    for arm in ("mha", "gqa"):
        write_timed(tmp_path, arm, 0, {1000: 32})
        write_timed(tmp_path, arm, 1, {1000: 16})
    line = drawn(tmp_path, kind="curves", x="seconds")["gqa"]
    assert list(line.get_xdata()) == [375, 750, 1125, 1500]
    svg = overview(tmp_path)
    assert ("Seconds of training" in svg, "FLOPs" in svg) == (True, False)
    write_run(tmp_path, "dear", 0, 2.0, cost={"flops_per_token": 1e9})  # and it logged no speed
    svg = overview(tmp_path)
    assert ("Seconds of training" in svg, "FLOPs" in svg) == (False, True)


@pytest.mark.parametrize(
    ("fields", "timed"),
    [({"device": "H100"}, 2), ({"devices": 2}, 2), ({"runs_per_gpu": 2}, 1), ({"moved": True}, 1)],
)
def test_unlike_seconds_never_share_an_axis(tmp_path, fields, timed):
    write_timed(tmp_path, "mha", 0, {1000: 32})
    write_timed(tmp_path, "gqa", 0, {1000: 64}, **fields)
    assert not drawn(tmp_path, kind="curves", x="seconds")
    known = zoo.compare(tmp_path).curves.dropna(subset="seconds")
    assert known["run"].nunique() == known["hardware"].nunique() == timed


def test_a_released_study_has_seconds():
    curves = zoo.compare(ROOT / "tests/training/format_1/logs/study").curves
    assert (curves["seconds"] > 0).all()


@pytest.mark.parametrize("moved", ["", "device", "shared"])
def test_a_resumed_run_counts_training_alone(lab, monkeypatch, moved):
    """On this clock a step takes a second, and compiling or validating a hundred."""
    clock, compiled = [0.0], set()
    step, validate = zoo.LanguageModel.training_step, zoo.LanguageModel.on_validation_epoch_end

    def training_step(module, batch):
        loss = step(module, batch)
        clock[0] += 1 if module.model.routed in compiled else 100
        compiled.add(module.model.routed)
        if module.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    def validated(module):
        clock[0] += 100
        validate(module)

    monkeypatch.setattr(speed, "now", lambda device: clock[0])
    monkeypatch.setattr(zoo.LanguageModel, "training_step", training_step)
    monkeypatch.setattr(zoo.LanguageModel, "on_validation_epoch_end", validated)
    with pytest.raises(SystemExit):
        lab.fit(
            "run",
            "--config=moba",
            "--model.routing.full_after=0.6",
            "--trainer.log_every_n_steps=2",
        )
    compiled.clear()
    if moved == "shared":
        record = lab.record("run") | {"runs_per_gpu": 2}
        (lab.logs("run") / "run.json").write_text(json.dumps(record))
    if moved == "device":
        monkeypatch.setattr(machine, "device_name", lambda device: "another")
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("run"))
    curves = zoo.compare("logs").curves
    assert curves["step"].tolist() == [2, 4, 6, 8, 10]
    assert curves["seconds"].dropna().tolist() == pytest.approx([] if moved else [2, 4, 6, 8, 10])
