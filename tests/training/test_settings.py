import pytest
import yaml

from tests.helpers import ROOT
from zoo import attention
from zoo.training import recipes
from zoo.training.experiment import Experiment
from zoo.training.resolving import parse


def recipe(*args):
    return parse("fit", [str(arg) for arg in args])[0]


@pytest.mark.parametrize("name", recipes.bundled())
def test_every_bundled_recipe_is_valid(name):
    source = ROOT / "tests/training/format_1/checkpoints/whole/version_0"
    start = ["--model.init_from", source, "--config", "mla"] if name == "convert" else []
    experiment = Experiment(recipe("--config", name, *start))
    experiment.require_sparse()
    assert (experiment.recipe["data"]["path"] == "stdlib") == (name == "quickstart")


def test_each_variant_has_a_recipe_that_states_its_routing():
    files = recipes.bundled("variants")
    assert sorted(files) == attention.names()
    assert all("routing" in recipes.read(file)["model"] for file in files.values())
    assert recipe("-c", "moba", "-c", "gqa")["model"]["routing"] is None
    assert Experiment(recipe("-c", "moba", "--model.attention", "gqa")).name == "gqa-routed"


def test_the_papers_size_is_the_papers():
    assert Experiment(recipe("-c", "2.9b", "-c", "mlra4")).sized(50_257).ffn_dim == 9880


def test_repeated_flags_merge_by_key_and_the_last_wins():
    sparse = "--model.routing={block_size: 16}", "--model.routing={top_k: 1}"
    routing = recipe(*sparse)["model"]["routing"]
    assert (routing["block_size"], routing["top_k"]) == (16, 1)
    off = "--model.routing=null"
    assert recipe(off, *sparse, off)["model"]["routing"] is None


def test_options_merge_by_key_until_another_attention_is_named(tmp_path):
    (a := tmp_path / "a.yaml").write_text("model: {attention: mla, attention_args: {kv_rank: 8}}")
    (b := tmp_path / "b.yaml").write_text("model: {attention_args: {q_rank: 16}}")

    def options(*args):
        return recipe("-c", a, "-c", b, *args)["model"]["attention_args"]

    assert options("--model.attention_args.rope_dim=4") == {
        "kv_rank": 8,
        "q_rank": 16,
        "rope_dim": 4,
    }
    assert options("--model.attention_args", "{kv_rank: 32}", "-c", "mla") == {
        "kv_rank": 32,
        "q_rank": 16,
    }
    assert options("-c", "gqa") == {}
    assert options("--model.attention_args.kv_heads", 2, "--model.attention", "gta") == {
        "kv_heads": 2
    }


def test_interpolation_sees_later_files_flags_and_defaults(tmp_path):
    (a := tmp_path / "a.yaml").write_text(
        "name: ${model.attention}-${model.d_model}-${data.seq_len}\n"
        "model: {d_model: 64, attention_args: {kv_rank: '${model.d_model}'}}"
    )
    got = recipe("-c", a, "--model.d_model", 96, "--model.attention", "mla")
    assert (got["name"], got["model"]["attention_args"]) == ("mla-96-512", {"kv_rank": 96})


@pytest.mark.parametrize("text", ["007", "1e3", "no", "a: b", "*.txt", "[x"])
def test_text_flags_stay_text(text):
    got = recipe("--name", text, "--data.path", text)
    assert got["name"] == got["data"]["path"] == text


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfoptimizer:\r\n  lr: 3e-4\r\nname: 7\r\n",
        b"---\n# a comment\noptimizer.lr: 0.0003  \n\n\nname: '7'\nmodel:\n...\n",
        b'{"optimizer": {"lr": "3e-4"}, "name": "7"}',
    ],
)
def test_recipes_as_people_save_them(tmp_path, saved):
    (path := tmp_path / "my récipe.YML").write_bytes(saved)
    assert recipe("-c", path) == recipe("--optimizer.lr=3e-4", "--name=7")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"model:\n\td_model: 8", "bad.yaml, line 2"),
        (b"name: a\nname: b", "duplicate key"),
        ("name: é".encode("utf-16"), "not UTF-8"),
        (b"- model", "not a list"),
        (b"model: gqa", "model takes settings"),
        (
            b"model: {d_modle: 8}",
            "bad.yaml: model.d_modle is not a setting. Did you mean 'model.d_model'",
        ),
        (b"name: ${model.nope}", "model.nope"),
        (b"#" * 2**20 + b"\n", "1 MiB"),
        (BOMB.encode(), "bad.yaml"),
        (b"a: " + b"[" * 100_000, "nested"),
        (b"name: !!python/object/apply:os.getcwd []", "bad.yaml"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_recipes(lab, saved, message):
    (lab.folder / "bad.yaml").write_bytes(saved)
    assert message in lab.error("fit", "--config", "bad.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.attention mlra_4", "attention cannot be 'mlra_4'. Did you mean 'mlra4'?"),
        (
            "--model.attention_args.kv_head 2",
            "attention_args.kv_head is not an option of gqa. Did you mean 'kv_heads'?",
        ),
        ("--model.attention_args.kv_heads two", "attention_args.kv_heads must be int | None"),
        ("--model.attention_args.kv_heads 3", "kv_heads (3) must divide n_heads (4)"),
        ("--model.attention_args.output_gate true", "Set model.output_gate"),
        ("--model.kv_rank 8", "go under model.attention_args"),
        ("--model.n_heads 5", "n_heads (5) must divide d_model (32)"),
        ("--model.n_heads 0", "n_heads must be above 0"),
        ("--model.n_heads 2 -c gla4", "n_heads (2) must be a multiple of 4"),
        ("--model.head_dim 7", "head_dim must be even"),
        ("-c mla --model.attention_args.rope_dim 5", "rope_dim must be even"),
        ("--model.d_model big", "model.d_model"),
        ("--model.vocab_size 100", "model.vocab_size is 100"),
        ("--model.kernel xformer", "Did you mean 'xformers'?"),
        ("--model.kernel xformers", "xformers cannot, as it"),
        ("--model.routing.topk 2", "Did you mean 'model.routing.top_k'?"),
        ("--model.routing.top_k 4", "model.routing keeps every block"),
        ("--model.routing.full_layers [0,1]", "leaves no layer routed"),
        ("--model.routing.full_layers [2]", "routing.full_layers is [2]"),
        ("--model.routing.full_after 90", "routing.full_after must be between"),
        ("--lr 0.1", "Did you mean 'optimizer.lr'?"),
        ("--optimizer.name adam", "optimizer.name"),
        ("--optimizer.lr", "needs a value"),
        ("--trainer.max_steps -1", "trainer.max_steps must be above 0"),
        ("--trainer.accumulate_grad_batches 0", "accumulate_grad_batches must be above 0"),
        ("--trainer.sync_batchnorm true", "no effect"),
        ("--trainer.precision fp8", "trainer.precision"),
        ("--trainer.strategy dpp", "trainer: "),
        ("--data.path nowhere.txt", "data.path"),
        ("--data.path null", "data.path"),
        ("--data.path empty.txt", "empty"),
        ("--data.seq_len 1000000", "too short"),
        ("--name ../up", "name must be"),
        ("--config quickstrat", "Did you mean 'quickstart'?"),
        ("quickstart", "Write --config quickstart"),
        ("--ckpt_path nowhere.ckpt", "nowhere.ckpt is not a file"),
    ],
)
def test_bad_settings_stop_before_training(lab, flags, message):
    (lab.folder / "empty.txt").touch()
    assert message in lab.error("fit", "--config", "small.yaml", *flags.split())
    assert not (lab.folder / "logs").exists()


def test_print_config_gives_a_recipe(lab):
    with pytest.raises(SystemExit) as stop:
        lab.zoo("fit", "-c", "quickstart", "-c", "moba", "--print_config")
    assert stop.value.code == 0
    printed = lab.capsys.readouterr().out
    assert yaml.safe_load(printed)["model"]["routing"]["top_k"] == 3
    (lab.folder / "printed.yaml").write_text(printed)
    assert recipe("-c", "printed.yaml") == recipe("-c", "quickstart", "-c", "moba")


def test_numbers_and_times_are_read_as_their_writer_meant(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "trainer:\n  max_steps: 1e5\n  max_time: 1:00:00:00\n  val_check_interval: 1e3\n"
        "model: {rope_base: 1e6, routing: {block_size: 5e1}}"
    )
    got = recipe("-c", path, "--data.eval_tokens=2.5e6")
    trainer = [got["trainer"][key] for key in ("max_steps", "max_time", "val_check_interval")]
    assert repr(trainer) == "[100000, '1:00:00:00', 1000]"
    assert (got["data"]["eval_tokens"], got["model"]["routing"]["block_size"]) == (2_500_000, 50)
    assert (
        repr(recipe("--trainer.val_check_interval=1.0")["trainer"]["val_check_interval"]) == "1.0"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=val_loss", "val/loss"),
        ("--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.monitor=acc", "val/loss"),
        ("--trainer.limit_val_batches=0.01", "limit_val_batches"),
        ("--trainer.logger=CometLogger", "comet"),
        ("--trainer.max_time=12:00", "DD:HH:MM:SS"),
        ("--trainer.callbacks+=LearningRateFinder", "your own Trainer"),
        ("--trainer.val_check_interval=0", "above 0"),
        ("--trainer.devices=0", "devices"),
        ("--trainer.profiler=fast", "profiler"),
        ("--trainer.max_steps=2.5", "max_steps"),
        ("--model.routing.top_k=many", "top_k"),
        ("--trainer.check_val_every_n_epoch=1 --trainer.val_check_interval=2", "not both"),
    ],
)
def test_a_mistake_about_the_trainer_ends_in_one_line(lab, flags, message):
    printed = lab.error("fit", "--config", "small.yaml", *flags.split())
    assert message in printed[printed.index("error: ") :].rstrip("\n").rpartition("\n")[2]
    assert printed.rstrip("\n").rpartition("\n")[2].startswith("error: ")
