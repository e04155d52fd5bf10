from pathlib import Path

import pytest

import zoo.testing
from tests.helpers import every_variant, random_model
from zoo.kernels import KERNELS
from zoo.testing import CHECKS, checks

FAULTY = Path(__file__).with_name("faulty.py").read_text()


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch, request):
    """It would take most of the time, and the kernels' own tests hold it to the reference."""
    if not request.node.get_closest_marker("interpreter"):
        monkeypatch.setattr(checks, "KERNELS", [name for name in KERNELS if name != "triton"])


@every_variant
@pytest.mark.parametrize("check", CHECKS)
def test_every_variant_conforms(name, check):
    result = zoo.testing.run(check, zoo.testing.small(name, n_layers=2), length=75)
    declines = (name, check) in [("eg_mla", "shards"), ("moba", "window")]
    assert result.status == ("declined" if declines else "passed"), result


@pytest.mark.interpreter
def test_triton_joins_the_comparison_where_it_can_run():
    result = zoo.testing.run("kernels", zoo.testing.small("gta", n_layers=1, n_heads=2))
    assert (result.status, result.detail) == ("passed", "triton, torch, reference agree")


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_catches_its_fault(install, check):
    install("faulty", FAULTY, faulty=check.title().replace("_", ""))
    with pytest.raises(AssertionError, match=f"faulty fails '{check}'") as failure:
        zoo.testing.require(check, "faulty")
    assert check == "compilation" or "Error" not in str(failure.value)


@pytest.mark.parametrize("cls", ["Causality", "LeakThroughRouting", "LeakInTrainingOnly"])
def test_fit_refuses_a_variant_that_reads_the_future(lab, install, cls):
    install("faulty", FAULTY, faulty=cls)
    flags = "--model.attention=faulty", "--model.routing={}"
    assert "faulty reads the future" in lab.error("fit", "--config=small.yaml", *flags)
    assert not Path("logs").exists()


def test_own_scoring_is_refused_masks_and_routing_but_generates(lab, install):
    install("faulty", FAULTY, own="OwnScoring")
    printed = lab.zoo("check", "own", "--model.attention_args.kv_heads=4")
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("declined")] == [
        "documents", "routing", "kernels", "shards"
    ]  # fmt: skip
    assert "256 cached numbers per token" in printed
    for flag in ("model.routing={}", "data.mask_documents=true"):
        message = lab.error("fit", "--config=small.yaml", "--model.attention=own", f"--{flag}")
        assert f"{flag.partition('=')[0]} would have no effect" in message
    model, prompts = random_model("own"), [[1, 2, 3], [4], [5, 6, 7]]
    alone = [model.generate([prompt], 5, temperature=0)[0] for prompt in prompts]
    assert model.generate(prompts, 5, temperature=0) == alone


def test_the_command_fails_with_the_cause(lab, install):
    install("faulty", FAULTY, faulty="Gradients")
    with pytest.raises(SystemExit) as stop:
        lab.zoo("check", "faulty")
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
