import importlib.metadata
import json
import math
import os
import shutil

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import zoo
from tests.helpers import ROUTABLE, every_design, every_variant, random_model
from zoo.data.datamodule import TextData
from zoo.lightning.module import LanguageModel


@every_variant
def test_every_variant_learns_and_its_checkpoint_loads(lab, name):
    lab.fit("run", "--config", name, "--trainer.max_steps", 12)
    losses = [loss for _, loss in lab.curve("run", "val/loss")]
    assert losses[-1] < losses[0] - 0.3 < math.log(256)

    assert torch.load(lab.checkpoint("run"), weights_only=True)["zoo"]["format"] == 2
    model = zoo.load(lab.checkpoint("run"))
    assert model.tokenizer.decode(model.tokenizer.encode("é")) == "é"
    batch = next(
        iter(TextData("text.txt", seq_len=64, batch_size=6, eval_tokens=320).val_dataloader()[0])
    )
    loss = torch.nn.functional.cross_entropy(model(batch["tokens"]).mT, batch["targets"])
    assert loss.item() == pytest.approx(losses[-1], abs=1e-5)


def test_a_run_records_itself_and_never_overwrites_another(lab):
    printed = lab.fit("run", "--optimizer.warmup", "${model.n_layers}")
    assert "kernel   torch (not triton" in printed
    first = lab.checkpoint("run").read_bytes()
    record = lab.record("run")
    assert (record["status"], record["step"], record["precision"]) == ("finished", 10, "32-true")
    assert record["versions"]["torch"] == importlib.metadata.version("torch")
    assert record["data"]["fingerprint"] == TextData("text.txt").fingerprint
    assert record["kernels"]["full"]["name"] == "torch"
    assert yaml.safe_load((lab.logs("run") / "config.yaml").read_text())["optimizer"]["warmup"] == 2
    assert [step for step, _ in lab.curve("run", "val/loss")] == [4, 8, 10]

    lab.zoo("fit", "--config", lab.logs("run") / "config.yaml", "--name", "again")
    lab.assert_same_run("run", "again")
    shutil.rmtree("logs")
    lab.fit("run", "--seed_everything", 1)
    assert lab.checkpoint("run").read_bytes() == first
    assert lab.checkpoint("run", 1).exists()


def test_the_metrics_agree_with_each_other(lab):
    lab.fit("run")
    results = lab.record("run")["results"]
    loss = results["val/loss"]
    assert results["val/perplexity"] == pytest.approx(math.exp(loss))
    assert results["val/bits_per_byte"] == pytest.approx(loss / math.log(2), rel=0.01)
    assert sum(results["loss_by_position"]) / 64 == pytest.approx(loss, rel=0.01)
    assert f"{loss:.6f}" in lab.zoo("validate", "--ckpt_path", lab.checkpoint("run"))
    assert "test/loss" in lab.zoo("test", "--ckpt_path", lab.checkpoint("run"))
    assert [path.name for path in lab.logs("run").parent.iterdir()] == ["version_0"]


def test_tensorboard_has_curves_and_one_table_for_all_variants(lab):
    columns = []
    for name in ("mla", "moba"):
        lab.fit(name, "--config", name)
        events = EventAccumulator(str(lab.logs(name))).Reload()
        table = events.PluginTagToContent("hparams")
        experiment = metadata.parse_experiment_plugin_data(table[metadata.EXPERIMENT_TAG])
        row = metadata.parse_session_start_info_plugin_data(table[metadata.SESSION_START_INFO_TAG])
        assert {info.name for info in experiment.hparam_infos} == set(row.hparams)
        assert len(experiment.metric_infos) == 5
        assert all(events.Scalars(info.name.tag) for info in experiment.metric_infos)
        assert [point.step for point in events.Scalars("val/loss_by_position")] == list(range(64))
        columns.append(set(row.hparams))
    assert columns[0] == columns[1]
    assert row.hparams["attention"].string_value == "moba, top-3 of 16-blocks"


def test_a_run_without_validation_lists_no_metric_that_it_lacks(lab):
    lab.fit("run", "--data.val_share=0")
    table = EventAccumulator(str(lab.logs("run"))).Reload().PluginTagToContent("hparams")
    assert set(table) == {metadata.SESSION_START_INFO_TAG}


@pytest.mark.parametrize(("micro", "passes"), [(2, [2] * 4), (3, [3, 3, 2])])
def test_accumulation_changes_only_memory(lab, monkeypatch, micro, passes):
    lab.fit("whole", "--data.batch_size=8")
    rows, forward = [], zoo.Transformer.forward

    def counting(self, tokens, *args, **kwargs):
        if torch.is_grad_enabled():
            rows.append(len(tokens))
        return forward(self, tokens, *args, **kwargs)

    monkeypatch.setattr(zoo.Transformer, "forward", counting)
    lab.fit("parts", "--data.batch_size=8", "--data.micro_batch_size", micro)
    lab.assert_same_run("whole", "parts", tolerance=1e-5)
    assert rows == passes * 10


def test_variants_see_the_same_tokens_in_the_same_order(lab, monkeypatch):
    seen, step = [], LanguageModel.training_step

    def recording(self, batch):
        seen.append(batch["tokens"])
        return step(self, batch)

    monkeypatch.setattr(LanguageModel, "training_step", recording)
    for args in (["--config", "tpa"], ["--config", "eg_mla"], ["--seed_everything", 1]):
        lab.fit("run", *args)
    tpa, eg_mla, other_seed = torch.stack(seen).chunk(3)
    assert torch.equal(tpa, eg_mla)
    assert not torch.equal(tpa, other_seed)


@pytest.mark.parametrize(
    "args",
    [
        ["--config", "muon", "--config", "mlra2"],
        ["--trainer.precision", "bf16-mixed", "--config", "eg_mla", "--model.routing", "{}"],
        ["--trainer.precision", "16-mixed", "--data.micro_batch_size", 3, "--config", "muon"],
        [
            "--model.output_gate",
            "true",
            "--model.tie_embeddings",
            "false",
            "--model.recompute",
            "true",
        ],
    ],
    ids=["muon", "bf16", "float16", "gated"],
)
def test_other_ways_to_train_learn_too(lab, args):
    lab.fit("run", *args, "--optimizer.lr", 0.01)
    assert lab.curve("run", "val/loss")[-1][1] < 4.2


def test_clipping_takes_effect(lab):
    lab.fit("clipped", "--trainer.gradient_clip_val", 1e-10)  # far below Adam's epsilon
    assert lab.curve("clipped", "val/loss")[-1][1] > 5.4


def test_hybrid_training_ends_with_full_attention(lab):
    sparse = ["--model.routing", "{block_size: 8, top_k: 1}", "--trainer.log_every_n_steps", 1]
    lab.fit("routed", *sparse)
    lab.fit("hybrid", *sparse, "--config", "hybrid")
    routed, hybrid = (lab.curve(name, "train/loss") for name in ("routed", "hybrid"))
    assert routed[:9] == hybrid[:9]
    assert routed[9] != hybrid[9]
    assert zoo.load(lab.checkpoint("routed")).routed
    assert not zoo.load(lab.checkpoint("hybrid")).routed


@pytest.mark.parametrize("configs", ["--config=moba", "--config=moba --config=hybrid"])
def test_scoring_at_another_length_keeps_the_models_routing(lab, configs):
    lab.fit("run", *configs.split(), "--model.routing.top_k=1")
    longer = "--data.seq_len=1024", "--data.eval_tokens=1024"
    printed = lab.zoo("validate", "--ckpt_path", lab.checkpoint("run").parent, *longer)
    (batch,) = TextData("text.txt", seq_len=1024, eval_tokens=1024).val_dataloader()[0]
    total = zoo.load(lab.checkpoint("run"))(batch["tokens"], targets=batch["targets"]).total
    assert float(printed.split()[1]) == pytest.approx(total.item() / 1024, abs=5e-6)


@every_design
def test_the_datamodule_keeps_documents_apart(lab, name, routing):
    ids = torch.arange(18, dtype=torch.int16).index_fill(0, torch.tensor([4, 15, 16]), 255)
    (lab.folder / "shard.bin").write_bytes(ids.numpy().tobytes())
    whole = {"val_share": 0, "test_share": 0}
    data = TextData("shard.bin", seq_len=17, batch_size=1, mask_documents=True, **whole)
    batch = next(iter(data.train_dataloader()))
    model = random_model(name, vocab_size=256, routing=routing)
    separate = torch.cat([model(part) for part in batch["tokens"].split([5, 11, 1], dim=1)], dim=1)
    torch.testing.assert_close(model(batch["tokens"], batch["positions"]), separate)


def test_masking_reaches_training(lab):
    (lab.folder / "short.jsonl").write_text(
        "\n".join(json.dumps({"text": f"{n**3}"}) for n in range(900))
    )
    for masked in ("true", "false"):
        lab.fit(masked, "--data.path", "short.jsonl", "--data.mask_documents", masked)
    assert lab.curve("true", "train/loss") != lab.curve("false", "train/loss")


def test_named_validation_sets_and_none_at_all(lab):
    (lab.folder / "a.txt").write_text("def parse(self): return self.args\n" * 3)
    (lab.folder / "b.txt").write_text("Ünïcode ≠ ASCII\n" * 30)
    lab.fit("named", "--data.val", "{code: a.txt, prose: b.txt}")
    results = lab.record("named")["results"]
    assert results["val/code/loss"] < results["val/loss"] < results["val/prose/loss"]
    lab.fit("none", "--data.val_share", 0)
    assert not lab.curve("none", "val/loss")


def test_a_name_stays_text(lab):
    lab.fit("$HOME [red]é")
    assert list(lab.logs("$HOME [red]é").glob("events.*"))
    assert lab.checkpoint("$HOME [red]é").is_file()


def test_lightnings_monitors_log_to_the_runs_board(lab):
    lab.fit(
        "run", "--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks+=DeviceStatsMonitor"
    )
    assert lab.curve("run", "lr-AdamW/pg1")


def test_lightnings_callbacks_work_and_their_checkpoints_load(lab):
    lab.fit(
        "run",
        *("--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.monitor=val/loss"),
        *("--trainer.callbacks.dirpath", "best", "--trainer.callbacks.filename", "model"),
    )
    torch.testing.assert_close(
        zoo.load("best/model.ckpt").state_dict(), zoo.load(lab.checkpoint("run")).state_dict()
    )


@pytest.mark.interpreter
@pytest.mark.parametrize("variant", ["gta", "moba"])
def test_triton_follows_torch(lab, variant):
    small = "--data.batch_size=1 --data.eval_tokens=64 --model.n_layers=1 --model.n_heads=2"
    steps = "--trainer.max_steps=4 --trainer.log_every_n_steps=1 --trainer.val_check_interval=2"
    for kernel in ("triton", "torch"):
        lab.fit(
            kernel, "--config", variant, "--model.kernel", kernel, *small.split(), *steps.split()
        )
    assert all(k["name"] == "triton" for k in lab.record("triton")["kernels"].values())
    lab.assert_same_run("triton", "torch", tolerance=1e-4)


@pytest.mark.gpu
@every_variant
@pytest.mark.parametrize("kernel", ["auto", "triton", "xformers", "torch"])
def test_a_gpu_follows_the_cpu(lab, name, kernel):
    lab.fit("cpu", "--config", name)
    if kernel == "xformers" and name not in ROUTABLE:  # it has no window
        kernel = "[xformers, torch]"
    lab.fit(
        "gpu",
        "--config",
        name,
        "--model.kernel",
        kernel,
        "--trainer.accelerator=cuda",
        "--trainer.devices=1",
    )
    cpu, gpu = (lab.curve(run, "val/loss")[-1][1] for run in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, abs=5e-3)


def test_a_machine_without_a_compiler_still_trains(lab, monkeypatch):
    from zoo.lightning import choices

    monkeypatch.setitem(choices.WORTH_COMPILING, "cpu", 0)
    monkeypatch.setenv("CXX", os.devnull + "/c++")
    lab.fit("run")
    assert not lab.record("run")["compiled"]
    assert "needs a C++ compiler" in lab.error("fit", "-c", "small.yaml", "--model.compile", "true")


def test_init_from_brings_the_shape_the_weights_and_the_tokenizer(lab):
    lab.fit("first", "--config=gta", "--data.tokenizer=bpe:300")
    start = (
        "--model.init_from",
        lab.checkpoint("first"),
        "--data.path=text.txt",
        "--data.seq_len=64",
    )
    short = "--trainer.max_steps=1", "--optimizer.lr=1e-9", "--trainer.accelerator=cpu"
    lab.zoo("fit", "--name=second", *start, *short, "--model.routing.top_k=2")
    first, second = (zoo.load(lab.checkpoint(name)) for name in ("first", "second"))
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert (first.routed, second.routed) == (False, True)
    assert first.tokenizer.encode("parser") == second.tokenizer.encode("parser")
    assert "model.d_model is 64, but" in lab.error("fit", *start, "--model.d_model=64")
    assert "data.tokenizer is not" in lab.error("fit", *start, "--data.tokenizer=bytes")


def test_init_from_takes_prepared_data_and_outlives_the_cache(lab):
    lab.fit("first", "--data.tokenizer=bpe:300")
    start = "--model.init_from", lab.checkpoint("first"), "--data.cache_dir=cache"
    lab.fit("prepared", *start, "--data.path", lab.record("first")["data"]["prepared"])
    assert (
        lab.record("prepared")["data"]["fingerprint"] == lab.record("first")["data"]["fingerprint"]
    )
    other = lab.zoo("prepare", "--data.path=text.txt", "--data.tokenizer=bpe:301").split()[-1]
    assert "not prepared with this model's" in lab.error("fit", *start, "--data.path", other)
    lab.fit("second", *start)
    shutil.rmtree("cache")
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("second"), "--trainer.max_steps=11")
    assert lab.record("second", version=1)["step"] == 11
