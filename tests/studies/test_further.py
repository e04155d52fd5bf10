"""Scores at other lengths and on tasks, and the panel of rates, in reports of made-up runs."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import zoo
from tests.studies.simulated import TEMPLATE, write_study
from zoo.storage.records import read_record
from zoo.studies.judging import exams, results
from zoo.studies.judging.comparison import compare
from zoo.studies.judging.differences import Contest, Sample, judges
from zoo.studies.reporting import figures, latex, style, tables
from zoo.studies.reporting.layout import Panel
from zoo.studies.reporting.panels import Canvas

LOSSES = {"mha": [2.0, 2.1, 2.2], "mqa": [2.051, 2.149, 2.25]}
LONG = {"mha": [3.0, 3.5, 4.0], "mqa": [2.51, 2.99, 3.5]}
RIGHT = {"mha": [0.5, 0.52, 0.54], "mqa": [0.601, 0.619, 0.64]}
AT, ACC = "val_at_512/loss", "task/<b>quiz/acc"
ASKED = {"lengths": [512], "tasks": {"task-1": [ACC]}}


def write(folder, long=LONG, **design):
    """In place of a score, None is one that is still to come, and text is an error."""
    write_study(folder, LOSSES, **design)
    for key, tag, given in (("val_at_512", AT, long), ("task-1", ACC, RIGHT)):
        for arm, values in given.items():
            for seed, value in enumerate(values):
                logs = folder / arm / f"seed-{seed}/version_0"
                outcome = {"error": value} if isinstance(value, str) else {"scores": {tag: value}}
                if value is not None:
                    exams.write(logs, read_record(logs), key, **outcome)
    return compare(results.find([folder]))


def scores(comparison):
    return tables.scores(comparison).set_index(["metric", "arm"])


def drawn(comparison, panel):
    ranking, ax = comparison.rankings[0], Figure().add_subplot()
    getattr(Canvas(ax, panel, comparison, ranking, style.styles(ranking.arms)), panel.kind)()
    return ax, {line.get_label(): line for line in ax.lines}


def test_further_scores_are_paired_and_change_no_verdict(tmp_path):
    plain, asked = write(tmp_path / "a"), write(tmp_path / "b", **ASKED)
    pd.testing.assert_frame_equal(tables.arms(plain.rankings), tables.arms(asked.rankings))
    assert tables.scores(plain).empty
    row = scores(asked).loc[AT, "mqa"]
    assert (row["score"], row["difference"], row["length"]) == pytest.approx((3, -0.5, 512))
    assert -0.6 < row["low"] < row["high"] < -0.4  # the seeds themselves lie 0.5 apart
    alone = scores(write(tmp_path / "c", lengths=[512])).loc[AT, "mqa"]
    assert row["low"] < alone["low"], "each further score widens the others' intervals"
    assert r"task/\textless{}b\textgreater{}quiz/acc & mqa & 0.6200" in latex.scores(asked)


@pytest.mark.parametrize("metric", [AT, ACC])
def test_a_further_score_can_be_the_metric(tmp_path, metric):
    comparison = write(tmp_path, metric=metric, **ASKED)
    assert tables.arms(comparison.rankings)["verdict"].tolist() == ["better", "baseline"]
    assert scores(comparison).loc[("val/loss", "mqa"), "difference"] == pytest.approx(0.05)
    assert figures._chosen(comparison)["overview"][0][0].y == "val/loss"


@pytest.mark.parametrize(("value", "said"), [("No memory.", "No memory"), (math.inf, "not finite")])
def test_the_seeds_that_survive_a_further_score_show_nothing(tmp_path, value, said):
    comparison = write(tmp_path, LONG | {"mqa": [2.51, 2.99, value]}, **ASKED)
    row = scores(comparison).loc[AT, "mqa"]
    assert row["failed"]
    assert math.isnan(row["difference"])
    assert said in " ".join(comparison.notes)
    assert tables.arms(comparison.rankings)["verdict"].tolist() == ["baseline", "worse"]


def test_scores_of_other_weights_or_settings_are_not_reported(tmp_path):
    write(tmp_path, lengths=[512], tasks={"task-2": [ACC]})
    file = tmp_path / "mqa/seed-0/version_0/run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"id": "trained again"}))
    found = zoo.compare(tmp_path)
    seeds = found.scores.set_index(["metric", "arm"])["seeds"]
    assert (seeds[AT].to_dict(), ACC in seeds) == ({"mha": 3, "mqa": 2}, False)
    assert "still to come for 6 of the runs" in " ".join(found.notes)


def test_seeds_that_tie_by_luck_are_no_verdict():
    """Two equal arms, on a task of 200 examples of which the seed decides ten."""
    random = np.random.default_rng(0)

    def false_verdicts(step):
        count = 0
        for right in 100 + random.binomial(10, 0.5, (300, 2, 2)):
            pair = [Sample(dict(enumerate(arm / 200)), step=step) for arm in right]
            count += judges([Contest(pair, is_accuracy=True)])[0].difference(*pair).resolved
        return count / 300

    assert false_verdicts(exams.step_of(ACC, {exams.examples_tag(ACC): 200})) <= 0.005
    assert false_verdicts(0) > 0.05


def test_the_panel_of_lengths(tmp_path):
    comparison = write(tmp_path, **ASKED)
    _, lines = drawn(comparison, Panel("lengths"))
    trained = TEMPLATE["recipe"]["data"]["seq_len"]
    expected = np.array([[trained, 2.15], [512, 3]])
    assert lines["mqa"].get_xydata() == pytest.approx(expected, rel=0.01)
    ax, lines = drawn(comparison, Panel("lengths", relative=True, arms=["mqa"]))
    assert lines["mqa"].get_ydata() == pytest.approx([0.05, -0.5])
    row = scores(comparison).loc[AT, "mqa"]
    assert ax.collections[0].get_segments()[1][:, 1].tolist() == [row["low"], row["high"]]
    assert len(figures._chosen(comparison)["lengths"]) == 2


def test_a_search_is_drawn_unasked_with_its_validation_scores(tmp_path):
    tried = [[(2.4, 9)], [(2.0, 9), (2.2, 9)], ["The loss was not finite."]]
    own = {"mine": [{"kind": "curves"}]}
    write_study(tmp_path, {"mha": tried}, learning_rates=[1, 2, 4], figures=own)
    comparison = compare(results.find([tmp_path]))
    ((panel, _),) = figures._chosen(comparison)["rates"]
    ax, lines = drawn(comparison, panel)
    np.testing.assert_allclose(lines["mha"].get_xydata(), [[1, 2.4], [2, 2.1], [4, math.nan]])
    marks = {(a.get_marker(), a.get_mfc()): a.get_xdata()[0] for a in ax.lines[1:]}
    assert marks == {("o", "white"): 1, ("o", "none"): 2, ("x", "#111111"): 4}
