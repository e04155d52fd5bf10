"""Planning and taking a study's further scores, on one tiny run in this process."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import zoo
from tests.interop.test_harness import tasks as tasks
from tests.studies.test_sweep import pending, write
from zoo.errors import ZooError
from zoo.studies.judging import exams
from zoo.studies.sweeping import examining, folders, planning, study

ONE = "arms: [mha]\nseeds: 1\n"
OTHER_WEIGHTS = "training/format_2/checkpoints/whole/version_0/last.ckpt"


def test_a_finished_run_is_scored_once_and_not_trained_again(lab, tasks, monkeypatch):
    write(ONE)
    (task,) = pending()
    task()
    trained = task.run.record(), task.run.last.read_bytes()
    write(ONE + "lengths: [96]\ntasks: [{task: rolling.yaml, limit: 2}]")
    (task,) = pending()
    with monkeypatch.context() as patch:
        patch.setattr(examining, "_on_task", lambda *_: 1 / 0)
        task()
    assert "division by zero" in " ".join(zoo.compare("logs").notes)
    assert folders.outcome(study.load("s.yaml"), task.plan, False).failure == ""
    assert task.exams_left() == [task.plan.exams[1]]
    task()
    assert task.done()
    assert (task.run.record(), task.run.last.read_bytes()) == trained

    got = zoo.compare("logs").scores.set_index("metric")["score"]
    printed = lab.zoo("validate", "--ckpt_path", task.run.last, "--data.seq_len=96")
    assert f"{got['val_at_96/loss']:.6f}" in printed
    assert got["val_at_96/loss"] != got["val/loss"]
    printed = lab.zoo("eval", task.run.last, "--tasks", tasks[1], "--limit=2", "--device=cpu")
    assert f"{got['task/rolling/bits_per_byte']:.4f}" in printed
    kept = exams.read(task.run.logs, task.run.record(), task.plan.exams[1].key)
    assert kept["scores"]["task/rolling/examples"] == 2

    shutil.copy(Path(__file__).parents[1] / OTHER_WEIGHTS, task.run.last)
    write(ONE + "lengths: [96, 128]\nmetric: val_at_128/loss")
    (task,) = pending()
    assert folders.outcome(study.load("s.yaml"), task.plan, False) is None
    with pytest.raises(SystemExit):
        task()
    assert "does not hold the weights" in " ".join(zoo.compare("logs").notes)


def test_a_task_is_known_by_its_settings_and_examples(lab, tasks):
    def key(**options):
        return examining._described(exams.HarnessTask(tasks[0], **options)).key

    keys = [key(), key(limit=2)]
    assert key() == keys[0]
    Path(tasks[0]).write_text(Path(tasks[0]).read_text().replace("target: 0", "target: 1"))
    keys.append(key())
    Path("facts.jsonl").write_text(json.dumps({"question": "new", "choices": ["a", "b"]}))
    assert len({*keys, key()}) == 4


def test_a_group_is_shown_by_its_aggregate(lab, tasks, monkeypatch):
    from lm_eval.tasks import TaskManager

    from zoo.interop import harness

    group = {"group": "all", "task": ["choice"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("all.yaml").write_text(yaml.dump(group))
    manager = TaskManager(include_path=str(lab.folder), include_defaults=False)
    monkeypatch.setattr(harness, "_manager", lambda with_index: manager)
    found = examining._described(exams.HarnessTask("all"))
    assert found.higher_is_better == {"task/choice/acc": True, "task/all/acc": True}
    assert found.shown == ("task/all/acc",)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("lengths: [128, 128]", "different whole numbers"),
        ("lengths: [50000]", "lengths: 50000: the held-out set val/val has only"),
        ("lengths: [128]\nmetric: val_at_256/loss", "val_at_128/loss"),
        ("lengths: [128]\nfigures: {f: {kind: curves, y: val_at_128/loss}}", "have no curves"),
        ("figures: {f: {kind: rates}}", "needs the study's learning_rates"),
        ("tasks: [{task: choice.yaml, limt: 2}]", "limit"),
        ("tasks: [choice.yaml, {task: choice.yaml, limit: 1}]", "a name of its own"),
        ("tasks: [choice.yaml]\nmetric: task/choice/acc\nlearning_rates: [0.1]", "both choose"),
        ("tasks: [reversed.yaml]\nmetric: task/choice/acc", "higher_is_better"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(lab, tasks, text, said):
    reverse = {"metric_list": [{"metric": "acc", "higher_is_better": False}]}
    Path("reversed.yaml").write_text(
        yaml.dump(yaml.safe_load(Path(tasks[0]).read_text()) | reverse)
    )
    write(ONE + text)
    with pytest.raises(ZooError, match=said):
        planning.plan_runs(study.load("s.yaml"))


def test_a_run_of_no_steps_is_scored_as_it_was_validated(lab):
    lab.fit("start", "--trainer.max_steps=1")
    arm = {"model.init_from": str(lab.checkpoint("start")), "trainer.max_steps": 0}
    arm |= {"trainer.limit_val_batches": 1, "data.batch_size": 2}
    write(f"arms: {json.dumps({'start': arm})}\nlengths: [64]")
    (task,) = pending()
    task()
    got = zoo.compare("logs/s").scores.set_index("metric")["score"]
    assert got["val_at_64/loss"] == pytest.approx(got["val/loss"], abs=1e-6)
