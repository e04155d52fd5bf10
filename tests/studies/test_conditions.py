from pathlib import Path

import pytest
from matplotlib.figure import Figure

import zoo
from tests.studies.simulated import write_study
from tests.studies.test_finding import BAD, BASE, GOOD, SAME, found
from tests.studies.test_plan import planned
from zoo.errors import ZooError
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.reporting import display, latex, trends
from zoo.studies.sweeping import folders, planning, study

BOTH = {"a": ["", "a"], "b": ["", "b"]}
TWO = "conditions: {plain: {}, conv: {base: {model.conv: 4}}}"


def written(folder, a, b, **design):
    losses = {f"{c}/{k}": v for c, arms in zip("ab", (a, b), strict=True) for k, v in arms.items()}
    write_study(folder, losses, conditions=BOTH, **design)
    return compare(results.find([folder]))


def test_groups_and_their_figures_are_repeated_under_each_condition(lab):
    Path("s.yaml").write_text(
        f"base: small.yaml\nseeds: 1\narms: [mha]\n{TWO}\n"
        "groups: {g: {}, h: {base: {model.n_layers: 1}}}\n"
        "figures: {f: {kind: curves, group: h}, one: {kind: curves, group: 'g, conv'}}"
    )
    loaded = study.load("s.yaml")
    models = {t.group: t.recipe["model"] for t in planning.plan_runs(loaded, dry=True)}
    assert {group: (model["n_layers"], model["conv"]) for group, model in models.items()} == {
        **{"g, plain": (2, None), "g, conv": (2, 4), "h, plain": (1, None), "h, conv": (1, 4)}
    }
    drawn = {name: panel["group"] for name, (panel,) in loaded.figures.items()}
    assert drawn == {"f-plain": "h, plain", "f-conv": "h, conv", "one": "g, conv"}
    assert folders._design(loaded, {}, ()).conditions["h, conv"] == ["h", "conv"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conditions: {a: {}}", "two or more"),
        ("conditions: {a: {}, b: {baseline: mha}}", "not a study's key here"),
        ("conditions: {a: {}, b: {model.conv: 4}}", "settings go under `base`"),
        ("conditions: {a: {}, b: {arms: [mla]}}", "'mla' is not an arm"),
        (f"{TWO}\ngroups: {{g: , h: }}\nfigures: {{f: {{kind: scaling}}}}", "one scaling law"),
        (TWO, "plain and conv give the same runs"),
        ("conditions: {a: {}, b: {arms: {gta: {model.window: 4}}}}", "same runs of mqa"),
    ],
)
def test_wrong_conditions_are_refused(lab, text, message):
    with pytest.raises(ZooError, match=message):
        planned(f"arms: [mha, mqa, gta]\n{text}", "--model.conv", "4")


def test_a_verdict_holds_only_if_every_condition_gives_it(tmp_path):
    a = {"mha": BASE, "x": GOOD, "y": GOOD, "z": BAD, "w": BAD}
    comparison = written(tmp_path / "s", a, a | {"y": BAD, "z": SAME, "w": [None] * 3})
    table = next(display.rounded(comparison, wide=False))
    assert table.cells.values.tolist() == [
        ["x", "better", "better", "better"],
        ["y", "better", "worse", "differs"],
        ["z", "worse", "unresolved", "not shown"],
        ["w", "worse", "no result", "not shown"],
    ]
    assert "y & better & worse & differs" in latex.arms(comparison)
    assert found(tmp_path).startswith(
        "Under all conditions, against mha in val loss, x is better; otherwise, y in a is better"
    )
    assert comparison.rankings[0].comparisons == 8
    write_study(tmp_path / "other", {"mha": BASE})
    arms = zoo.compare(tmp_path).arms
    assert arms.loc[arms["under_all"] == "better", "group"].tolist() == ["s/a", "s/b"]


@pytest.mark.parametrize(
    "b",
    [
        {"mha": [None] * 3, "x": [None] * 3},
        {"mha": [None] * 3, "stand-in": BASE, "x": GOOD},
        {"mha": BASE, "x": GOOD, "starved-cache": SAME},
        {"mha": BASE, "x": [*GOOD[:2], "boom"]},
    ],
)
def test_nothing_holds_through_a_condition_that_shows_nothing(tmp_path, b):
    written(tmp_path, {"mha": BASE, "x": GOOD}, b, starved=True)
    assert "no verdict holds under all conditions" in found(tmp_path)


def test_differences_are_drawn_against_size_only_if_sizes_differ(tmp_path):
    rankings = written(tmp_path, {"mha": BASE, "x": GOOD}, {"mha": BASE, "x": BAD}).rankings
    assert trends.size_panels(rankings) == []
    for ranking, size in zip(rankings, (1000, 4000), strict=True):
        for run in ranking.baseline.runs:
            run.facts["parameters"] = size
    ((panel, first),) = trends.size_panels(rankings)
    trends.by_size(ax := Figure().add_subplot(), rankings, first, *panel.arms)
    marks = {line.get_label(): line.get_xydata().ravel().tolist() for line in ax.lines}
    assert marks["a"] + marks["b"] == pytest.approx([1000, -0.5, 4000, 0.5])
