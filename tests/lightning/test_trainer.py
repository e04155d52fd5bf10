import math
import re
import runpy
import sys
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner

import zoo
from tests.helpers import ROOT
from tests.lightning.stock import (
    OPTIMIZER,
    SHAPE,
    Points,
    assert_same_weights,
    data,
    fitted,
    module,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_example_gives_the_losses_of_zoo_fit(monkeypatch):
    script = ROOT / "examples/lightning_trainer.py"
    assert len(script.read_text().splitlines()) <= 21
    monkeypatch.setattr(sys, "argv", [str(script), "text.txt"])
    monkeypatch.setenv("PL_TRAINER_ACCELERATOR", "cpu")
    names = runpy.run_path(str(script))
    run = zoo.fit(
        {"model": {"attention": "mla", "d_model": 64, "n_layers": 2}, "optimizer.lr": 3e-3},
        {"data": {"path": Path("text.txt"), "seq_len": 128, "eval_tokens": 8192}},
        {"trainer": {"max_steps": 100, "val_check_interval": 25, "log_every_n_steps": 50}},
        {"trainer.precision": "32-true", "trainer.accelerator": "cpu"},
    )
    for tag in ("train/loss", "val/loss", "train/grad_norm"):
        assert names["module"].latest[tag] == run.results[tag]
    assert_same_weights(names["module"], zoo.load(run.last))


def test_validating_after_a_fit_scores_the_trained_weights():
    model, text, fit = module(), data(), trainer(max_epochs=3)
    fit.fit(model, text)
    during = fit.callback_metrics["val/loss"].item()
    assert fit.validate(model, text)[0]["val/loss"] == during < math.log(256) - 1
    assert fit.test(model, text)[0]["test/loss"] == during
    batches = list(data().val_dataloader()[0])
    tokens, targets = (torch.cat([b[key] for b in batches]) for key in ("tokens", "targets"))
    loss = torch.nn.functional.cross_entropy(model(tokens).mT, targets)
    assert loss.item() == pytest.approx(during, abs=1e-5)
    torch.testing.assert_close(fit.predict(model, iter([tokens]))[0], model(tokens))
    assert len(model.model.generate([model.model.tokenizer.encode("def")], 3, stop=[])[0]) == 3


@pytest.mark.parametrize("micro", [None, 2])
@pytest.mark.parametrize("length", [{"max_steps": 10}, {"max_epochs": 2}])
def test_batches_of_12_and_of_3_by_4_give_the_same_run(length, micro):
    whole, parts, options = Points(), Points(), {"log_every_n_steps": 2, "gradient_clip_val": 1}
    one = fitted(logger=whole, max_steps=10, **options)
    text = data(batch_size=3, micro_batch_size=micro)
    other = fitted(text=text, logger=parts, accumulate_grad_batches=4, **length, **options)
    assert_same_weights(one, other, 1e-5)
    for tag in ("train/loss", "train/lr", "train/tokens", "train/grad_norm", "val/loss"):
        assert len(whole.curve(tag)) > 1
        torch.testing.assert_close(parts.curve(tag), whole.curve(tag), atol=1e-5, rtol=0)
    assert [rate for _, rate in parts.curve("train/lr")][::4] == pytest.approx([1e-2, 1e-3])


def test_an_epoch_that_is_cut_short_still_ends_with_a_whole_step():
    cut = {"accumulate_grad_batches": 4, "limit_train_batches": 6, "max_epochs": 3}
    assert_same_weights(fitted(text=data(batch_size=3), **cut), fitted(max_steps=6), 1e-5)


def test_the_seed_is_lightnings_unless_given():
    L.seed_everything(3)
    seeded = fitted(max_steps=2)
    L.seed_everything(4)
    assert_same_weights(seeded, fitted(module(seed=3), data(seed=3), max_steps=2))
    for other in (fitted(module(seed=3), max_steps=2), fitted(text=data(seed=3), max_steps=2)):
        assert not other.model.norm.weight.equal(seeded.model.norm.weight)


def test_loggers_get_the_losses_and_the_settings():
    csv, board = CSVLogger("csv"), TensorBoardLogger("board")
    fitted(logger=[csv, board], max_epochs=2, log_every_n_steps=4)
    lines = pd.read_csv(f"{csv.log_dir}/metrics.csv")
    assert lines.dropna(subset="train/loss")["step"].tolist() == [4, 8, 10]
    assert lines.dropna(subset="val/loss")["step"].tolist() == [5, 10]
    assert (board.hparams["ffn_dim"], board.hparams["seq_len"]) == (48, 16)


@pytest.mark.parametrize(("monitor", "mode"), [("train/loss", "max"), ("val/accuracy", "max")])
def test_early_stopping_watches_any_score(monitor, mode):
    stop = callbacks.EarlyStopping(monitor, mode=mode, min_delta=9, patience=1)
    fit = trainer(max_steps=20, val_check_interval=2, limit_val_batches=1, callbacks=[stop])
    fit.fit(module(), zoo.TextData("probe:recall:2", seq_len=16))
    assert fit.global_step == 4


def test_weight_averaging_averages_the_weights():
    history = []
    note = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, model, *__: history.append(model.model.norm.weight.clone())
    )
    keep = callbacks.ModelCheckpoint("averaged", "mean")
    model = fitted(max_epochs=2, callbacks=[note, callbacks.WeightAveraging(), keep])
    torch.testing.assert_close(model.model.norm.weight, torch.stack(history).mean(0))
    assert_same_weights(model, zoo.load("averaged/mean.ckpt"))

    history.clear()
    model = fitted(max_epochs=4, callbacks=[note, callbacks.StochasticWeightAveraging(1e-2, 3)])
    torch.testing.assert_close(model.model.norm.weight, (history[9] + history[14]) / 2)


def test_fast_dev_run_barebones_and_overfit_batches():
    for options in ({}, {"accumulate_grad_batches": 4}):
        assert math.isfinite(fitted(fast_dev_run=True, **options).latest["val/loss"])
    bare = L.Trainer(barebones=True, max_steps=3, accelerator="cpu")
    bare.fit(model := module(), data())
    assert_same_weights(model, fitted(max_steps=3))
    seen = []
    note = callbacks.LambdaCallback(
        on_train_batch_start=lambda _, __, batch, ___: seen.append(batch["tokens"])
    )
    fitted(overfit_batches=2, max_epochs=3, callbacks=[note])
    assert torch.cat(seen).equal(torch.cat(seen[:2] * 3))
    assert not seen[0].equal(seen[1])


def test_the_tuner_finds_a_rate_and_leaves_the_run_as_it_would_have_been():
    model, text, fit = module(), data(), trainer(max_steps=6)
    found = Tuner(fit).lr_find(model, text, min_lr=1e-4, num_training=15, early_stop_threshold=None)
    assert model.lr == found.suggestion() != OPTIMIZER["lr"]
    fit.fit(model, text)
    assert_same_weights(model, fitted(module({"lr": model.lr}), max_steps=6))


def test_a_subclass_may_add_weights_and_override_empty_hooks():
    class Mine(zoo.LanguageModel):
        def __init__(self):
            super().__init__(**SHAPE, optimizer=OPTIMIZER)
            self.extra = torch.nn.Parameter(torch.ones(3))

        def on_train_start(self):
            pass

        def on_train_batch_start(self, *_):
            pass

        def training_step(self, batch):
            return super().training_step(batch) + self.extra.square().sum()

    class OwnStep(zoo.LanguageModel):
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch["tokens"]).mT, batch["targets"])

    plain, mine = fitted(max_steps=6, gradient_clip_val=-1), fitted(Mine(), max_steps=6)
    assert_same_weights(plain, mine)
    assert mine.extra.max() < 0.99
    assert_same_weights(plain, fitted(OwnStep(**SHAPE, optimizer=OPTIMIZER), max_steps=6), 1e-4)


def test_a_limit_scores_the_same_text_at_any_micro_batch_size():
    model, limited = fitted(max_steps=2), trainer(limit_val_batches=1)
    whole, parts = (limited.validate(model, data(micro_batch_size=n))[0] for n in (None, 5))
    assert parts == pytest.approx(whole)
    with pytest.raises(zoo.ZooError, match="own loaders"):
        limited.validate(model, data(seq_len=8).val_dataloader())


def test_early_stopping_finishes_a_run_and_a_time_limit_pauses_it(lab):
    stop = "{class_path: EarlyStopping, init_args: {monitor: val/loss, min_delta: 9, patience: 1}}"
    requeued = "--trainer.callbacks", f"[{stop}]", "--ckpt_path=last"
    lab.fit("early", *requeued)
    assert "already finished" in lab.fit("early", *requeued)
    assert (lab.record("early")["status"], lab.record("early")["step"]) == ("finished", 8)
    timed = "--trainer.max_time={milliseconds: 200}", "--trainer.max_steps=1e6", "--ckpt_path=last"
    lab.fit("timed", *timed)
    first = lab.record("timed")
    lab.fit("timed", *timed)
    assert first["status"] == "stopped"
    assert lab.record("timed")["step"] > first["step"]


def test_clipping_by_value():
    grads = []
    note = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, model, *__: grads.append(model.model.embedding.weight.grad)
    )
    fitted(max_steps=1, gradient_clip_val=1e-4, gradient_clip_algorithm="value", callbacks=[note])
    assert grads[0].abs().max().item() == pytest.approx(1e-4)


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_precision_does_not_reach_the_metrics(lab, precision):
    long = "--data.seq_len=1024", "--data.batch_size=2", "--data.micro_batch_size=1"
    many = *long, "--data.eval_tokens=4096", "--trainer.max_steps=4", "--config=moba"
    lab.fit("wide", *many)
    lab.fit("other", *many, f"--trainer.precision={precision}")
    wide, other = (lab.record(name)["results"] for name in ("wide", "other"))
    for tag in ("train/loss", "val/loss", "val/bits_per_byte", "train/grad_norm"):
        assert other[tag] == pytest.approx(wide[tag], rel=0.02)
        assert other[tag] != torch.tensor(other[tag]).bfloat16().item()
    assert other["train/tokens"] == 8192


def test_init_from_brings_its_shape_routing_and_tokenizer(lab):
    lab.fit("hybrid", "--config=moba", "--config=hybrid", "--data.tokenizer=bpe:300")
    source = lab.checkpoint("hybrid")
    model = zoo.LanguageModel(init_from=source)
    (scores,) = trainer().validate(model, zoo.TextData("text.txt", seq_len=64, eval_tokens=320))
    assert scores["val/loss"] == pytest.approx(lab.record("hybrid")["results"]["val/loss"])
    assert model.model.architecture.routing is None
    with pytest.raises(zoo.ZooError, match=r"model\.d_model is 64, but model\.init_from has 32"):
        fitted(zoo.LanguageModel(init_from=source, d_model=64), max_steps=1)


def test_zoo_fit_takes_the_trainers_own_ways_to_count(lab):
    short = "--data.path=short.txt --data.val=val.txt --data.test_share=0 --data.seq_len=16"
    steps = "--data.batch_size=12 --data.micro_batch_size=3 --trainer.val_check_interval=5"
    lab.fit("steps", *short.split(), *steps.split())
    epochs = "--trainer.max_epochs=2 --trainer.check_val_every_n_epoch=1 --data.batch_size=3"
    more = "--trainer.accumulate_grad_batches=4 --trainer.num_sanity_val_steps=2"
    lab.fit("epochs", *short.split(), *epochs.split(), *more.split())
    lab.assert_same_run("steps", "epochs")
    assert "apart" not in lab.zoo("compare", "logs")
    lab.fit("overfit", "--trainer.overfit_batches=1")
    assert lab.curve("overfit", "train/loss")[-1] < lab.curve("steps", "train/loss")[-1]
    assert "step 1/1" in lab.fit("trial", "--trainer.fast_dev_run=true")
    assert not lab.logs("trial").exists()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: fitted(max_epochs=-1), "Set max_steps or max_epochs"),
        (lambda: fitted(callbacks=[callbacks.GradientAccumulationScheduler({1: 2})]), "tokens in"),
        (lambda: trainer(max_steps=1).fit(module(), data().train_dataloader()), "zoo.TextData"),
        (lambda: module()(torch.zeros(1, 1, dtype=torch.long)), "takes its vocabulary"),
        (lambda: trainer().test(module(), data(test=None, test_share=0)), "no text to test on"),
        (lambda: fitted(module(vocab_size=100), max_steps=1), "the tokenizer has 256"),
        (lambda: fitted(module(routing={"top_k": 9}), max_steps=1), "keeps every block"),
        (lambda: fitted(callbacks=[callbacks.BackboneFinetuning()]), "rates of their own"),
        (lambda: zoo.LanguageModel(optimizer="muon"), "takes a dict"),
        (lambda: module({"lr": "1e-3"}), "wrong type"),
        (lambda: module(routing=True), "routing takes settings"),
        (lambda: module(d_modle=3), "Did you mean 'd_model'"),
        (lambda: module(routing={"topk": 3}), "Did you mean 'top_k'"),
        (lambda: module({"learning_rate": 3}), "optimizer.learning_rate is not a setting"),
        (lambda: module({"name": "sgd"}), "adamw or muon"),
        (lambda: fitted(module({"lr": 1e30}), max_steps=9), "not finite"),
        (lambda: zoo.fit({"model": SHAPE, "trainer.callbacks": [L.Callback()]}), "class_path"),
    ],
)
def test_what_cannot_be_right_is_refused(act, message):
    with pytest.raises(zoo.ZooError, match=re.escape(message)):
        act()
