"""`zoo convert`, and runs and studies that start from a trained model."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import zoo
from tests.helpers import random_model
from zoo import interop
from zoo.data.tokenizer import restore_tokenizer
from zoo.interop import exported
from zoo.storage.saved import Saved
from zoo.studies.sweeping import planning, study
from zoo.studies.sweeping.folders import claimed
from zoo.training.experiment import Experiment
from zoo.training.resolving import resolve

DATA = {"path": "text.txt", "val": "held", "seq_len": 32, "batch_size": 4, "eval_tokens": 1024}
BASE = {"data": DATA, "trainer": {"precision": "32-true", "accelerator": "cpu"}}
QUICK = "--convert.tokens=512", "--convert.step_tokens=128"
START = "-c", "base.yaml", "--model.init_from=old"


@pytest.fixture
def lab(lab, monkeypatch):
    """With a trained model in `old`, and four held-out documents of unequal length."""
    monkeypatch.setattr("zoo.conversion.converting._SAMPLE_TOKENS", 512)
    sizes = {"d_model": 32, "n_heads": 4, "vocab_size": 256, "attention_args": {"kv_heads": 2}}
    model = random_model("gqa", **sizes)
    saved = Saved(model.architecture, model.state_dict().items, lambda: restore_tokenizer({}))
    exported.write(saved, Path("old"))
    Path("base.yaml").write_text(yaml.safe_dump(BASE))
    Path("held").mkdir()
    for number in range(4):
        text = Path(json.__file__).read_text()[1000 * number :][: 150 + 50 * number]
        Path("held", f"{number}.txt").write_text(text)
    return lab


def loss_of(lab, source):
    printed = lab.zoo("validate", "-c", "base.yaml", "--model.init_from", source)
    return float(printed.split()[1])


def test_a_converted_model_scores_trains_generates_and_exports(lab):
    printed = lab.zoo("convert", "old", "new", "-c", "base.yaml", "-c", "mla", *QUICK)
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines() if line.strip()}
    assert float(rows["before"][0]) == pytest.approx(loss_of(lab, "old"), abs=1e-4)
    assert float(rows["after"][0]) == pytest.approx(loss_of(lab, "new"), abs=1e-4)
    assert (rows["before"][1], rows["after"][1]) == ("128", "80")  # 2 layers × 32 or 20, in bf16

    model = zoo.load("new")
    assert len(model.generate([[1, 2, 3]], 4, temperature=0)[0]) == 4
    more = "--model.init_from=new", "--model.teacher=old", "--trainer.max_steps=2"
    lab.zoo("fit", "-c", "base.yaml", *more)
    assert lab.record("mla")["status"] == "finished"

    transformers = pytest.importorskip("transformers")
    lab.zoo("export", "new", "theirs", "--format", "transformers")
    theirs, tokens = transformers.AutoModelForCausalLM.from_pretrained("theirs"), torch.arange(30)
    logits = theirs(tokens[None]).logits
    torch.testing.assert_close(logits, model(tokens[None]), atol=1e-4, rtol=0)


def test_a_latent_without_its_norm_has_no_family_in_transformers(lab):
    args = {"model.attention_args.norm_latents": False, "convert.tokens": 0}
    zoo.convert("old", "new", BASE, "mla", args)
    assert "norm_latents" in lab.error("export", "new", "theirs", "--format", "transformers")


def test_the_same_seed_converts_alike_and_held_out_text_plays_no_part(lab):
    def weights(folder, **more):
        zoo.convert("old", folder, BASE, "mqa", {"convert.tokens": 64}, more)
        return dict(interop.read(folder).weights())

    first = weights("first")
    Path("held/0.txt").write_text("Something else altogether. " * 9)
    torch.testing.assert_close(weights("second"), first, atol=0, rtol=0)
    name = "blocks.0.attention.k.weight"
    assert not torch.equal(weights("third", seed_everything=1)[name], first[name])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("old new", "has this design already"),
        ("old old -c mla", "already exists"),
        ("old text.txt/new -c mla", "Cannot write"),
        ("--config mla old new", "SOURCE and OUT first"),
        ("old new -c mla --model.d_model=64", "changes only the attention"),
        ("old new -c mla --model.n_layers=3", "changes only the attention"),
        ("old new -c mla --convert.keep_layers=2", "changes 2 layers"),
        ("old new -c mla --convert.tokens=-1", "at least 0"),
        ("old new -c moba --model.routing.full_after=0.5", "nothing here trains"),
        ("old new -c dsa --convert.tokens=0", "nothing here would train"),
        ("old new -c mla --data.tokenizer=bpe:300", "tokenizer"),
        ("old new -c mla --data.val=null --data.val_share=0", "no text to validate on"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_any_weights_are_read(lab, flags, message):
    Path("old/model.safetensors").unlink()
    source, out, *rest = flags.split()
    assert message in lab.error("convert", source, out, "-c", "base.yaml", *rest)
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "flags", ["-c mla", "-c mqa", "--model.sink=true", "--model.conv=4", "--model.layers=[gdn,gqa]"]
)
def test_another_design_points_to_conversion_before_any_weights_are_read(lab, flags):
    Path("old/model.safetensors").unlink()
    assert "zoo convert" in lab.error("fit", *START, *flags.split())


def test_so_do_loading_and_the_module(lab):
    with pytest.raises(zoo.ZooError, match="zoo convert"):
        zoo.load("old", attention_args={"kv_heads": 1})
    with pytest.raises(zoo.ZooError, match="zoo convert"):
        zoo.LanguageModel(init_from="old", sink=True).configure_model()


def test_a_run_of_no_steps_records_what_convert_reports(lab):
    design = {"model.attention": "mqa", "convert": {"tokens": 64, "keep_layers": 1}}
    report = zoo.convert("old", "new", BASE, design)
    run = zoo.fit(BASE, design, {"model.init_from": "old", "trainer.max_steps": 0})
    record = run.record()
    assert (record["status"], record["step"]) == ("finished", 0)
    assert run.results["val/loss"] == pytest.approx(report.after.loss, abs=1e-5)
    assert run.curves["val/loss"].to_dict() == {0: run.results["val/loss"]}
    assert record["cost"]["cache_per_token"] == 32 + 16
    assert [path.name for path in run.checkpoints.parent.glob("[!.]*")] == ["version_0"]
    torch.testing.assert_close(zoo.load(run.last).state_dict(), zoo.load("new").state_dict())

    nats, tokens = torch.tensor(run.results["loss_by_document"]).T
    assert sorted(tokens.tolist()) in [
        sorted(151 + 50 * n - (n == first) for n in range(4)) for first in range(4)
    ]
    assert nats.sum() / tokens.sum() == pytest.approx(report.after.loss, abs=1e-5)


def test_a_run_that_converts_resumes_without_its_source(lab):
    design = "-c", "gdn", *QUICK, "--convert.keep_layers=1", "--checkpoint.every_steps=2"
    lab.zoo("fit", *START, *design, "--trainer.max_steps=4", "--name=whole")
    Path("old").rename("gone")
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("whole", stem="step-2"), "--name=resumed")
    whole, resumed = (zoo.load(lab.checkpoint(name)) for name in ("whole", "resumed"))
    assert sorted(whole.architecture.variants) == ["gdn", "gqa"]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_conversion_cannot_change_on_resuming_nor_a_run_of_no_steps_go_on(lab):
    design = "-c", "mla", *QUICK, "--convert.keep_layers=1", "--checkpoint.every_steps=1"
    lab.zoo("fit", *START, *design, "--trainer.max_steps=2", "--name=a")
    for flag in "--model.attention_args.kv_rank=8", "--convert.tokens=9":
        resumed = "--ckpt_path", lab.checkpoint("a", stem="step-1")
        assert "cannot become" in lab.error("fit", *resumed, flag)
    lab.zoo("fit", *START, "--trainer.max_steps=0", "--name=b")
    more = "--ckpt_path", lab.checkpoint("b"), "--trainer.max_steps=4"
    assert "as model.init_from" in lab.error("fit", *more)


def test_settings_reach_the_layers_of_a_stored_pattern(lab):
    def layers(source, *given):
        recipe = resolve("fit", [BASE, {"model.init_from": source}, *given]).recipe
        return Experiment(recipe).sized(256).all_layers()

    start = {"convert.tokens": 0}
    zoo.convert("old", "mixed", BASE, "mla", start, {"convert.keep_layers": 1})
    assert all(layer.routing for layer in layers("mixed", {"model.routing.top_k": 1}))
    narrower = layers("mixed", start, {"model.attention_args.kv_rank": 8, "model.sink": True})
    assert {(x.attention, x.attention_args.get("kv_rank"), x.site.sink) for x in narrower} == {
        ("mla", 8, True),
        ("gqa", None, True),
    }
    zoo.convert("old", "local", BASE, start, {"model.layers": [{"rope": False}, {"window": 8}]})
    for window in 16, None:
        windows = [layer.site.window for layer in layers("local", {"model.window": window})]
        assert windows == [None, window]
    zoo.convert("old", "pinned", BASE, start, {"model.layers": [{"rope": False}] * 2})
    with pytest.raises(zoo.ZooError, match="reaches no layer"):
        layers("pinned", {"model.rope": True})

    base = [BASE, {"model.init_from": "local", "trainer.max_steps": 0}]
    Path("idea.yaml").write_text(yaml.safe_dump({"base": base, "arms": {"a": {}}, "control": 4}))
    control = Experiment(planning.plan_runs(study.load("idea.yaml"), dry=True)[1].recipe).sized(256)
    found = [(x.site.rope, x.site.window, x.routing.top_k) for x in control.all_layers()]
    assert found == [(False, None, 1), (True, None, 1)]


def test_copies_of_a_document_count_once(lab):
    texts = [Path("held", f"{n % 2}.txt").read_text() for n in range(6)]
    Path("copies.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    given = {"model.init_from": "old", "trainer.max_steps": 0, "data.val": "copies.jsonl"}
    assert len(zoo.fit(BASE, given).results["loss_by_document"]) == 2


def test_no_random_router_is_scored(lab):
    assert "nothing here would train" in lab.error("fit", *START, "-c=dsa", "--trainer.max_steps=0")
    zoo.convert("old", "sparse", BASE, "dsa", {"convert.tokens": 64})
    other = "--model.routing.router_args.heads=2", "--convert.tokens=0"
    assert "nothing here" in lab.error("convert", "sparse", "new", "-c", "base.yaml", *other)
    assert "above 0" in lab.error("fit", "-c", "small.yaml", "--trainer.max_steps=0")


@pytest.mark.parametrize("scale", ["cpu", "gpu"])
def test_the_bundled_study_gives_its_arms_equal_reads_and_the_stated_caches(lab, scale):
    """On a stand-in with SmolLM2's heads, and no weights."""
    config = json.loads(Path("old/config.json").read_text())
    config["architecture"] |= {"d_model": 576, "n_heads": 9, "head_dim": 64, "n_layers": 9}
    config["architecture"]["attention_args"] = {"kv_heads": 3}
    Path("old/config.json").write_text(json.dumps(config))
    loaded = study.load("retrofit", scale, seeds=1)
    trials = planning.plan_runs(loaded, [{"model.init_from": "old"}], dry=True)
    cache = {t.arm: t.cost.cache_per_token / 9 for t in trials if t.group == "cache"}
    assert cache["original"] == 384
    assert all(size == int(arm.split("-")[1]) for arm, size in cache.items() if arm[:2] == "ml")
    fitted = [t for t in trials if t.recipe["convert"]["tokens"]]
    assert {t.arm for t in trials} - {t.arm for t in fitted} == {"original", "block-local"}
    shares = [t.cost.attended_share for t in fitted if t.group == "reads"]
    assert shares == pytest.approx([0.22] * 4, abs=0.005)


def swept(arms, seeds):
    base = [BASE, {"model.init_from": "old", "trainer.max_steps": 0}]
    Path("idea.yaml").write_text(yaml.safe_dump({"base": base, "arms": arms}, sort_keys=False))
    loaded = study.load("idea.yaml", seeds=seeds)
    with claimed(loaded, planning.plan_runs(loaded), keep_optimizer=True) as (tasks, _):
        for task in tasks:
            task.finish()
    return zoo.compare("logs"), len(tasks)


def test_a_study_runs_what_is_not_random_once_and_pairs_its_documents(lab):
    arms = {"original": {}, "window": {"model.window": 4}}
    standings, ran = swept(arms, seeds=3)
    window = standings.arms.set_index("arm").loc["window"]
    assert ran == 2
    assert 0 < window["margin"] < float("inf")
    notes = " ".join(standings.notes)
    assert "4 paired documents, as nothing in these runs is random" in notes
    assert "favours designs like it" in notes
    assert "Learning rates" not in notes

    arms["mqa"] = ["mqa", {"convert.tokens": 64}]
    standings, ran = swept(arms, seeds=1)
    assert (ran, standings.arms.set_index("arm").loc["mqa", "verdict"]) == (1, "no interval")
    standings, ran = swept(arms, seeds=2)
    table = standings.arms.set_index("arm")
    assert (ran, table["seeds"].to_dict()) == (1, {"original": 1, "window": 1, "mqa": 2})
    assert table.loc["mqa", "margin"] > 0
    assert standings.write().exists()
