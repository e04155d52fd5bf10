"""Ways in which a design could be called better for the wrong reason."""

import json
import math
import os

import pytest
from matplotlib.figure import Figure

import zoo
from tests.studies.simulated import write_run, write_study
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.reporting import figures, style
from zoo.studies.reporting.layout import Panel
from zoo.studies.reporting.panels import Canvas

BASE, GOOD, BAD = [2.0, 2.1, 2.2, 2.3], [1.5, 1.601, 1.7, 1.801], [3.0, 3.101, 3.2, 3.301]
LOCAL = {"model.routing": {"block_size": 4, "top_k": 1}}
DIVERGED, CRASHED = "The loss or the gradient was not finite at step 500.", "Out of memory."


def table(*folders, **options):
    return zoo.compare(*folders, **options).arms.set_index("arm")


def verdicts(*folders, **options):
    return table(*folders, **options)["verdict"].to_dict()


def write_loose(folder, arm, losses, settings=None, **fields):
    return [write_run(folder, arm, n, loss, settings, **fields) for n, loss in enumerate(losses)]


def drawn(folder, **panel):
    comparison = compare(results.find([folder]))
    (ranking,), ax = comparison.rankings, Figure().add_subplot()
    canvas = Canvas(ax, Panel(**panel), comparison, ranking, style.styles(ranking.arms))
    getattr(canvas, panel["kind"])()
    return {line.get_label(): line for line in ax.lines}


def test_a_studys_axes_free_no_loose_run(tmp_path):
    write_study(tmp_path / "s", {"mha": BASE, "gqa": BAD}, axes=["trainer.max_steps"])
    write_loose(tmp_path, "mqa", GOOD, {"trainer.max_steps": 3000})
    write_loose(tmp_path, "mla", BASE, {"trainer.max_steps": 2000})
    assert verdicts(tmp_path) == dict.fromkeys(["mha", "mqa", "mla"], "baseline") | {"gqa": "worse"}
    assert "trainer.max_steps is 3000, not 1000" in table(tmp_path)["apart"]["mqa"]


@pytest.mark.parametrize(("steps", "verdict"), [(1000, "better"), (900, "baseline")])
def test_a_loose_run_joins_a_study_only_if_it_equals_all_of_its_runs(tmp_path, steps, verdict):
    settings = {"gqa": {"trainer.max_steps": steps}}
    write_study(tmp_path / "s", {"mha": BASE, "gqa": BAD}, settings, axes=["trainer.max_steps"])
    write_loose(tmp_path, "mqa", GOOD)
    assert verdicts(tmp_path)["mqa"] == verdict


def test_loose_runs_neither_replace_nor_outnumber_a_studys(tmp_path):
    write_study(tmp_path / "s", {"mha": BASE[:2], "gqa": BASE[:2]})
    alone = table(tmp_path)
    write_loose(tmp_path, "gqa", GOOD)
    write_loose(tmp_path, "mla", GOOD * 3, {"optimizer.lr": 0.5})
    arms = table(tmp_path)
    columns = ["apart", "score", "verdict", "runs"]
    assert arms.loc[alone.index, columns].equals(alone[columns])
    assert arms["seeds"]["gqa, outside the study"] == 4
    assert arms["difference"]["gqa, outside the study"] == pytest.approx(-0.5, abs=1e-3)


def test_a_later_version_in_a_studys_folder_is_loose(tmp_path):
    write_study(tmp_path, {"mha": BASE, "gqa": BASE}, axes=["trainer.max_steps"])
    longer = {"trainer.max_steps": 3000}
    later = write_run(tmp_path, "gqa", 0, 1.0, longer, name="gqa/seed-0", version=1)
    assert list(table(tmp_path).index) == ["mha", "gqa"]
    arms = table(later, tmp_path)
    assert arms["score"].tolist() == pytest.approx([2.15, 2.15, 1.0])
    assert "3000, not 1000" in arms["apart"]["gqa, outside the study"]


def test_each_of_several_studies_keeps_its_own_rules(tmp_path):
    longer = {"mqa": {"trainer.max_steps": 3000}}
    one, two = tmp_path / "one/s", tmp_path / "two/s"
    write_study(one, {"gqa": BASE, "mqa": GOOD}, longer, axes=["trainer.max_steps"])
    write_study(two, {"gqa": BAD, "mqa": GOOD, "mla": [*GOOD[:3], DIVERGED]}, longer)
    both = zoo.compare(tmp_path)
    assert both.arms[["group", "arm", "verdict"]].values.tolist() == [
        ["one/s", "mqa", "better"],
        ["one/s", "gqa", "baseline"],
        ["two/s", "gqa", "baseline"],
        ["two/s", "mla", "failed"],
        ["two/s", "mqa", "baseline"],
    ]
    assert both.runs["run"].is_unique


@pytest.mark.parametrize("lost", [DIVERGED, CRASHED, math.nan, math.inf, -math.inf])
def test_survivors_give_no_verdict_and_no_place_on_the_front(tmp_path, lost):
    write_study(tmp_path, {"mha": BASE, "flaky": [*GOOD[:3], lost]})
    arms = table(tmp_path)
    assert arms[["verdict", "on_front", "seeds"]].values.tolist() == [
        ["baseline", True, 4],
        ["failed", False, 3],
    ]
    assert arms["difference"].isna().all()
    assert "flaky failed at seed 3" in str(zoo.compare(tmp_path))
    assert verdicts(tmp_path, baseline="flaky") == {"mha": "baseline failed", "flaky": "baseline"}


def test_a_seed_that_is_only_unfinished_is_no_failure(tmp_path):
    write_study(tmp_path, {"mha": BASE, "good": [*GOOD[:2], None, None]})
    write_run(tmp_path, "good", 2, 9.0, name="good/seed-2", step=100, status="running")
    assert zoo.compare(tmp_path).arms["verdict"].tolist() == ["better", "baseline", "baseline"]


def test_a_loose_failure_counts_against_its_own_arm_until_its_seed_is_run_again(tmp_path):
    write_loose(tmp_path, "mha", BASE, cost={"cache_per_token": 64})
    write_loose(tmp_path, "mine", GOOD[:3])
    failed = {"status": "failed", "step": 40}
    write_run(tmp_path, "mine", 3, 9.0, {"optimizer.lr": 9}, **failed)
    write_run(tmp_path, "mine", 3, 9.0, version=1, source="before a fix", **failed)
    assert verdicts(tmp_path)["mine"] == "better"
    os.utime(write_run(tmp_path, "mine", 3, 9.0, version=2, **failed) / "run.json", (0, 0))
    assert verdicts(tmp_path)["mine"] == "failed"
    write_run(tmp_path, "mine", 3, GOOD[3], version=3)
    assert verdicts(tmp_path)["mine"] == "better"


@pytest.mark.parametrize(
    ("baseline", "control", "blind"),
    [
        (BASE, BAD, False),
        (BASE, [*BAD[:3], DIVERGED], True),
        (BASE, [DIVERGED] * 4, True),
        (BASE, [None] * 4, True),
        ([*BASE[:3], DIVERGED], BAD, True),
    ],
)
def test_a_control_that_was_not_measured_shows_nothing(tmp_path, baseline, control, blind):
    losses = {"mha": baseline, "gqa": GOOD, "block-local": control}
    write_study(tmp_path, losses, {"block-local": LOCAL})
    assert ("cannot rank" in " ".join(zoo.compare(tmp_path).notes)) == blind
    assert table(tmp_path).loc["gqa", ["verdict", "on_front"]].eq(["better", True]).all() != blind


def test_runs_that_cannot_rank_give_a_verdict_to_the_control_alone(tmp_path):
    write_study(tmp_path, {"mha": BASE, "gqa": GOOD, "block-local": GOOD}, {"block-local": LOCAL})
    assert verdicts(tmp_path) == {"mha": "baseline", "gqa": "cannot rank", "block-local": "better"}
    assert not table(tmp_path)[["on_front", "may_be_on_front"]].any(axis=None)


def test_a_routed_baseline_must_beat_the_control_too(tmp_path):
    write_loose(tmp_path, "local", GOOD, LOCAL)
    write_loose(tmp_path, "moba", BASE, {"model.routing": {"block_size": 4, "top_k": 2}})
    assert "moba is not shown to beat local" in zoo.compare(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("by_rate", "expected"),
    [
        ([BAD, [*GOOD[:3], DIVERGED]], ["worse", 1, 4]),
        ([BAD, [*GOOD[:3], (1.0, math.nan)]], ["worse", 1, 4]),
        ([GOOD, [DIVERGED] * 4], ["better", 1, 4]),
        ([[DIVERGED, *GOOD[1:]], [*GOOD[:3], DIVERGED]], ["failed", 2, 3]),
        ([BAD, [CRASHED] * 4], ["failed", 1, 4]),
        ([BAD, [*GOOD[:3], None]], ["better", 2, 3]),
    ],
)
def test_a_search_rules_out_a_rate_that_diverged_and_no_other(tmp_path, by_rate, expected):
    write_study(tmp_path, {"mha": [BASE, BAD], "mine": by_rate}, learning_rates=[1, 2])
    assert table(tmp_path).loc["mine", ["verdict", "optimizer.lr", "seeds"]].tolist() == expected


def test_a_baseline_whose_best_rate_is_still_to_come_is_not_beaten(tmp_path):
    losses = {"mha": [BAD, [None] * 4], "mine": [BASE, BASE]}
    write_study(tmp_path, losses, learning_rates=[1, 2])
    assert verdicts(tmp_path) == {"mine": "baseline"}


def test_the_trainers_own_error_is_read_as_divergence(lab):
    error = lab.error("fit", "--config", "small.yaml", "--name", "wild", "--optimizer.lr", "1e30")
    (lab.logs("wild") / results.ERROR).write_text(error)  # as a sweep's worker does
    (run,) = results.find(["logs"])
    assert run.diverged


def test_figures_leave_out_a_failed_arm_and_say_so(tmp_path):
    write_study(tmp_path, {"mha": BASE, "flaky": [*GOOD[:3], DIVERGED]})
    assert list(drawn(tmp_path, kind="curves")) == ["mha"]
    points = drawn(tmp_path, kind="points", front=True)
    assert list(points) == ["mha", "front"]
    assert points["front"].get_ydata() == pytest.approx([2.15])
    (picture,) = figures.draw(compare(results.find([tmp_path])), ["svg"])
    assert b"a seed failed: flaky" in picture.files["svg"]


def test_no_difference_is_drawn_from_a_failed_baseline(tmp_path):
    write_study(tmp_path, {"mha": [*BASE[:3], DIVERGED], "gqa": GOOD})
    assert not drawn(tmp_path, kind="positions", relative=True)
    assert len(drawn(tmp_path, kind="differences")) == 1  # the line at zero


@pytest.mark.parametrize("largest", [[1.0, DIVERGED], [DIVERGED, DIVERGED]])
def test_no_law_is_fitted_to_the_sizes_that_survived_or_to_loose_runs(tmp_path, largest):
    losses = {f"{n}/{arm}": [4.0 - n] * 2 for n in (1, 2, 3) for arm in ("mha", "flaky")}
    settings = {key: {"trainer.max_steps": 1000 * int(key[0])} for key in losses}
    scaling = {"laws": [{"kind": "scaling"}]}
    write_study(tmp_path / "s", losses | {"3/flaky": largest}, settings, figures=scaling)
    fits = zoo.compare(tmp_path).fits
    assert set(fits["arm"]) == {"mha"}
    write_run(tmp_path, "mha", 0, 9.0, {"trainer.max_steps": 9000})
    assert zoo.compare(tmp_path).fits.equals(fits)


def rewrite(folder, change):
    for file in folder.rglob("run.json"):
        change(record := json.loads(file.read_text()))
        file.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("metric", "verdict"),
    [("perf/tokens_per_s", "worse"), ("val/accuracy", "worse"), ("val/accuracy/loss", "better")],
)
def test_speed_and_accuracy_are_better_when_higher(tmp_path, metric, verdict):
    write_study(tmp_path, {"mha": BASE, "lower": GOOD}, metric=metric)
    rewrite(
        tmp_path, lambda record: record["results"].update({metric: record["results"]["val/loss"]})
    )
    assert verdicts(tmp_path)["lower"] == verdict


def test_the_front_takes_more_speed_to_be_better(tmp_path):
    write_run(tmp_path, "slow", 0, 2.1, results={"perf/tokens_per_s": 10})
    write_run(tmp_path, "fast", 0, 2.0, results={"perf/tokens_per_s": 20})
    front = drawn(tmp_path, kind="points", x="perf/tokens_per_s", front=True)["best means"]
    assert list(front.get_xdata()) == [20]


@pytest.mark.parametrize(("metric", "together"), [("val/loss", False), ("val/bits_per_byte", True)])
def test_tokenizers_are_ranked_together_only_by_the_byte(tmp_path, metric, together):
    write_study(tmp_path, {"bpe": BASE, "bytes": GOOD}, axes=["data.tokenizer"], metric=metric)
    rewrite(tmp_path / "bpe", lambda record: record["data"].update(tokenizer="bpe:512"))
    assert (table(tmp_path)["apart"].nunique() == 1) == together


def test_a_study_can_rank_by_what_a_callback_logs(tmp_path):
    write_study(tmp_path, {"mha": [2.0], "gqa": [2.0]}, metric="mine/error")
    for arm, error in (("mha", 0.5), ("gqa", 0.25)):
        with (tmp_path / arm / "seed-0/version_0/metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": 1000, "mine/error": error}) + "\n")
            file.write(json.dumps({"step": 1001, "mine/error": 0}) + "\n")  # beyond its `tokens`
    assert table(tmp_path)["score"].to_dict() == {"gqa": 0.25, "mha": 0.5}


def test_picking_arms_by_folder_does_not_shed_the_control(tmp_path):
    losses = {"mha": BASE, "mqa": GOOD, "block-local": GOOD}
    write_study(tmp_path, losses, {"block-local": LOCAL})
    assert verdicts(tmp_path / "mha", tmp_path / "mqa") == verdicts(tmp_path)
    assert verdicts(tmp_path)["mqa"] == "cannot rank"
    assert verdicts(tmp_path / "mqa") == {"mqa": "baseline"}


def test_one_picked_arm_beside_a_loose_run_keeps_the_control(tmp_path):
    write_study(tmp_path / "s", {"mha": BASE, "block-local": GOOD}, {"block-local": LOCAL})
    write_loose(tmp_path / "loose", "mine", GOOD)
    assert verdicts(tmp_path / "s/mha", tmp_path / "loose")["mine"] == "cannot rank"


def test_a_group_that_has_not_started_shares_the_risk_already(tmp_path):
    def margin(folder, large):
        write_study(folder, {"small/mha": BASE, "small/mqa": GOOD} | large)
        return zoo.compare(folder).arms.query("group == 'small'")["margin"].max()

    early = margin(tmp_path / "early", {"large/mha": [None] * 4, "large/mqa": [None] * 4})
    late = margin(tmp_path / "late", {"large/mha": BASE, "large/mqa": GOOD})
    assert early == late > margin(tmp_path / "alone", {})


def test_picking_arms_by_folder_keeps_the_whole_studys_risk(tmp_path):
    arms = {"a/mha": BASE, "a/mqa": GOOD, "a/gqa": BAD, "b/mha": BASE, "b/mqa": GOOD}
    write_study(tmp_path / "whole", arms)
    write_study(tmp_path / "pair", {"a/mha": BASE, "a/mqa": GOOD})
    picked = zoo.compare(tmp_path / "whole/a/mha", tmp_path / "whole/a/mqa")
    assert "3 comparisons" in str(picked)
    assert picked.arms["margin"].max() > zoo.compare(tmp_path / "pair").arms["margin"].max()


def test_a_control_does_not_stand_in_for_a_baseline_that_crashed(tmp_path):
    losses = {"mha": [CRASHED] * 4, "moba": GOOD, "starved-cache": BAD}
    routed = {"model.routing": {"block_size": 4, "top_k": 2}}
    write_study(tmp_path, losses, {"moba": routed}, starved=True)
    assert verdicts(tmp_path) == {"moba": "baseline", "starved-cache": "worse"}


def test_luckier_seeds_do_not_put_the_baseline_above_an_arm_that_beats_it(tmp_path):
    write_study(tmp_path, {"mha": [*BASE, 1.0, 1.0], "mqa": [x + 0.4 for x in GOOD]})
    arms = table(tmp_path)
    assert arms["verdict"].to_dict() == {"mqa": "better", "mha": "baseline"}
    assert list(arms.index) == ["mqa", "mha"]
    assert arms["score"]["mqa"] - arms["score"]["mha"] == pytest.approx(arms["difference"]["mqa"])


def test_a_rate_that_diverges_at_a_further_seed_gives_way_to_one_with_fewer(tmp_path):
    losses = {"mha": [BASE[:3], [*GOOD, DIVERGED]], "mqa": [BAD[:3], BAD[:3]]}
    write_study(tmp_path, losses, learning_rates=[1e-3, 2e-3])
    assert table(tmp_path)["optimizer.lr"]["mha"] == 1e-3
    assert verdicts(tmp_path)["mqa"] == "worse"
    assert "the best learning rate of mha and mqa may not" in str(zoo.compare(tmp_path))
