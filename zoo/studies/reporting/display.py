"""A comparison's tables and notes, rounded for reading, and as text and Markdown."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from zoo import terminal
from zoo.studies.judging import by_condition, further
from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.ranking import Ranking
from zoo.studies.reporting import finding, intervals, names, tables

_STRIP = 41  # characters for an interval in the terminal
Columns = dict[str, pd.Series]


class Table(NamedTuple):
    """A column whose name starts with `>` is aligned right."""

    title: str
    cells: pd.DataFrame
    notes: list[str]


def as_text(comparison: Comparison) -> str:
    lines = [terminal.wrapped(finding.of_report(comparison)), "", *_differences(comparison)]
    for title, cells, notes in rounded(comparison, wide=False):
        if title:
            lines += [""] if lines[-1] else []
            lines.append(terminal.wrapped(title))
        lines += [terminal.table(cells.columns, cells.values), "", *map(terminal.wrapped, notes)]
        if notes and len(comparison.rankings) > 1:
            lines.append("")
    return "\n".join([*lines, *map(terminal.wrapped, comparison.notes)])


def _differences(comparison: Comparison) -> Iterator[str]:
    """The differences panel of each main ranking that has an interval."""
    for ranking in comparison.rankings:
        arms = ranking.sound_arms
        if not ranking.apart and _has_interval(ranking):
            strips = intervals.strips([arm.difference for arm in arms], _STRIP)
            axis = f"difference from {ranking.baseline.name}"
            rows = ((a.name, s, ranking.verdict(a)) for a, s in zip(arms, strips, strict=True))
            header = f"arm in {ranking.group}" if ranking.group else "arm"
            yield terminal.table([header, axis, "verdict"], rows)
            yield ""


def as_markdown(comparison: Comparison) -> str:
    parts = [names.as_markdown(finding.of_report(comparison))]
    for title, cells, notes in rounded(comparison, wide=False):
        headers = [header.removeprefix(">") for header in cells.columns]
        lines = [" | ".join(map(names.as_markdown, row)) for row in [headers, *cells.values]]
        lines.insert(1, " | ".join("---" for _ in headers))
        parts += [names.as_markdown(title), "\n".join(lines), *map(names.as_markdown, notes)]
    return "\n\n".join([*parts, *map(names.as_markdown, comparison.notes)])


def for_a_paper(ranking: Ranking) -> pd.DataFrame:
    """Without what depends on the machine."""
    arms = tables.arms([ranking])
    main, more = _costs(arms)
    of_the_machine = [">tokens/s", "kernel", ">decode/s", *(k for k in more if "÷" in k)]
    cells = pd.DataFrame(_quality(ranking, arms) | main | more)
    cells = cells.rename(columns={">cache B/tok": ">cache (bytes/token)"})
    return cells.drop(columns=["on front", *of_the_machine], errors="ignore")


def laws(comparison: Comparison) -> dict[str, pd.DataFrame]:
    """For each kind of compute, a row for each range of positions, and columns for each arm."""
    cells = {}
    for kind, fits in tables.fits(comparison).groupby("compute", sort=False):
        columns = {}
        for arm, law in fits.set_index("positions").groupby("arm", sort=False):
            for key in "ab":
                low, high = law[f"{key}_low"], law[f"{key}_high"]
                interval = _shown(low, " [{:.3f}, ", "") + _shown(high, "{:.3f}]", "")
                columns[f">{arm}: {key}"] = _shown(law[key], "{:.3f}") + interval
        cells[str(kind)] = pd.concat(columns, axis=1, sort=False).fillna("–").reset_index()
    return cells


def under_conditions(comparison: Comparison) -> Iterator[Table]:
    """For each group that has conditions, every arm's verdict under each, and under all."""
    for each in by_condition.repeats(comparison.rankings):
        rows = [[name, *each.verdicts(name), each.summary(name)] for name in each.rivals]
        headers = ["arm", *(f"under {condition}" for condition in each.rankings), "all conditions"]
        title = f"Verdicts against {each.first.baseline.name}{each.group and ' in '}{each.group}"
        notes = [
            f"{condition}: these runs cannot rank {'cache ' if r.blind_to_cache else ''}designs."
            for condition, r in each.known.items()
            if r.blind
        ]
        if rows:
            yield Table(f"{title}, by condition", pd.DataFrame(rows, columns=headers), notes)


def rounded(comparison: Comparison, wide: bool) -> Iterator[Table]:
    """Unless `wide`, they fit a terminal: costs get a table of their own, or are cut short."""
    yield from under_conditions(comparison)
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
    yield from further_scores(comparison)


def further_scores(comparison: Comparison) -> Iterator[Table]:
    for ranking, scores in further.scores(comparison.rankings):
        rows = []
        for score in scores:
            arm, gap = score.arm, score.difference
            instead = "baseline" if arm.name == ranking.baseline.name else "–"
            told = "failed" if arm.failed else intervals.text(gap) if gap else instead
            rows.append([score.tag, arm.name, f"{score.mean:.4f}", told, str(len(arm.runs))])
        cells = pd.DataFrame(rows, columns=["score", "arm", ">mean", ">difference", ">seeds"])
        yield Table(": ".join(filter(None, ("Further scores", ranking.title))), cells, [])


def _quality(ranking: Ranking, arms: pd.DataFrame) -> Columns:
    score = ranking.metric.replace("/", " ")
    columns = {"arm": arms["arm"], f">{score}": _shown(arms["score"], "{:.4f}")}
    if len(arms) > 1:
        known = (arm.difference for arm in ranking.arms)
        gaps = pd.Series([intervals.text(gap) if gap else "–" for gap in known])
        columns[">difference"] = gaps.mask(arms["verdict"] == "baseline", "baseline")
    if (arms["seeds"] > 1).any() or _has_interval(ranking) or ranking.failed:
        columns["verdict"] = arms["verdict"]
        columns[">seeds"] = _shown(arms["seeds"], "{}")
        possible = arms["may_be_on_front"].map({True: "maybe", False: ""})
        columns["on front"] = possible.mask(arms["on_front"], "yes")
    if ranking.design.learning_rates:
        columns[">lr"] = _shown(arms["optimizer.lr"], "{:g}")
    return columns


def _has_interval(ranking: Ranking) -> bool:
    return any(arm.difference and arm.difference.has_interval for arm in ranking.arms)


def _costs(arms: pd.DataFrame) -> tuple[Columns, Columns]:
    main = {">parameters": _shown(arms["parameters"])}
    if (arms["total_parameters"] != arms["parameters"]).any():
        main[">with tables"] = arms["total_parameters"].map(names.short)
    main[">cache B/tok"] = _shown(arms["cache_bytes"])
    main[">tokens/s"] = _shown(arms["perf/tokens_per_s"])
    main["kernel"] = arms["kernel"]
    more = {">FLOPs": _shown(arms["flops"], "{:.2e}")}
    if (arms["attended_share"] < 1).any():
        more[">attends"] = _shown(arms["attended_share"], "{:.0%}")
    if arms["cache_devices"].notna().any():
        more[f">cache÷{arms['cache_devices'].max():.0f}"] = _shown(arms["cache_bytes_per_device"])
        more[">decode/s"] = _shown(arms["decode_tokens_per_s"])
    return main, more


def _shown(numbers: pd.Series, form: str = "{:,.0f}", missing: str = "–") -> pd.Series:
    return numbers.map(form.format).astype(str).where(numbers.notna(), missing)
