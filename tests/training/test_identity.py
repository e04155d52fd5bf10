"""One identity decides what a sweep reuses, what `last` continues, and what is ranked together."""

import importlib
import inspect
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import ROOT, python
from zoo.lightning.module import LanguageModel
from zoo.storage.checkpoints import Checkpoint
from zoo.studies.judging import fairness, results
from zoo.training import code, identity, resolving
from zoo.training.experiment import Experiment

SHORT = "--trainer.max_steps=4"


def identity_of(*flags):
    return identity.of(
        Experiment(resolving.parse("fit", ["-c", "small.yaml", *flags]).recipe).facts
    )


def changed_by(*flags, before=()):
    return set(identity.between(identity_of(*before), identity_of(*before, *flags)))


def source_of(variant):
    return identity_of(f"--config={variant}")[identity.VARIANT]


def stop_at(monkeypatch, step):
    training_step = LanguageModel.training_step

    def signalled(self, batch):
        if self.global_step + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return training_step(self, batch)

    monkeypatch.setattr(LanguageModel, "training_step", signalled)


def test_spelling_and_what_only_watches_are_no_part_of_it(lab):
    shutil.copy("text.txt", "copy.md")
    watching = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks+=LearningRateMonitor"
    harmless = "--trainer.val_check_interval=5", "--trainer.strategy=ddp", "--trainer.devices=2"
    for path in ("./text.txt", f"{lab.folder}/text.txt", "copy.md"):
        assert not changed_by(f"--data.path={path}", *watching, *harmless)


def test_any_trainer_setting_that_can_change_the_result_is(lab):
    averaged = ("--trainer.callbacks+=EMAWeightAveraging",)
    assert "trainer.callbacks" in changed_by(*averaged)
    assert changed_by("--trainer.callbacks.decay=0.5", before=averaged) == {"trainer.callbacks"}
    assert changed_by("--trainer.val_check_interval=5", before=averaged)
    assert changed_by("--trainer.overfit_batches=1") == {"trainer.overfit_batches"}
    assert changed_by("--trainer.gradient_clip_algorithm=value")
    lab.fit("plain", SHORT)
    lab.fit("averaged", SHORT, "--config=mqa", *averaged)
    assert zoo.compare("logs").arms["apart"].str.contains("trainer.callbacks").sum() == 1


def test_starting_weights_count_by_their_values(lab):
    lab.fit("base", SHORT)
    lab.zoo("export", lab.checkpoint("base"), "exported")
    shutil.copy(lab.checkpoint("base"), "start.ckpt")
    start = ("--model.init_from=start.ckpt",)
    before = identity_of(*start)
    assert identity_of("--model.init_from=exported") == before
    lab.fit("first", SHORT, *start)
    lab.fit("other", SHORT, "--seed_everything=1")
    shutil.copy(lab.checkpoint("other"), "start.ckpt")
    assert set(identity.between(before, identity_of(*start))) == {identity.WEIGHTS}
    lab.fit("second", SHORT, *start, "--model.routing.top_k=2")
    apart = zoo.compare(lab.logs("first"), lab.logs("second")).arms["apart"]
    assert apart.str.contains("the starting weights").sum() == 1


def test_a_plugin_counts_by_the_code_that_it_uses(lab, install):
    site = lab.folder / "site-packages"
    imports = "from helper import WIDTH\nfrom zoo.attention.grouped import MQA\n"
    install("uses", f"{imports}class A(MQA):\n    pass\n", a="A")
    (site / "helper.py").write_text("WIDTH = 8\n")
    (site / "unused.py").write_text("WIDTH = 8\n")
    importlib.invalidate_caches()
    first = source_of("a")
    (site / "unused.py").write_text("WIDTH = 9\n")
    (site / "helper.py").write_text('"""Sizes."""\n\n# Of a head.\nWIDTH = (8)\n')
    (site / "uses.py").write_text((site / "uses.py").read_text().replace("pass", '"""Mine."""'))
    assert source_of("a") == first
    (site / "helper.py").write_text("WIDTH = 16\n")
    assert source_of("a") != first


EDITED = """
import json, zoo
from zoo.training import code, launch, resolving
mha, tpa = (code.facts(resolving.parse("fit", ["-c", n]).recipe) for n in ("mha", "tpa"))
print(json.dumps([mha["code"], mha["source"], tpa["source"]]))
zoo.fit("small.yaml", "mqa", {"trainer.max_steps": 4})
"""


def test_our_own_code_counts_too(lab):
    shutil.copytree(ROOT / "zoo", "zoo", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "recipes", "recipes")
    for file, addition in {
        "model/transformer.py": "# a comment",
        "model/decoding/generation.py": "UNUSED = 1",
        "attention/tpa.py": "RANK = 1",
        "model/optimizers.py": "Optimization.lr_at = lambda self, *_: self.lr",
    }.items():
        Path("zoo", file).write_text(f"{Path('zoo', file).read_text()}\n{addition}\n")
    shared, mha, tpa = json.loads(python("-c", EDITED).stdout.partition("\n")[0])
    assert [text.split()[::2] for text in (shared, tpa)] == [
        ["zoo.model.optimizers"],
        ["zoo.attention.tpa"],
    ]
    assert mha == "as released"
    lab.fit("gqa", SHORT)
    assert zoo.compare("logs").arms["apart"].str.contains("the shared code").sum() == 1


def test_last_finds_its_run_under_any_spelling_and_never_guesses(lab, monkeypatch):
    stop_at(monkeypatch, 3)
    with pytest.raises(SystemExit):
        lab.fit("job", "--ckpt_path=last")
    with monkeypatch.context() as patch:
        patch.setattr(code, "facts", lambda r, f=code.facts: f(r) | {"code": "edited"})
        refusal = lab.error("fit", "-c", "small.yaml", "--name=job", "--ckpt_path=last")
    assert "except that the shared code is edited" in refusal
    assert "from step 3" in lab.fit("job", "--ckpt_path=last", "--data.path=./text.txt")
    assert not lab.record("job")["changes"]


def test_extending_a_finished_run_leaves_it_as_it_was(lab):
    lab.fit("run")

    def files():
        kept = [*lab.logs("run").iterdir(), lab.checkpoint("run")]
        return {file: file.read_bytes() for file in kept}

    before, longer = (
        files(),
        ("fit", "--ckpt_path", lab.checkpoint("run"), "--trainer.max_steps=20"),
    )
    assert "not finite" in lab.error(*longer, "--optimizer.lr=1e30")
    assert "version_2, from step 10" in (printed := lab.zoo(*longer))
    assert "The learning rate jumps from 0.001 to 0.0058" in printed
    assert files() == before
    assert lab.curve("run", "val/loss", version=2)[:3] == lab.curve("run", "val/loss")


def test_a_checkpoint_is_scored_on_its_own_split_unless_other_text_is_named(lab):
    lab.fit("run", SHORT, "--data.cache_dir=cache")
    validate = "validate", "--ckpt_path", lab.checkpoint("run")
    own = lab.zoo(*validate)
    assert "may have been trained on" in lab.error(*validate, "--data.val_share=0.5")
    assert "optimizer.lr has no effect" in lab.error(*validate, "--optimizer.lr=1")
    Path("text.txt").write_text(Path("text.txt").read_text()[:50_000])
    assert lab.zoo(*validate) == lab.zoo(*validate, "--data.path=./text.txt") == own
    shutil.rmtree("cache")
    assert "may have been trained on" in lab.error(*validate)
    Path("other.txt").write_text("Other text, named as such. " * 20)
    assert lab.zoo(*validate, "--data.val=other.txt") != own


def test_routing_that_is_off_stays_off(lab, monkeypatch):
    assert zoo.Transformer(zoo.Architecture("moba")).routed
    assert not zoo.Transformer(zoo.Architecture("moba", routing=None)).routed
    lab.fit("hybrid", "--config=moba", "--config=hybrid")
    start = f"--model.init_from={lab.checkpoint('hybrid')}", "--data.path=text.txt", SHORT
    lab.zoo("fit", "--name=tuned", *start, "--data.seq_len=64", "--trainer.accelerator=cpu")
    assert lab.record("tuned")["label"] == "moba"
    assert not torch.load(lab.checkpoint("tuned"))["zoo"]["routed"]
    assert zoo.load(lab.checkpoint("hybrid"), routing=None).architecture.routing is None
    assert "another name" in lab.error(
        "fit", "-c", "small.yaml", "-c", "moba", "--model.routing=null"
    )
    lab.fit("named", SHORT, "--config=gqa", "--model.attention=moba")
    assert "top-3" in lab.record("named")["label"]

    timed = []
    monkeypatch.setattr(
        "zoo.model.measuring.timing.decoding_step",
        lambda model, *_: timed.append(model.routed) or [int],
    )
    zoo.compare(lab.logs("hybrid"), serving=True)
    assert timed == [False]


def test_a_plugins_package_and_data_files_count_and_nothing_is_run_to_find_them(lab, install):
    site = lab.folder / "site-packages"
    (site / "pack").mkdir()
    install("outer", "from pack.attn import A", a="A")
    (site / "pack/__init__.py").write_text("GAIN = 0")
    (site / "pack/gain.json").write_text("0")
    (site / "plot.py").write_text("open('ran', 'w').close()")
    (site / "pack/attn.py").write_text(
        "from zoo.attention.grouped import MQA\nclass A(MQA):\n    file = 'gain.json'\n"
        "try:\n    from ... import x\nexcept ImportError:\n    pass\n"
        "if __name__ == '__main__':\n    from plot import show\n"
    )
    seen = {source_of("a")}
    for name in ("__init__.py", "gain.json"):
        (site / "pack" / name).write_text("5")
        seen.add(source_of("a"))
    assert len(seen) == 3
    assert not Path("ran").exists()


def test_a_function_that_a_callback_names_counts_unless_callbacks_are_the_axis(lab, install):
    install("hooks", "def scale(*_): return 1")
    hook = "{class_path: LambdaCallback, init_args: {on_train_start: hooks.scale}}"
    before = identity_of("--trainer.callbacks", f"[{hook}]")
    Path("site-packages/hooks.py").write_text("def scale(*_): return 3")
    after = identity_of("--trainer.callbacks", f"[{hook}]")
    assert list(identity.between(before, after)) == [identity.NAMED]
    lab.fit("plain", SHORT)
    lab.fit("hooked", SHORT, "--trainer.callbacks", f"[{hook}]")
    one, other = (fairness.held_equal(r, ["trainer.callbacks"]) for r in results.find(["logs"]))
    assert one == other


def test_a_file_that_two_variants_use_must_be_the_same_in_both(lab, install):
    classes = "from zoo.attention.grouped import MQA\nclass A(MQA): pass\nclass B(MQA): pass\n"
    install("both", classes, a="A", b="B")
    for name in ("a", "gqa"):
        lab.fit(name, SHORT, f"--config={name}")
    Path("site-packages/both.py").write_text(f"{classes}MQA.edited = False")
    lab.fit("b", SHORT, "--config=b")
    arms = zoo.compare("logs").arms.set_index("arm")["apart"].to_dict()
    assert arms == {"a": "", "gqa": "", "b": "both changed between the runs"}


def test_zoo_fit_trains_the_code_that_is_on_the_disk(lab, install):
    plugin = "from zoo.attention.grouped import MQA\nclass A(MQA):\n    def __init__(self, site):\n"
    install("edited", f"{plugin}        super().__init__(site)", a="A")
    zoo.attention.variant("a")
    Path("site-packages/edited.py").write_text(
        f"{plugin}        raise __import__('zoo').ZooError('new')"
    )
    with pytest.raises(zoo.ZooError, match="new"):
        zoo.fit("small.yaml", "a")


def test_a_failure_stays_on_record_and_a_stopped_run_is_never_called_finished(lab, monkeypatch):
    saving = "--checkpoint.every_steps=1", "--optimizer.lr=1e30"
    assert "not finite" in lab.error("fit", "-c", "small.yaml", "--name=run", *saving)
    resume = "fit", "--ckpt_path", lab.checkpoint("run")
    step = Checkpoint(lab.checkpoint("run")).step
    assert "must be above" in lab.error(*resume, f"--trainer.max_steps={step}")
    failed = lab.record("run")
    with suppress(SystemExit):
        lab.zoo(*resume, "--optimizer.lr=1e-3")
    assert lab.record("run") == failed
    assert lab.record("run", 1)["changes"]


def test_weights_are_never_scored_on_what_they_were_trained_on(lab):
    text, start = Path("text.txt").read_text(), f"--model.init_from={lab.checkpoint('run')}"
    lab.fit("run", SHORT, "--data.val_share=0.1")
    own = f"{lab.record('run')['results']['val/loss']:.6f}"
    assert own in lab.zoo("validate", "-c", "small.yaml", start)
    Path("moved.txt").write_text(text[:50_000])
    for command in (
        ("validate", "--ckpt_path", lab.checkpoint("run")),
        ("validate", "-c", "small.yaml", start),
        ("fit", "-c", "small.yaml", start),
    ):
        assert "was trained on about 9" in lab.error(*command, "--data.path=moved.txt")
    Path("other.txt").write_text(inspect.getsource(inspect))
    assert "val/loss" in lab.zoo(
        "validate", "--ckpt_path", lab.checkpoint("run"), "--data.path=other.txt"
    )
