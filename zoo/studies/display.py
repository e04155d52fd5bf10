"""A comparison's tables and notes, rounded for reading: as text, HTML and Markdown."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd

from zoo import terminal
from zoo.studies import names, tables
from zoo.studies.comparison import Comparison
from zoo.studies.ranking import Ranking

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)
Columns = dict[str, pd.Series]


class Table(NamedTuple):
    """A column whose name starts with `>` is aligned right."""

    title: str
    cells: pd.DataFrame
    notes: list[str]


def as_text(comparison: Comparison) -> str:
    lines = []
    for title, cells, notes in _tables(comparison, wide=False):
        if title:
            lines.append(terminal.wrapped(title))
        lines += [terminal.table(cells.columns, cells.values), "", *map(terminal.wrapped, notes)]
        if notes and len(comparison.rankings) > 1:
            lines.append("")
    return "\n".join([*lines, *map(terminal.wrapped, comparison.notes)])


def as_html(comparison: Comparison) -> str:
    template = TEMPLATES.get_template("rankings.html.jinja")
    return template.render(tables=_tables(comparison, wide=True), notes=comparison.notes)


def as_markdown(comparison: Comparison) -> str:
    parts = []
    for title, cells, notes in _tables(comparison, wide=False):
        headers = [header.removeprefix(">") for header in cells.columns]
        lines = [" | ".join(map(names.as_markdown, row)) for row in [headers, *cells.values]]
        lines.insert(1, " | ".join("---" for _ in headers))
        parts += [names.as_markdown(title), "\n".join(lines), *map(names.as_markdown, notes)]
    return "\n\n".join([*parts, *map(names.as_markdown, comparison.notes)])


def _tables(comparison: Comparison, wide: bool) -> Iterator[Table]:
    """Unless `wide`, they fit a terminal: costs get a table of their own, or are cut short."""
    for ranking in comparison.rankings:
        arms = tables.arms([ranking])
        quality = _quality(ranking, arms)
        main, more = _costs(arms)
        if wide:
            yield Table(ranking.title, pd.DataFrame(quality | main | more), ranking.notes)
        elif ">seeds" in quality or ">decode/s" in more:
            yield Table(ranking.title, pd.DataFrame(quality), [])
            yield Table("", pd.DataFrame({"arm": arms["arm"]} | main | more), ranking.notes)
        else:
            yield Table(ranking.title, pd.DataFrame(quality | main), ranking.notes)


def _quality(ranking: Ranking, arms: pd.DataFrame) -> Columns:
    score = ranking.metric.replace("/", " ")
    columns = {"arm": arms["arm"], f">{score}": _shown(arms["score"], "{:.4f}")}
    if len(arms) > 1:
        gaps = _shown(arms["difference"], "{:+.4f}") + [
            arm.difference.interval(4) if arm.difference else "" for arm in ranking.arms
        ]
        columns[">difference"] = gaps.mask(arms["verdict"] == "baseline", "baseline")
    if (arms["seeds"] > 1).any() or arms["margin"].notna().any() or ranking.failed:
        columns["verdict"] = arms["verdict"]
        columns[">seeds"] = _shown(arms["seeds"], "{}")
        possible = arms["may_be_on_front"].map({True: "maybe", False: ""})
        columns["on front"] = possible.mask(arms["on_front"], "yes")
    if ranking.design.learning_rates:
        columns[">lr"] = _shown(arms["optimizer.lr"], "{:g}")
    return columns


def _costs(arms: pd.DataFrame) -> tuple[Columns, Columns]:
    main = {">parameters": _shown(arms["parameters"])}
    if (arms["total_parameters"] != arms["parameters"]).any():
        main[">with tables"] = arms["total_parameters"].map(names.short)
    main[">cache/token"] = _shown(arms["cache_per_token"])
    main[">tokens/s"] = _shown(arms["perf/tokens_per_s"])
    main["kernel"] = arms["kernel"]
    more = {">FLOPs": _shown(arms["flops"], "{:.2e}")}
    if (arms["attended_share"] < 1).any():
        more[">attends"] = _shown(arms["attended_share"], "{:.0%}")
    if arms["cache_devices"].notna().any():
        more[f">cache÷{arms['cache_devices'].max():.0f}"] = _shown(arms["cache_per_device"])
        more[">decode/s"] = _shown(arms["decode_tokens_per_s"])
    return main, more


def _shown(numbers: pd.Series, form: str = "{:,.0f}", missing: str = "–") -> pd.Series:
    return numbers.map(form.format).where(numbers.notna(), missing)
