import pickle
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

import zoo
from tests.lightning.stock import SHAPE, Points, assert_same_weights, data, fitted, module, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Everywhere(Checkpoint):
    """Saves wherever ModelCheckpoint could, in the middle of a step too."""

    def __init__(self):
        self.files = []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.files.append(f"at-{len(self.files)}.ckpt")
            trainer.save_checkpoint(self.files[-1], weights_only=False)

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def saved(model=None, path="run.ckpt", weights_only=False, **options):
    fit = trainer(**{"max_steps": 4} | options)
    fit.fit(model := model or module(), data())
    fit.save_checkpoint(path, weights_only=weights_only)
    return model


@pytest.mark.parametrize(
    ("options", "batch_size"),
    [
        ({"max_epochs": 2}, 18),
        ({"max_steps": 5, "val_check_interval": 2, "check_val_every_n_epoch": None}, 18),
        ({"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}, 12),
        ({"max_steps": 4, "accumulate_grad_batches": 2}, 12),
    ],
    ids=["epochs", "steps", "accumulated-epochs", "accumulated-steps"],
)
def test_a_fit_resumes_bit_for_bit_from_anywhere(options, batch_size):
    def fit(path=None, **more):
        model = module({"name": "muon"}, routing={"block_size": 4, "top_k": 2, "full_after": 0.7})
        points, text = Points(), data(batch_size=batch_size)
        fitted(model, text, path, logger=points, log_every_n_steps=2, **options, **more)
        return model, points.curve("train/loss")

    unbroken, curve = fit(callbacks=[everywhere := Everywhere()])
    assert len(everywhere.files) > 8
    for file in everywhere.files:
        resumed, rest = fit(file)
        assert_same_weights(unbroken, resumed)
        step = torch.load(file)["global_step"]
        assert rest == [point for point in curve if point[0] > step]
        assert not resumed.model.routed


def test_an_epoch_that_lightning_would_skip_is_refused_with_what_works():
    stop = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda fit, *_: setattr(fit, "should_stop", fit.global_step == 2)
    )
    fitted(max_epochs=2, callbacks=[stop, ModelCheckpoint(".", "early")])
    with pytest.raises(zoo.ZooError, match="Give max_steps=10 in place of max_epochs"):
        fitted(ckpt_path="early.ckpt", max_epochs=2)
    assert_same_weights(fitted(ckpt_path="early.ckpt", max_steps=10), fitted(max_epochs=2))


def test_weight_averaging_resumes():
    keep = ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    unbroken = fitted(max_steps=7, callbacks=[EMAWeightAveraging(decay=0.5), keep])
    resumed = fitted(
        ckpt_path="step=3.ckpt", max_steps=7, callbacks=[EMAWeightAveraging(decay=0.5)]
    )
    assert_same_weights(unbroken, resumed)


def test_every_reader_reads_every_writer(lab):
    keep = ModelCheckpoint(".", "{step}", every_n_train_steps=5, save_top_k=-1)
    stock = fitted(max_steps=10, callbacks=[keep])
    lab.zoo("fit", "--ckpt_path", "step=5.ckpt", "--name=ours", "--trainer.accelerator=cpu")
    assert_same_weights(stock, zoo.load(lab.checkpoint("ours")))
    assert_same_weights(stock, zoo.load("step=10.ckpt"))
    assert f"{stock.latest['val/loss']:.6f}" in lab.zoo("validate", "--ckpt_path", "step=10.ckpt")

    lab.fit("run", "--config=muon", "--checkpoint.every_steps=5", "--data.tokenizer=bpe:300")
    loaded = zoo.LanguageModel.load_from_checkpoint(middle := lab.checkpoint("run", stem="step-5"))
    assert_same_weights(loaded, zoo.load(middle))
    text = zoo.TextData("text.txt", seq_len=64, batch_size=6)
    fitted(loaded, text, middle, max_steps=10, gradient_clip_val=1.0)
    assert_same_weights(loaded, zoo.load(lab.checkpoint("run")))


def test_weights_alone_load_and_do_not_resume(lab):
    model = saved(weights_only=True)
    assert_same_weights(model, zoo.load("run.ckpt"))
    assert_same_weights(model, zoo.LanguageModel.load_from_checkpoint("run.ckpt"))
    with pytest.raises(zoo.ZooError, match="only weights"):
        fitted(ckpt_path="run.ckpt", max_steps=9)
    best = "{class_path: ModelCheckpoint, init_args: {dirpath: best, save_weights_only: true}}"
    lab.fit("run", "--trainer.callbacks", f"[{best}]")
    (kept,) = Path("best").iterdir()
    assert_same_weights(zoo.load(kept), zoo.load(lab.checkpoint("run")))
    assert f"{lab.record('run')['results']['val/loss']:.6f}" in lab.zoo(
        "validate", "--ckpt_path", kept
    )


def test_loading_takes_new_settings_and_refuses_another_shape():
    saved(module(routing={"block_size": 4, "top_k": 2}))
    load = zoo.LanguageModel.load_from_checkpoint
    routing = load("run.ckpt", routing={"top_k": 1}).model.architecture.routing
    assert (routing.block_size, routing.top_k) == (4, 1)
    assert not load("run.ckpt", routing=None).model.routed
    assert load("run.ckpt", optimizer={"lr": 0.5}).optimization.warmup == 2
    with pytest.raises(zoo.ZooError, match="rope_base"):
        load("run.ckpt", rope_base=5.0)


def test_on_resuming_a_setting_takes_effect_or_is_refused():
    saved(module({"name": "muon", "final_lr": 1}))
    changed = zoo.LanguageModel(**SHAPE, optimizer={"lr": 0.5, "weight_decay": 0})
    fitted(changed, ckpt_path="run.ckpt", max_steps=5)
    assert changed.latest["train/lr"] == 0.5
    assert changed.trainer.optimizers[0].param_groups[0]["weight_decay"] == 0
    assert changed.hparams["optimizer"]["name"] == "muon"
    for model, text, message in [
        (module({"name": "adamw"}), data(), "optimizer.name"),
        (module(rope_base=5.0), data(), "rope_base"),
        (module(seed=1), data(), "seed_everything"),
        (module(), data(batch_size=6), "batch_size"),
        (module(), data(path="text.txt"), "the tokens differ"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            fitted(model, text, "run.ckpt", max_steps=5)


def test_a_stock_trainer_saves_atomically(monkeypatch):
    model = saved()
    whole = Path("run.ckpt").read_bytes()

    def cut_short(contents, file):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", cut_short)
    with pytest.raises(zoo.ZooError, match="Cannot save"):
        model.trainer.save_checkpoint("run.ckpt")
    assert Path("run.ckpt").read_bytes() == whole


def cli(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["main.py", *args])
    return LightningCLI(zoo.LanguageModel, zoo.TextData)


def test_a_stock_lightning_cli(monkeypatch, install):
    text = "--data.path=short.txt --data.val=val.txt --data.test=val.txt --data.seq_len=16"
    text = *text.split(), "--data.batch_size=12", "--trainer.accelerator=cpu"
    model = *(f"--model.{k}={v}" for k, v in SHAPE.items()), "--model.routing.block_size=4"
    model += ("--model.attention_args.kv_heads=1",)
    rate = "--model.optimizer.lr=1e-2", "--model.optimizer.warmup=2"
    first = cli(monkeypatch, "fit", *text, *model, *rate, "--trainer.max_epochs=1")
    assert_same_weights(first.model, fitted(module(routing={"block_size": 4}), max_steps=5))
    path = first.trainer.checkpoint_callback.best_model_path
    scored = cli(monkeypatch, "validate", *text, f"--ckpt_path={path}")
    assert scored.model.latest["val/loss"] == first.model.latest["val/loss"]
    again = "--config=lightning_logs/version_0/config.yaml", f"--ckpt_path={path}"
    resumed = cli(monkeypatch, "fit", *again, "--trainer.max_epochs=2", "--model.optimizer.lr=0.5")
    assert resumed.model.latest["train/lr"] == pytest.approx(0.05)
    tuned = cli(monkeypatch, "validate", *text, f"--model.init_from={path}")
    assert tuned.model.latest["val/loss"] == first.model.latest["val/loss"]

    contents = torch.load(path, weights_only=True)
    assert "lightning.pytorch.cli" not in repr(contents)
    install("marker", "open('ran', 'w').close()")
    contents["hyper_parameters"] |= {"_instantiator": "marker.run", "_class_path": "marker.Class"}
    torch.save(contents, "named.ckpt")
    assert_same_weights(first.model, zoo.LanguageModel.load_from_checkpoint("named.ckpt"))
    assert not Path("ran").exists()


def test_a_subclass_loads_with_its_own_arguments():
    class Mine(zoo.LanguageModel):
        def __init__(self, extra=0, **settings):
            super().__init__(**settings)

    saved(Mine(extra=3, **SHAPE))
    assert Mine.load_from_checkpoint("run.ckpt").hparams["extra"] == 3


@pytest.mark.parametrize("warmup", [2, 0.2])
def test_a_finished_run_with_a_cooldown_is_extended_from_before_its_decay(lab, warmup):
    stable = "--config=wsd", "--trainer.log_every_n_steps=1"
    lab.fit("run", *stable, f"--optimizer.warmup={warmup}")
    lab.fit("long", *stable, "--optimizer.warmup=2", "--trainer.max_steps=20")
    assert [lr for _, lr in lab.curve("run", "train/lr")] == pytest.approx(
        [0.005, *[0.01] * 7, 0.0055, 0.001]
    )
    printed = lab.zoo("fit", "--ckpt_path", lab.checkpoint("run"), "--trainer.max_steps=20")
    assert "version_1, from step 8" in printed
    assert_same_weights(zoo.load(lab.checkpoint("run", 1)), zoo.load(lab.checkpoint("long")))
    for tag in ("train/lr", "train/loss", "val/loss"):
        assert lab.curve("run", tag, version=1) == lab.curve("long", tag)
    lab.zoo("fit", "--config", lab.logs("run", 1) / "config.yaml", "--name=repeated")
    assert_same_weights(zoo.load(lab.checkpoint("repeated")), zoo.load(lab.checkpoint("long")))
    assert not lab.record("run", 1)["changes"]
    lab.checkpoint("run", stem="step-8").unlink()
    refusal = lab.error("fit", "--ckpt_path", lab.checkpoint("run"), "--trainer.max_steps=20")
    assert "differs after step 8" in refusal


def test_a_hybrid_is_extended_from_before_its_switch_and_by_any_number_of_steps(lab):
    hybrid = (
        "--config=wsd",
        "--optimizer.warmup=2",
        "--config=moba",
        "--model.routing.full_after=0.4",
    )
    lab.fit("run", *hybrid)
    lab.fit("long", *hybrid, "--trainer.max_steps=20")
    for version, steps in enumerate((11, 20)):
        longer = "--ckpt_path", lab.checkpoint("run", version), f"--trainer.max_steps={steps}"
        assert "from step 4" in lab.zoo("fit", *longer)
    assert_same_weights(zoo.load(lab.checkpoint("run", 2)), zoo.load(lab.checkpoint("long")))


def test_a_checkpoint_from_the_middle_of_an_update_is_never_resumed():
    class Failing(Points):
        def log_metrics(self, metrics, step):
            raise ConnectionError

    rescue = L.pytorch.callbacks.OnExceptionCheckpoint(".")
    with pytest.raises(ConnectionError):
        fitted(max_steps=6, log_every_n_steps=3, logger=Failing(), callbacks=[rescue])
    with pytest.raises(zoo.ZooError, match="only weights"):
        fitted(max_steps=6, ckpt_path=rescue.ckpt_path)


def test_a_checkpoint_is_scored_as_it_was_trained():
    good = saved(module(routing={"block_size": 4, "top_k": 2, "full_after": 0.5}))
    model = module({"lr": 1e30}, routing={"block_size": 4, "top_k": 2})
    with pytest.raises(zoo.ZooError, match="not finite"):
        fitted(model, max_steps=9)
    assert trainer().validate(model, data(), "run.ckpt") == trainer().validate(good, data())


def test_checkpoints_tell_what_the_finders_found():
    finder, text = L.pytorch.callbacks.BatchSizeFinder(max_trials=2), data(batch_size=2, seed=5)
    fit = trainer(max_steps=2, callbacks=[finder])
    fit.fit(module(), text)
    fit.save_checkpoint("run.ckpt")
    assert torch.load("run.ckpt")["zoo"]["order"]["batch_size"] == text.batch_size > 2
    assert zoo.TextData.load_from_checkpoint("run.ckpt").seed == 5
    finder = L.pytorch.callbacks.LearningRateFinder(
        1e-4, num_training_steps=15, early_stop_threshold=None
    )
    model = fitted(max_steps=4, callbacks=[finder])
    assert_same_weights(
        model, fitted(module({"lr": model.hparams["optimizer"]["lr"]}), max_steps=4)
    )


def test_a_module_with_init_from_can_be_sent_to_other_processes():
    model = saved()
    sent = pickle.loads(pickle.dumps(zoo.LanguageModel(init_from="run.ckpt")))
    sent.configure_model()
    assert_same_weights(model, sent)
