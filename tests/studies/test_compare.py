import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.studies.simulated import write_run, write_study
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.reporting import scaling, style, tables
from zoo.studies.reporting.layout import Panel
from zoo.studies.reporting.names import as_folder
from zoo.studies.reporting.panels import Canvas

LOCAL = {"model.routing": {"block_size": 4, "top_k": 1}}


def compared(folder):
    return compare(results.find([folder]))


def write_arm(folder, arm, losses, settings=None, **fields):
    for seed, loss in enumerate(losses):
        write_run(folder, arm, seed, loss, settings, **fields)


def test_groups_controls_and_awaited_arms_share_one_risk(tmp_path):
    losses = {"a/mha": [2.0, 2.1, 2.2], "a/gqa": [2.01, 2.1, 2.23]}
    write_study(tmp_path / "alone", losses)
    losses |= {"a/block-local": [2.3, 2.3, 2.4], "b/mha": [2.0] * 3, "b/mla": [None] * 3}
    write_study(tmp_path / "among", losses, {"a/block-local": LOCAL})
    alone, among = (compared(tmp_path / name).rankings[0] for name in ("alone", "among"))
    assert "the report's 3 comparisons" in " ".join(among.notes)
    widening = among.arms[1].difference.margin / alone.arms[1].difference.margin
    assert widening == pytest.approx(3**0.5, rel=0.02)  # as Student's grows with two degrees


def test_a_place_on_the_front_is_won_and_lost_only_by_resolved_differences(lab):
    write_arm("logs", "mha", [2.0, 2.1, 2.2], cost={"cache_per_token": 64})
    write_arm("logs", "mqa", [2.002, 2.099, 2.201], cost={"cache_per_token": 8})
    write_arm("logs", "gqa", [2.101, 2.2, 2.299], cost={"cache_per_token": 16})
    write_arm("logs", "mla", [1.901, 2.0, 2.099], cost={"cache_per_token": 128})
    write_arm("logs", "undecodable", [1.0, 1.101, 1.2], decodes=False)

    def front(**options):
        arms = zoo.compare("logs", baseline="mha", **options).arms
        return [set(arms.query(column)["arm"]) for column in ("on_front", "may_be_on_front")]

    assert front() == [{"mqa", "mla"}, {"mqa", "mla", "mha"}]
    assert front(smallest_difference=0.02) == [{"mqa", "mla"}] * 2
    assert " maybe" in str(zoo.compare("logs", baseline="mha"))


def test_the_report_says_when_runs_either_learn_or_do_not(tmp_path):
    arms = {"mha": [0.99, 0.98, 0.99], "mfa": [0.97, 0.2, 0.21], "gta": [0.58, 0.6, 0.59]}
    for arm, scores in arms.items():
        for seed, score in enumerate(scores):
            write_run(tmp_path, arm, seed, 2.0, results={"val/accuracy": score})
    runs = {f"{arm}-{seed}/version_0": ["", arm] for arm in arms for seed in range(3)}
    manifest = {"runs": runs, "baselines": {"": "mha"}, "metric": "val/accuracy"}
    (tmp_path / "study.json").write_text(json.dumps(manifest))
    printed = " ".join(str(zoo.compare(tmp_path)).split())
    assert "mfa learnt with 1 of 3 seeds" in printed
    assert "gta learnt" not in printed
    assert "to +0.0133) unresolved" in printed


def test_pairing_resolves_a_gap_far_smaller_than_the_spread_of_seeds(tmp_path):
    write_arm(tmp_path, "mha", [2.0, 2.2, 2.4], cost={"cache_per_token": 64})
    write_arm(tmp_path, "good", [1.99, 2.1901, 2.3899])
    write_arm(tmp_path, "noisy", [2.1, 2.15, 2.45])
    (ranking,) = compared(tmp_path).rankings
    assert tables.arms([ranking])[["arm", "verdict", "may_be_on_front"]].values.tolist() == [
        ["good", "better", True],
        ["mha", "baseline", False],
        ["noisy", "unresolved", True],
    ]
    assert "noisy, over 100 seeds" in " ".join(ranking.notes)


@pytest.mark.parametrize(
    ("settings", "fields", "named"),
    [
        ({"optimizer.lr": 0.5}, {}, "optimizer.lr is 0.5, not 0.002"),
        ({"model.ffn_dim": 64}, {}, "model.ffn_dim is 64"),
        ({"data.eval_tokens": 7}, {}, "data.eval_tokens is 7"),
        ({}, {"precision": "bf16-mixed"}, "trainer.precision is bf16-mixed"),
        ({}, {"data": {"fingerprint": "f00", "tokenizer": "bytes"}}, "data fingerprint is f00"),
        ({}, {"step": 400, "status": "stopped"}, "tokens seen is 12800, not 32000"),
        ({}, {"changes": [{"setting": "optimizer.lr", "from": 1, "step": 5}]}, "on resuming"),
    ],
)
def test_unequal_runs_are_ranked_apart_with_the_reason(tmp_path, settings, fields, named):
    write_arm(tmp_path, "mha", [2.0, 2.1])
    write_run(tmp_path, "cheat", 0, 1.0, settings, **fields)
    main, other = compared(tmp_path).rankings
    assert [arm.name for arm in main.arms + other.arms] == ["mha", "cheat"]
    assert named in other.apart


def test_attention_kernel_paths_and_declared_axes_may_differ(tmp_path):
    free = {"model.kernel": "reference", "data.path": "moved.txt", "data.micro_batch_size": 1}
    settings = {"other": LOCAL | free | {"trainer.max_steps": 2000}}
    for name, axes, count in (("held", [], 2), ("freed", ["trainer.max_steps"], 1)):
        write_study(tmp_path / name, {"mha": [2.0], "other": [2.0]}, settings, axes=axes)
        assert len(compared(tmp_path / name).rankings) == count


def test_a_repeat_is_no_second_seed_and_edited_source_is_another_arm(tmp_path):
    write_run(tmp_path, "mine", 0, 2.0, source="aaa")
    write_run(tmp_path, "mine", 0, 2.0, source="aaa", version=1)
    write_run(tmp_path, "mine", 1, 3.0, source="bbb")
    (ranking,) = compared(tmp_path).rankings
    arms = [(arm.name, len(arm.runs)) for arm in ranking.arms]
    assert arms == [("mine, source aaa", 1), ("mine, source bbb", 1)]


@pytest.mark.parametrize(
    ("control", "blind"),
    [([2.3, 2.41, 2.5], False), ([1.7, 1.81, 1.9], True), ([2.0, 2.3, 2.2], True), ([3.0], True)],
)
def test_full_attention_must_beat_the_control(tmp_path, control, blind):
    write_arm(tmp_path, "mha", [2.0, 2.1, 2.2])
    write_arm(tmp_path, "local", control, LOCAL)
    assert ("cannot rank" in " ".join(compared(tmp_path).rankings[0].notes)) == blind


@pytest.mark.parametrize("metric", ["val/loss", "test/loss"])
def test_rates_are_chosen_on_validation_and_reported_on_test(tmp_path, metric):
    scores = {"a": [[(3, 1)], [(2, 5)], [(4, 1)]], "b": [[(4, 1)], [(3, 1)], [(2, 6)]]}
    write_study(tmp_path, scores, learning_rates=[1, 2, 3], metric=metric)
    (ranking,) = compared(tmp_path).rankings
    assert tables.arms([ranking])[["optimizer.lr", "score"]].values.tolist() == [[2, 5], [3, 6]]
    assert [note[0] for note in ranking.notes if "edge" in note] == ["b"]


def test_laws_are_recovered_from_runs_by_position_and_by_kind_of_compute(tmp_path):
    for size in range(1, 6):
        compute = 3.0**size
        dense = compute * scaling.PFLOPS_DAY / 32_000
        ranges = {  # as for a probe, which scores only the second half
            f"val_by_position/{2 * n:02}-{2 * n + 1:02}": 2 * compute ** (-n / 100)
            for n in range(8, 16)
        }
        cost = {"dense_flops_per_token": dense, "flops_per_token": dense / 4}
        shape = {"data.seq_len": 32, "data.batch_size": 1}
        write_run(
            tmp_path, "mha", 0, 3 * compute**-0.07, shape, cost, results=ranges, name=str(size)
        )
    runs = {f"{size}/version_0": [str(size), "mha"] for size in range(1, 6)}
    manifest = {"runs": runs, "figures": {"laws": [{"kind": "scaling"}]}}
    (tmp_path / "study.json").write_text(json.dumps(manifest))
    comparison = compared(tmp_path)
    assert scaling.fit(scaling.families(comparison)["mha"], 1, dense=True) is None
    fits = scaling.fits(comparison)
    laws = {(fit["positions"], fit["compute"]): (fit["a"], fit["b"]) for fit in fits}
    assert laws["all", "dense"] == pytest.approx((3, 0.07))
    assert laws["all", "real"] == pytest.approx((3 * 4**-0.07, 0.07))
    assert laws["30-31", "dense"] == pytest.approx((2, 0.15))


def test_differences_show_their_intervals_and_marks_never_coincide(tmp_path):
    for seed, gap in enumerate([0.1, 0.2, 0.3]):
        write_run(tmp_path, "mha", seed, 2.0, cost={"cache_per_token": 64})
        for name in ("mla", "gla2"):
            write_run(tmp_path, name, seed, 2.0 + gap, cost={"cache_per_token": 8})
    comparison = compared(tmp_path)
    (ranking,) = comparison.rankings

    def drawn(kind):
        ax = Figure().add_subplot()
        getattr(Canvas(ax, Panel(kind), comparison, ranking, style.styles(ranking.arms)), kind)()
        return [list(line.get_xdata()) for line in ax.lines]

    margin = ranking.arms[-1].difference.margin
    assert drawn("differences")[1] == pytest.approx([0.2 - margin, 0.2 + margin])
    (one,), (other,), _ = sorted(drawn("points"))
    assert one < 16 < other == pytest.approx(32 - one)


def test_names_stay_text_in_every_output(lab):
    hostile = ["=1+1", "<script>alert(1)</script>", r"$\oops{$", "../../../up", "[bold]a|b"]
    for n, name in enumerate(hostile):
        write_run("logs", "mha", 0, 2 + n / 10, label=name, name=f"@run{n}")
    printed, out = lab.zoo("compare", "logs"), Path("logs/report")
    assert all(name in printed for name in hostile)
    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    with (out / "arms.csv").open() as file:
        first = next(csv.DictReader(file))
    assert (first["arm"], first["runs"]) == ("'=1+1", "'@run0/version_0")
    assert [arm["arm"] for arm in json.loads((out / "report.json").read_text())["arms"]] == hostile
    assert len(list(out.glob("mean/*/events.*"))) == len(hostile)
    board = EventAccumulator(str(out)).Reload()
    assert board.Images("figures/overview")[0].encoded_image_string[1:4] == b"PNG"
    assert b"<script" not in board.Tensors("ranking")[0].tensor_proto.string_val[0]
    curve = EventAccumulator(str(out / "mean/=1+1")).Reload().Scalars("by_tokens/val/loss")
    assert (curve[-1].step, curve[-1].value) == (32_000, 2)


def test_different_names_get_different_folders():
    names = ["a b", "a-b", "a/b", "A-b", "a,b", "a, b", "..", ".", "", "x" * 300, "x" * 301]
    folders = {as_folder(name).lower() for name in names}
    assert len(folders) == len(names)
    assert all(Path(folder).name == folder != ".." and len(folder) < 100 for folder in folders)


def test_one_seed_runs_fit_a_terminal_and_need_no_pytorch(tmp_path):
    cost = {"parameters": 623_488, "cache_per_token": 768}
    for label in ("gqa", "mla", "moba, top-3 of 16-blocks"):
        write_run(tmp_path, label, 0, 2.0, cost=cost)
    code = "import sys, zoo.cli; zoo.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "compare", "."]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert max(map(len, printed.stdout.splitlines())) <= 100
    for words in ("val loss", "623,488", "1,536", "tokens/s", "torch", "no interval", "not tuned"):
        assert words in printed.stdout


def test_mistakes_are_named(lab):
    assert "no run in nowhere" in lab.error("compare", "nowhere")
    write_run("logs", "mha", 0, 2.0)
    assert "Did you mean 'mha'" in lab.error("compare", "logs", "--baseline", "mhaa")
