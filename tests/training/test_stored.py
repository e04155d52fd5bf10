"""What releases stored. Each format's fixtures were written by the release that introduced it.

Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import ROOT
from tests.lightning.stock import assert_same_weights, fitted
from zoo.storage import history
from zoo.studies.sweeping import planning, study
from zoo.training import code, keys, recipes
from zoo.training.settings import recipe_parser

STORED = ROOT / "tests/training"
ONE = "--trainer.devices=1", "--trainer.strategy=auto"
HALFWAY = (
    "-c tiny.yaml -c muon -c mla -c hybrid --model.routing.block_size 4 --model.routing.top_k 2"
)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["format_1"])
def stored(lab, request):
    shutil.copytree(STORED / request.param, ".", dirs_exist_ok=True)
    return lab


every_format = pytest.mark.parametrize("stored", ["format_1", "format_2"], indirect=True)


def test_every_setting_says_what_runs_did_before_it_existed():
    oldest = json.loads((STORED / "format_1/logs/whole/version_0/run.json").read_text())["recipe"]
    known = dict(recipes.leaves(oldest)).keys() | history.BEFORE_IT_EXISTED.keys()
    scaling = {
        f"model.rope_scaling.{k}" for k in ("factor", "original_length", "low_turns", "high_turns")
    }
    assert recipe_parser().known - known == {"model.routing", *scaling}


def test_the_released_code_is_the_code_that_is_here():
    """If this fails, and every test of a stored run passes, run `python -m zoo.training.code`."""
    assert json.loads(code.RELEASED.read_text()) == code.built_in()
    listed, known = keys.LISTED.read_text().split(), recipe_parser().known
    assert {key for key in known.symmetric_difference(listed) if "trainer." not in key} == set()


def test_every_variant_trains_as_it_did_in_the_first_release(stored):
    wanted = json.loads(Path("losses.json").read_text())
    old = [f"--{k}={json.dumps(v)}" for k, v in history.BEFORE_IT_EXISTED.items()]
    old.append("--model.rope_scaling.factor=1")  # its other settings need one
    for index, (flags, loss) in enumerate(wanted["val/loss"].items()):
        stored.zoo("fit", *old, *wanted["flags"].split(), *flags.split(), f"--name=n{index}")
        assert stored.record(f"n{index}")["results"]["val/loss"] == pytest.approx(loss, abs=2e-5)


@every_format
@pytest.mark.parametrize("name", ["whole", "sharded"])
def test_a_finished_run_opens_and_trains_on(stored, name):
    path, loss = stored.checkpoint(name), stored.record(name)["results"]["val/loss"]
    printed = stored.zoo("validate", "--ckpt_path", path, *ONE)
    assert float(printed.split()[1]) == pytest.approx(loss, abs=1e-5)
    assert zoo.load(path).tokenizer.vocab_size in (256, 260)
    assert_same_weights(zoo.LanguageModel.load_from_checkpoint(path), zoo.load(path))
    stored.zoo("fit", "--ckpt_path", path, *ONE, "--trainer.max_steps=6")
    assert [step for step, _ in stored.curve(name, "val/loss", version=1)] == [2, 4, 6]


@every_format
@pytest.mark.parametrize("how", ["--ckpt_path checkpoints/halfway/version_0", "last"])
def test_a_run_stopped_halfway_ends_where_it_would_have(stored, how):
    requeued = f"{HALFWAY} --name halfway --ckpt_path last"
    assert "version_0, from step 6" in stored.zoo(
        "fit", *(requeued if how == "last" else how).split()
    )
    stored.assert_same_run("halfway", "unbroken", tolerance=2e-5)
    assert not stored.record("halfway")["changes"]


@every_format
def test_a_stock_trainer_resumes_it_too(stored):
    path, recipe = stored.checkpoint("halfway"), stored.record("halfway")["recipe"]
    model = zoo.LanguageModel(**recipe["model"])
    fitted(model, zoo.TextData(**recipe["data"]), path, max_steps=12, gradient_clip_val=1.0)
    assert_same_weights(model, zoo.load(stored.checkpoint("unbroken")), 1e-4)


def test_an_old_study_is_done_and_old_runs_rank_beside_new_ones(stored):
    assert "4 of 4 runs are done" in stored.zoo("sweep", "study.yaml")
    assert "4 of 6 runs are done" in stored.zoo("sweep", "study.yaml", "--seeds=3", "--jobs=1")
    assert stored.record("study/mha/seed-2")["recipe"]["data"]["split_rules"] == 1
    stored.zoo("fit", "-c", "tiny.yaml", "-c", "gqa", "--data.split_rules=1")
    arms = zoo.compare("logs/study", "logs/gqa").arms
    assert dict(zip(arms["arm"], arms["seeds"], strict=True)) == {"mha": 3, "mqa": 3, "gqa": 1}
    assert not arms["apart"].any()
    loaded = study.load("study.yaml")
    (trial, *_) = planning.plan_runs(loaded, [{"data.path": "text.txt"}])
    assert trial.recipe["data"]["split_rules"] == 2


def test_null_routing_in_an_old_record_means_what_it_meant_then(stored):
    file = stored.logs("whole") / "run.json"
    record = json.loads(file.read_text())
    record["recipe"]["model"] |= {"attention": "moba", "routing": None}
    file.write_text(json.dumps(record))
    assert stored.record("whole")["recipe"]["model"]["routing"]["top_k"] == 2
    assert stored.record("study/mha/seed-0")["recipe"]["model"]["routing"] is None


@pytest.mark.parametrize("stored", ["format_2"], indirect=True)
def test_a_stock_trainers_checkpoint_opens(stored):
    assert torch.load("stock.ckpt")["zoo"]["record"] is None
    stored.zoo("fit", "--ckpt_path=stock.ckpt", "--name=ours", "--trainer.accelerator=cpu")
    assert_same_weights(*(zoo.load(stored.checkpoint(n)) for n in ("ours", "unbroken")), 1e-4)
