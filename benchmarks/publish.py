"""Redraw the figures and tables of docs/studies.md from the results in docs/results.

python -m benchmarks.publish                       # from those that are there
python -m benchmarks.publish logs/kv_designs-cpu   # first replace one with a finished sweep's
"""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from zoo.storage.records import METRICS, RECORD
from zoo.studies.judging import results
from zoo.studies.judging.comparison import Comparison, compare
from zoo.studies.judging.ranking import Arm, Ranking
from zoo.studies.reporting import figures, intervals, scaling
from zoo.studies.reporting.layout import Panel
from zoo.studies.reporting.names import short

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "studies.md"


def archives() -> list[Path]:
    return sorted(DOCS.glob("results/*.tar.xz"))


def keep(logs: Path) -> None:
    """Only what a report reads, to six digits, and without the paths of the machine."""
    runs = results.find([logs])
    design = runs[0].design
    if unfinished := [run.name for run in runs if run.status != "finished"]:
        raise SystemExit(f"Not finished: {', '.join(unfinished)}")
    with TemporaryDirectory() as scratch:
        home = Path(scratch, design.name)
        for run in runs:
            (folder := home / run.name).mkdir(parents=True)
            data = run.record["recipe"]["data"]
            data["path"], data["cache_dir"] = PurePath(data["path"]).name, None
            data["val"] = data["val"] and PurePath(data["val"]).name
            if PurePath(data["tokenizer"]).is_absolute():  # a stored model's, in the cache
                data["tokenizer"] = PurePath(data["tokenizer"]).name
            run.record["directory"], run.record["data"]["prepared"] = ".", None
            run.record["results"] = _rounded(run.record["results"])
            (folder / RECORD).write_text(json.dumps(run.record))
            lines = (
                {
                    k: v
                    for k, v in line.items()
                    if re.match("step|train/loss|val|perf/tokens_per_s", k)
                }
                for line in _rounded(run.metrics)
            )
            (folder / METRICS).write_text("".join(json.dumps(line) + "\n" for line in lines))
            shutil.copy(run.folder / results.SERVING, folder)
        shutil.copy(logs / results.MANIFEST, home)
        shutil.make_archive(str(DOCS / "results" / design.name), "xztar", scratch, design.name)


def _rounded(values: Any) -> Any:
    return json.loads(json.dumps(values), parse_float=lambda text: float(f"{float(text):.6g}"))


@contextmanager
def opened(archive: Path) -> Iterator[Comparison]:
    with TemporaryDirectory() as scratch:
        shutil.unpack_archive(archive, scratch, filter="data")
        yield compare(results.find([scratch]))


def with_tables(page: str, comparison: Comparison) -> str:
    """Each goes below a comment that names it."""
    name = comparison.design.name
    for mark, rows in {name: _arms(comparison), f"{name} fits": _fits(comparison)}.items():
        if rows:
            aligned = ["---" if key in _TEXT else "--:" for key in rows[0]]
            lines = [list(rows[0]), aligned, *(list(row.values()) for row in rows)]
            table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
            before, comment, after = page.partition(f"<!-- {mark} -->\n")
            if not comment:
                raise SystemExit(f"{PAGE} has no <!-- {mark} -->.")
            page = before + comment + table + re.sub(r"\A(\|.*\n)*", "", after)
    return page


_TEXT = "Group", "Arm", "Verdict", "Positions"


def _arms(comparison: Comparison) -> list[dict[str, str]]:
    rows = []
    for ranking in comparison.rankings:
        for arm in ranking.arms:
            gap, score = arm.difference, ranking.score(arm)
            rows.append(
                {
                    "Group": ranking.group,
                    "Arm": f"`{arm.name}`",
                    ranking.metric.replace("val/", "Validation "): f"{score:.3f}",
                    "Difference": intervals.text(gap, 3) if gap else "",
                    "Verdict": ranking.verdict(arm),
                    "Parameters": short(arm.mean("total_parameters")),
                    "Cache": f"{arm.mean('cache_bytes'):,.0f}",
                    "Reads": f"{arm.mean('attended_share'):.0%}",
                    "Published": _published(comparison, ranking, arm),
                }
            )
    varying = [key for key in rows[0] if len({row[key] for row in rows}) > 1]
    return [{key: row[key] for key in varying} for row in rows]


def _published(comparison: Comparison, ranking: Ranking, arm: Arm) -> str:
    """The value that a figure sets beside the arm's point, by name or by place on the axis."""
    for figure in comparison.design.figures.values():
        ours, theirs = Panel(**figure[0]), Panel(**figure[-1])
        if ours.kind == "points" and ours.group == ranking.group and not arm.is_control:
            series = {
                k: v for s in theirs.values.values() if isinstance(s, dict) for k, v in s.items()
            }
            known = series | theirs.values
            return str(known.get(arm.name) or known.get(f"{arm.mean(ours.x):g}", ""))
    return ""


def _fits(comparison: Comparison) -> list[dict[str, str]]:
    rows, families = [], scaling.families(comparison)
    for figure in comparison.design.figures.values():
        ours, theirs = Panel(**figure[0]), Panel(**figure[-1])
        for name, (a, b) in theirs.laws.items():
            tag = scaling.loss_tag(families[name][0], ours.sixteenth)
            row = {
                "Positions": tag.partition("/")[2] if ours.sixteenth else "all",
                "Arm": f"`{name}`",
            }
            for kind, dense in ("dense", True), ("real", False):
                law = scaling.fit(families[name], ours.sixteenth, dense)
                assert law is not None
                row[f"a, b: {kind} compute"] = (
                    f"{law.a:.3f}, {law.b:.3f} ± {law.b_high - law.b:.3f}"
                )
            rows.append(row | {"Published a, b": f"{a}, {b}"})
    return rows


if __name__ == "__main__":
    for given in sys.argv[1:]:
        keep(Path(given))
    for archive in archives():
        with opened(archive) as comparison:
            PAGE.write_text(with_tables(PAGE.read_text("utf-8"), comparison), "utf-8")
            study = comparison.design.name.removesuffix("-cpu")
            for picture in figures.draw(comparison, ["png"]):
                file = DOCS / "figures" / f"{study}-{picture.name}.png"
                if not picture.opens or file.name in PAGE.read_text("utf-8"):
                    file.write_bytes(picture.files["png"])
