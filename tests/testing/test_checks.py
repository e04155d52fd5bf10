from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import zoo.testing
from tests.helpers import ROOT, ROUTABLE, UNSPLIT, every_variant, random_model
from zoo.attention import plugin_files
from zoo.kernels import KERNELS
from zoo.model.checking import soundness
from zoo.testing import CHECKS, checks

FAULTY = Path(__file__).with_name("faulty.py").read_text()
QUICK = "--length=75", "--model.n_layers=2"


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch, request):
    """It would take most of the time, and the kernels' own tests hold it to the reference."""
    if not request.node.get_closest_marker("interpreter"):
        monkeypatch.setattr(checks, "KERNELS", [name for name in KERNELS if name != "triton"])


@every_variant
@pytest.mark.parametrize("check", CHECKS)
def test_every_variant_conforms(name, check):
    result = zoo.testing.run(check, zoo.testing.small(name, n_layers=1), length=75)
    declines = {
        "shards": name in UNSPLIT,
        "routing": name not in ROUTABLE,
        "window": name not in ROUTABLE or name == "moba",
        "kernels": name in ("gdn", "kda"),
    }.get(check)
    assert result.status == ("declined" if declines else "passed"), result


@pytest.mark.interpreter
def test_triton_joins_the_comparison_where_it_can_run():
    result = zoo.testing.run("kernels", zoo.testing.small("gta", n_layers=1, n_heads=2))
    assert (result.status, result.detail) == ("passed", "triton, torch, reference agree")


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_catches_its_fault(install, monkeypatch, check):
    monkeypatch.setattr(zoo.testing, "LENGTH", 75)
    install("faulty", FAULTY, faulty=check.title().replace("_", ""))
    with pytest.raises(AssertionError, match=f"faulty fails '{check}'") as failure:
        zoo.testing.require(check, "faulty")
    assert check in ("compilation", "depth") or "Error" not in str(failure.value)


@pytest.mark.parametrize(
    "cls",
    [
        "Causality",
        "LeakThroughRouting",
        "LeakInTrainingOnly",
        "LeakInEvaluationOnly",
        "LeakForItsLoss",
    ],
)
def test_fit_refuses_a_variant_that_reads_the_future(lab, install, cls):
    install("faulty", FAULTY, faulty=cls)
    flags = "--model.attention=faulty", "--model.routing={}"
    assert "faulty reads the future" in lab.error("fit", "--config=small.yaml", *flags)
    assert not Path("logs").exists()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_leak_that_opens_in_training_gets_no_score(lab, install, precision):
    install("faulty", FAULTY, faulty="LeakAfterAWhile")
    flags = "--model.attention=faulty", f"--trainer.precision={precision}", "--name=x"
    steps = "--trainer.max_steps=8", "--trainer.val_check_interval=8"
    assert "with its trained weights" in lab.error("fit", "--config=small.yaml", *flags, *steps)
    assert lab.record("x")["status"] == "failed"
    assert not lab.curve("x", "val/loss")


@pytest.mark.parametrize(
    ("cls", "check", "args", "words"),
    [
        ("LongSumInBf16", "bf16", {}, "within 2,048 tokens"),
        ("WindowOffByOne", "decoding", {}, "decoded and full logits differ"),
        ("WindowOffByOne", "decoding", {"size": 2100}, "within 2,625 tokens"),
    ],
)
def test_faults_that_show_only_in_long_sequences(install, cls, check, args, words):
    install("faulty", FAULTY, faulty=cls)
    design = zoo.testing.small("faulty", attention_args=args, n_layers=1, n_heads=2)
    assert zoo.testing.run(check, design, length=75).status == "passed"
    result = zoo.testing.run(check, design)
    assert result.status == "failed"
    assert words in result.detail


def test_the_default_depth_shows_a_crash_in_the_third_layer(install):
    install("faulty", FAULTY, faulty="Depth")
    result = zoo.testing.run("causality", zoo.testing.small("faulty"))
    assert result.detail.startswith("IndexError: tuple index out of range (faulty.py, line")


@pytest.mark.parametrize("cls", ["MixinOnLatents", "OtherExpansion"])
def test_a_shortcut_is_not_inherited_past_a_change_and_the_author_is_told(install, cls):
    install("faulty", FAULTY, mine=cls)
    design = zoo.testing.small("mine", n_layers=1)
    assert zoo.testing.run("decoding", design, length=75).status == "passed"
    assert zoo.testing.run("shards", design).status == "declined"
    (note,) = soundness.slow_paths(design, torch.device("cpu"))
    assert note.startswith("mine decodes by `mix`")


@pytest.mark.parametrize("name", ["conv_in_mix", "conv_kv"])
@pytest.mark.parametrize("check", ["routing", "decoding", "documents"])
def test_a_key_convolution_is_sound(name, check):
    plugin_files.load(ROOT / "tests/attention/designs.py")
    plugin_files.load(ROOT / "examples/one_file/conv_kv.py")
    result = zoo.testing.run(check, zoo.testing.small(name, n_layers=2), length=75)
    assert result.status == "passed", result


def test_a_token_shift_trains_only_where_it_is_right(lab, install, caplog):
    install("faulty", FAULTY, shift="TokenShift")
    shift = "--config=small.yaml", "--model.attention=shift"
    assert "reads across masked documents" in lab.error("fit", *shift, "--data.mask_documents=true")
    assert "no working cache" in lab.fit("run", *shift)
    assert zoo.compare("logs").arms["cache_per_token"].isna().all()
    saved = lab.checkpoint("run")
    assert "other logits from its cache" in lab.error("generate", saved, "--prompt=a")
    masked = "--data.path=text.txt", "--data.mask_documents=true"
    assert "reads across masked documents" in lab.error("eval", saved, *masked)
    model = zoo.load(saved)
    with pytest.raises(zoo.ZooError, match="other logits from its cache"):
        model.extend(torch.ones(1, 2, dtype=torch.long), zoo.Cache(model, 1, 4))


def test_a_run_is_checked_in_its_precision_at_its_length(lab, install):
    install("faulty", FAULTY, faulty="LongSumInBf16")
    flags = "--model.attention=faulty", "--data.seq_len=1024", "--trainer.precision=bf16-mixed"
    assert "faulty needs float32" in lab.error("fit", "--config=small.yaml", *flags)


@pytest.mark.parametrize(
    ("cls", "flag", "words"),
    [
        ("Routing", "--model.routing={}", "reads more than its routing allows"),
        ("Window", "--model.window=8", "reads more than its window"),
    ],
)
def test_fit_refuses_a_variant_that_only_claims_to_be_sparse(lab, install, cls, flag, words):
    install("faulty", FAULTY, faulty=cls)
    assert words in lab.error("fit", "--config=small.yaml", "--model.attention=faulty", flag)


def test_a_router_that_reads_the_future_is_refused(lab):
    plugin = "--plugin", Path(__file__).with_name("faulty.py")
    flags = "--config=small.yaml", "--model.routing={router: leaky_router, top_k: 2}"
    assert "reads the future" in lab.error("fit", *flags, *plugin)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"routing": {"router": "pooled_queries", "block_size": 128}}, "reads the future"),
        ({"routing": {"router": "row_blocks", "block_size": 128}}, "across masked documents"),
        (
            {"attention": "leak_in_late_layers", "n_layers": 11, "d_model": 4096, "head_dim": 8},
            "reads the future",
        ),
        ({"attention": "fixed_window", "window": 48}, "fixed_window sets it to 16"),
        ({"attention": "demanding", "window": 40}, None),
        ({"attention": "demanding", "routing": {}}, None),
    ],
)
def test_the_check_before_training_reaches_the_designs_own_sizes(settings, words):
    plugin_files.load(Path(__file__).with_name("faulty.py"))
    design = zoo.Architecture(
        **{"d_model": 96, "n_heads": 2, "n_layers": 1, "ffn_dim": 8} | settings
    )
    where = design.resolved(640), torch.device("cpu"), 640, torch.float32
    with pytest.raises(zoo.ZooError, match=words) if words else nullcontext():
        soundness.require_for_scores(*where, cast=False, masked=True)


def test_the_command_checks_what_it_names(lab):
    assert "No layer would be tpa" in lab.error("check", "tpa", "--model.layers=[gqa, mla]")


@pytest.mark.gpu
def test_a_plugin_that_needs_a_gpu_is_checked_there(lab, install):
    install("faulty", FAULTY, mine="OnlyOnCuda")
    lab.zoo("check", "mine", *QUICK)
    lab.fit("run", "--model.attention=mine", "--model.window=8", "--trainer.accelerator=cuda")
    assert lab.record("run")["decodes"]


def test_a_plugin_that_needs_a_gpu_is_built_without_one(install):
    install("faulty", FAULTY, mine="OnlyOnCuda")
    model = random_model("mine", window=8)
    with pytest.raises(AssertionError, match="needs a GPU"):
        model(torch.ones(1, 2, dtype=torch.long))


def test_own_scoring_is_refused_masks_and_routing_but_generates(lab, install):
    install("faulty", FAULTY, own="OwnScoring")
    printed = lab.zoo("check", "own", "--model.attention_args.kv_heads=4", *QUICK)
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("declined")] == [
        "documents", "routing", "window", "kernels", "shards"
    ]  # fmt: skip
    assert "512 bytes of cache per token" in printed
    assert "slow      own does its own scoring" in printed
    for flag in ("model.routing={}", "data.mask_documents=true"):
        message = lab.error("fit", "--config=small.yaml", "--model.attention=own", f"--{flag}")
        assert f"{flag.partition('=')[0]} would have no effect" in message
    model, prompts = random_model("own"), [[1, 2, 3], [4], [5, 6, 7]]
    alone = [model.generate([prompt], 5, temperature=0)[0] for prompt in prompts]
    assert model.generate(prompts, 5, temperature=0) == alone


def test_the_command_fails_with_the_cause(lab, install):
    install("faulty", FAULTY, faulty="Gradients")
    with pytest.raises(SystemExit) as stop:
        lab.zoo("check", "faulty", *QUICK)
    assert stop.value.code == 1
    assert (
        "FAILED    gradients    blocks.0.attention.q.weight gets no gradient"
        in lab.capsys.readouterr().out
    )
    assert "Did you mean 'kv_heads'" in lab.error(
        "check", "gqa", "--model.attention_args.kv_head", 2
    )


def test_broken_plugins_harm_only_themselves(lab, install):
    install("explodes", "raise RuntimeError('no CUDA here')", broken="Anything")
    install(
        "first", FAULTY, twin="Causality", abstract="NoProject", stray="torch", state="BadState"
    )
    install("second", FAULTY, twin="Causality")
    lab.fit("run")
    assert "explodes" not in __import__("sys").modules
    for name, words in {
        "broken": ["package explodes", "no CUDA here"],
        "twin": ["first and second"],
        "abstract": ["package first", "does not define project"],
        "stray": ["package first", "not a subclass"],
        "state": ["package first", "[batch, time, ...]"],
    }.items():
        message = lab.error("fit", "--config=small.yaml", "--model.attention", name)
        assert all(word in message for word in words), message
    size = "--model={d_model: 32, n_layers: 2, n_heads: 4}", "--lengths=64"
    timed = lab.zoo("bench", *size, "--seconds=0", "--device=cpu", "--dtype=float32")
    assert "Skipped broken" in timed
    assert "\nmlra4 " in timed
    listing = lab.zoo("list")
    assert "Grouped-Tied Attention" in listing
    assert "no CUDA here" in listing
