import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import zoo
from tests.helpers import ROOT
from tests.studies.simulated import write_run
from tests.test_docs import run_code

RELEASED = ROOT / "tests/training/format_1/logs/study"


def test_a_released_study_gives_the_same_sheets(tmp_path):
    page = zoo.compare(RELEASED).write(tmp_path)
    assert page == tmp_path / "report.html"
    assert (tmp_path / "runs.csv").read_text() == (RELEASED / "report/runs.csv").read_text()
    now, then = (pd.read_csv(folder / "arms.csv") for folder in (tmp_path, RELEASED / "report"))
    assert now["margin"][1] > then.pop("margin")[1]  # it allows for seeds being added
    assert now["may_be_on_front"].equals(then.pop("on_front"))  # mha's lead is unresolved
    pd.testing.assert_frame_equal(now[then.columns], then)
    baseline = json.loads((tmp_path / "report.json").read_text())["arms"][0]
    assert (baseline["seeds"], baseline["difference"], baseline["on_front"]) == (2, None, False)


def test_curves_have_one_row_for_a_step_that_was_logged_in_several_lines():
    curves = zoo.compare(RELEASED).curves
    assert list(curves)[:7] == ["run", "group", "arm", "seed", "step", "tokens", "train/loss"]
    one = curves.query("arm == 'mha' and seed == 0")
    assert one[["step", "tokens"]].values.tolist() == [[4, 256], [8, 512], [12, 768]]
    assert one[["train/loss", "val/loss"]].values[-1] == pytest.approx([5.379533, 5.362685])
    assert len(curves) == 12


def test_frames_keep_their_columns_and_types_before_any_run_has_started(tmp_path):
    shutil.copy(RELEASED / "study.json", tmp_path)
    done, waiting = zoo.compare(RELEASED), zoo.compare(tmp_path)
    assert waiting.arms.empty
    assert waiting.curves.empty
    assert waiting.runs["tokens"].isna().all()
    pd.testing.assert_series_equal(waiting.arms.dtypes, done.arms.dtypes)
    pd.testing.assert_series_equal(waiting.runs.dtypes, done.runs.dtypes)
    assert [done.arms[key].dtype.kind for key in ("seeds", "margin", "on_front")] == list("ifb")
    assert "b_high" in waiting.fits
    done.write(tmp_path / "report")
    waiting.write()
    assert not (tmp_path / "report/arms.csv").exists()
    assert not [*tmp_path.glob("report/*.tex"), *tmp_path.glob("report/differences.*")]


def test_it_shows_what_the_command_prints_and_every_note(lab):
    write_run("logs", "mha", 0, 2.0, label="<b>=x</b>")
    write_run("logs", "local", 0, 2.0, {"model.routing": {"block_size": 4, "top_k": 1}})
    results = zoo.compare("logs")
    assert lab.zoo("compare", "logs") == f"{results}\nReport: logs/report/report.html\n"
    for words in ("cannot rank", "not tuned"):
        assert any(words in note for note in results.notes)
        assert words in results._repr_html_()
    assert "&lt;b&gt;=x" in results._repr_html_()
    assert "<b>" not in results._repr_html_()


def test_only_the_files_quote_formulas(tmp_path):
    write_run(tmp_path, "mha", 0, 2.0, label="=1+1")
    results = zoo.compare(tmp_path)
    sheet = pd.read_csv(results.write().with_name("runs.csv"))
    assert (sheet["arm"][0], results.runs["arm"][0]) == ("'=1+1", "=1+1")


def test_comparing_writes_nothing_and_needs_no_pytorch(tmp_path):
    write_run(tmp_path, "mha", 0, 2.0)
    before = set(tmp_path.rglob("*"))
    code = (
        "import sys, zoo; r = zoo.compare('.'); str(r), r.curves, r.fits, r._repr_html_();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert set(tmp_path.rglob("*")) == before


def test_the_manuals_code_runs(lab):
    shutil.copytree(RELEASED, "logs/study")
    assert run_code("docs/sweeps.md")["page"].samefile(Path("logs/report/report.html"))
