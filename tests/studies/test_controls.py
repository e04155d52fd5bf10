import json
from pathlib import Path

import pytest

import zoo
from tests.studies.simulated import write_study
from tests.studies.test_finding import BAD, BASE, GOOD, LOCAL, SAME, found
from tests.studies.test_plan import planned
from zoo.errors import ZooError
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.reporting import display, figures, latex

STARVED = "starved-cache"


def compared(folder, starved, local=BAD, asked_for=True):
    losses = {"mha": BASE, "x": GOOD, "block-local": local, STARVED: starved}
    write_study(folder, losses, {"block-local": LOCAL}, starved=asked_for)
    return compare(results.find([folder]))


def test_the_starved_control_lacks_cache_and_nothing_else(lab):
    plans = planned("arms: [mha, gqa]\nstarved: 8", "--model.conv", "2")
    control, baseline = plans[STARVED], plans["mha"]
    assert control.recipe["model"]["attention_args"] == {"width": 2}
    assert control.cache_bytes < plans["gqa"].cache_bytes / 2
    assert control.cost.parameters == pytest.approx(baseline.cost.parameters, rel=0.03)
    assert (control.cost.attended_share, control.recipe["model"]["conv"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("arms: [mha, gqa]\nstarved: mqa", [], "64 bytes a token is over half of gqa's 64"),
        ("arms: [mha]\nstarved: {model.window: 4}", [], "the whole context"),
        ("arms: [mha]\nstarved: 2", ["--model.ffn_dim", "64"], "match: parameters"),
        ("arms: [mha]\nstarved: 3", [], "an even number"),
        ("arms: [moba]\ncontrol: 4", ["--model.routing.top_k=2"], "only its own block"),
        ("arms: [moba]\ncontrol: 4", ["--model.routing.full_after=0.5"], "only its own block"),
        (
            "arms: {a: {model.window: 4}}\ncontrol: {window: 16}",
            [],
            "less than",
        ),
        ("arms: {mha: mha, window-local: mqa}", [], "the name of a control"),
        ("arms: {mha: mha, x: {optimizer.cooldown: 0.2}}", [], "cannot be compared"),
        ("arms: [mha]\ncontrol: {width: 4}", [], "a window such as"),
        (f"arms: {{{STARVED}: mha}}\nstarved: 2", [], "there is one already"),
    ],
)
def test_an_unfair_control_is_refused(lab, text, flags, message):
    with pytest.raises(ZooError, match=message):
        planned(text, *flags)
    assert not Path("logs").exists()


def test_a_window_can_be_the_control(lab):
    control = planned("arms: [moba, mha]\ncontrol: {window: 4}")["window-local"].recipe["model"]
    assert (control["window"], control["routing"]) == (4, None)


@pytest.mark.parametrize(("window", "verdict"), [(GOOD, "cannot rank"), (BAD, "better")])
def test_only_a_beaten_window_shows_that_distant_context_is_used(tmp_path, window, verdict):
    losses = {"mha": BASE, "x": GOOD, "block-local": BAD, "window-local": window}
    write_study(tmp_path, losses, {"block-local": LOCAL})
    report = zoo.compare(tmp_path)
    assert report.arms.set_index("arm")["verdict"]["x"] == verdict
    assert ("distant context" in " ".join(report.notes)) == (window is BAD)


def test_arms_that_would_be_ranked_apart_are_refused_before_they_train(lab):
    arms = "arms: {mha: mha, fast: {optimizer.lr: 0.1}}"
    with pytest.raises(ZooError, match=r"fast cannot be compared with mha.*axes: \[optimizer.lr\]"):
        planned(arms)
    assert planned(f"{arms}\naxes: [optimizer.lr]").keys() == {"mha", "fast"}


def test_a_better_arm_with_more_parameters_is_said_to_have_them(tmp_path):
    write_study(tmp_path, {"mha": BASE, "x": GOOD})
    assert "parameters" not in found(tmp_path)
    for file in tmp_path.glob("x/*/*/run.json"):
        record = json.loads(file.read_text())
        record["cost"]["parameters"] *= 1.2
        file.write_text(json.dumps(record))
    assert found(tmp_path).startswith("There are over 5% more parameters in x; against mha")
    assert "x has +20%" in " ".join(zoo.compare(tmp_path).notes)


@pytest.mark.parametrize("starved", [SAME, GOOD, [None] * 3, [*BAD[:2], "boom"]])
def test_unless_it_is_beaten_every_part_of_the_report_says_so(tmp_path, starved):
    comparison = compared(tmp_path, starved)
    (ranking,) = comparison.rankings
    assert found(tmp_path).startswith("These runs cannot rank cache designs")
    assert {ranking.verdict(a) for a in ranking.arms if a.name == "x"} == {"cannot rank"}
    assert not any(arm.may_be_on_front for arm in ranking.arms)
    assert ranking.comparisons == 3 - ("boom" in starved)
    notes = " ".join(next(display.rounded(comparison, wide=True)).notes)
    assert "mha beats block-local" in notes
    for text in (notes, latex.arms(comparison), figures._caption([ranking])):
        assert "cannot rank cache designs" in text


def test_once_beaten_it_is_neither_a_finding_nor_on_the_front(tmp_path):
    compared(tmp_path, BAD)
    assert found(tmp_path).startswith("Against mha in val loss, x is better")
    assert STARVED not in found(tmp_path)
    for logs in (tmp_path / STARVED).glob("*/*/run.json"):
        logs.write_text(logs.read_text().replace('"cache_per_token": ', '"cache_per_token": 0.'))
    arms = zoo.compare(tmp_path).arms.set_index("arm")
    assert arms["cache_bytes"].idxmin() == STARVED
    assert arms.index[arms["may_be_on_front"]].tolist() == ["x"]


def test_a_lack_of_context_comes_first_and_a_mere_name_makes_no_control(tmp_path):
    compared(tmp_path / "both", SAME, local=SAME)
    assert found(tmp_path / "both").startswith("These runs cannot rank the designs")
    compared(tmp_path / "named", SAME, asked_for=False)
    assert found(tmp_path / "named").endswith(f"{STARVED} is unresolved.")
