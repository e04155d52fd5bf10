import pytest

import zoo
from tests.studies.simulated import write_run, write_study
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.judging.ranking import Ranking
from zoo.studies.judging.statistics import Difference
from zoo.studies.reporting import finding, intervals

BASE = [2.0, 2.1, 2.2]
GOOD, BAD, SAME = [1.5, 1.601, 1.699], [2.5, 2.601, 2.699], [2.001, 2.099, 2.2]
LOCAL = {"model.routing": {"block_size": 4, "top_k": 1}}
SETTINGS = dict.fromkeys(["local", "a/local"], LOCAL)
CANNOT = "cannot rank the designs, because the baseline is not shown to beat a control"


def found(folder):
    return finding.of_report(compare(results.find([folder])))


@pytest.mark.parametrize(
    ("losses", "sentence"),
    [
        (
            {"mha": BASE, "x": GOOD, "y": GOOD, "z": BAD, "w": SAME, "local": BAD},
            "Against mha in val loss, x and y are better, z is worse, and w is unresolved.",
        ),
        ({"mha": BASE, "x": GOOD, "local": SAME}, f"These runs {CANNOT}."),
        (
            {"mha": BASE, "x": SAME, "local": BAD},
            "Nothing is resolved: no design is shown to differ from mha in val loss.",
        ),
        (
            {"mha": [2.0], "x": [1.0]},
            "Nothing is resolved: no difference from mha has an interval.",
        ),
        (
            {"mha": BASE, "x": [*GOOD[:2], "boom"], "z": BAD},
            "1 of 9 runs failed, so x is not judged; against mha in val loss, z is worse.",
        ),
        (
            {"mha": [*BASE[:2], "boom"], "x": GOOD},
            "1 of 6 runs failed, so mha is not judged; no design can be compared with mha.",
        ),
        (
            {"mha": ["boom"], "x": [None]},
            "1 of 2 runs failed; no run has a score; 1 of 2 runs has not finished.",
        ),
        (
            {"mha": BASE, **dict.fromkeys("wxyz", BAD)},
            "Against mha in val loss, 4 arms are worse.",
        ),
        (
            {"a/mha": BASE, "a/x": GOOD, "a/local": SAME, "b/mha": BASE, "b/x": BAD},
            f"The runs of a {CANNOT}; elsewhere, against mha in val loss, x in b is worse.",
        ),
    ],
)
def test_the_sentence_repeats_the_verdicts_after_what_limits_them(tmp_path, losses, sentence):
    write_study(tmp_path, losses, SETTINGS)
    assert found(tmp_path) == sentence


def test_a_lone_winner_has_its_interval_and_an_unequal_run_no_verdict(tmp_path):
    write_study(tmp_path / "s", {"mha": BASE, "x": GOOD})
    write_run(tmp_path, "cheat", 0, 1.0, {"optimizer.lr": 0.5})
    start, _, end = found(tmp_path).partition(" ± ")
    assert start == "Against mha in val loss, x is better (−0.5000"
    assert end.endswith("); 1 run is ranked apart.")


def test_equivalence_is_a_finding(tmp_path, monkeypatch):
    write_study(tmp_path, {"mha": BASE, "x": SAME})
    verdicts = {"mha": "baseline", "x": "equivalent"}
    monkeypatch.setattr(Ranking, "verdict", lambda self, arm: verdicts[arm.name])
    assert found(tmp_path) == "Against mha in val loss, x is equivalent."


def test_the_terminal_and_a_notebook_open_with_it_and_then_the_differences(tmp_path):
    write_study(tmp_path, {"mha": BASE, "z": BAD})
    standings, sentence = zoo.compare(tmp_path), found(tmp_path)
    first, _, header, _, _, rival, *_ = str(standings).splitlines()
    assert (first, "difference from mha" in header, "●" in rival) == (sentence, True, True)
    html = standings._repr_html_()
    assert html.index(sentence) < html.index("<img") < html.index("<table")


def test_only_an_interval_that_holds_zero_crosses_the_bar():
    spans = [(1e-6, 0.1), (-0.1, -1e-6), (-1e-6, 0.5), (-3.0, -2.0), (6.0, 7.0)]
    gaps = [Difference((a + b) / 2, (b - a) / 2, 3, low=a, high=b) for a, b in spans]
    strips = intervals.strips(gaps, 21)
    assert ["│" in strip for strip in strips] == [True, True, False, True, True]
    assert all(len(strip) == 21 and "●" in strip for strip in strips)
    lopsided = Difference(6.5, 0.5, 4, low=6.25, high=7.0)
    assert intervals.text(lopsided, 2) == "+6.50 (+6.25 to +7.00)"
