"""A comparison's numbers: whole for files, and rounded for reading."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from zoo.storage.records import kernel_names
from zoo.studies.comparison import Arm, Comparison, Ranking
from zoo.studies.names import short

Row = dict[str, Any]
_MEANS = (
    *("optimizer.lr", "tokens", "parameters", "total_parameters", "flops", "dense_flops"),
    *("attended_share", "cache_per_token", "cache_per_device", "cache_devices"),
    *("perf/tokens_per_s", "decode_tokens_per_s", "decode_context"),
)


class Table(NamedTuple):
    """A header that starts with `>` is aligned right."""

    title: str
    headers: list[str]
    cells: list[list[str]]
    notes: list[str]


def rows(ranking: Ranking) -> list[Row]:
    """One for each arm. What is not known is None."""
    return [known(_row(ranking, arm)) for arm in ranking.arms]


def known(row: Row) -> Row:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def _row(ranking: Ranking, arm: Arm) -> Row:
    gap = arm.difference
    return {
        "group": ranking.group,
        "apart": ranking.apart,
        "arm": arm.name,
        "seeds": len(arm.runs),
        "metric": ranking.metric,
        "score": arm.mean(ranking.metric),
        "difference": gap.mean if gap else None,
        "margin": gap.margin if gap else None,
        "verdict": ranking.verdict(arm),
        "on_front": arm.on_front,
        **{key: arm.mean(key) for key in _MEANS},
        "kernel": ", ".join(dict.fromkeys(kernel_names(run.record) for run in arm.runs)),
        "runs": "; ".join(run.name for run in arm.runs),
    }


def run_rows(comparison: Comparison) -> list[Row]:
    tags = dict.fromkeys(["val/loss", *(ranking.metric for ranking in comparison.rankings)])
    return [
        known(
            {"run": run.name, "group": run.group, "arm": run.arm, "status": run.status}
            | {key: run.number(key) for key in ("seed_everything", "optimizer.lr", "tokens", *tags)}
        )
        for run in comparison.runs
    ]


def readable(comparison: Comparison, wide: bool) -> list[Table]:
    """Unless `wide`, they fit a terminal: costs get a table of their own, or are cut short."""
    tables = []
    for ranking in comparison.rankings:
        arms, title = rows(ranking), ranking.group
        if ranking.apart:
            title = f"{title}{': ' * bool(title)}Ranked apart, because {ranking.apart}."
        quality = _quality(ranking, arms, bool(comparison.design.learning_rates))
        main, more = _costs(arms)
        if wide:
            parts = [quality | main | more]
        elif ">seeds" in quality or ">decode/s" in more:
            parts = [quality, {"arm": quality["arm"]} | main | more]
        else:
            parts = [quality | main]
        for columns in parts:
            cells = [[show(arm) for show in columns.values()] for arm in arms]
            notes = ranking.notes if columns is parts[-1] else []
            tables.append(Table(title * (columns is parts[0]), list(columns), cells, notes))
    return tables


Columns = dict[str, Callable[[Row], str]]


def _cell(key: str, style: str | Callable[[float], str] = "") -> Callable[[Row], str]:
    def show(row: Row) -> str:
        if row[key] is None:
            return "–"
        return format(row[key], style) if isinstance(style, str) else style(row[key])

    return show


def _quality(ranking: Ranking, arms: list[Row], searched: bool) -> Columns:
    def gap(row: Row) -> str:
        margin = "" if row["margin"] is None else f" ± {row['margin']:.4f}"
        return "baseline" if row["difference"] is None else f"{row['difference']:+.4f}{margin}"

    columns = {"arm": _cell("arm"), f">{ranking.metric.replace('/', ' ')}": _cell("score", ".4f")}
    if len(arms) > 1:
        columns[">difference"] = gap
    if any(arm["seeds"] > 1 for arm in arms):
        columns |= {"verdict": _cell("verdict"), ">seeds": _cell("seeds")}
        columns["on front"] = lambda row: "yes" * row["on_front"]
    return columns | ({">lr": _cell("optimizer.lr", "g")} if searched else {})


def _costs(arms: list[Row]) -> tuple[Columns, Columns]:
    main = {">parameters": _cell("parameters", ",.0f")}
    if any(arm["total_parameters"] != arm["parameters"] for arm in arms):
        main[">with tables"] = _cell("total_parameters", short)
    main |= {
        ">cache/token": _cell("cache_per_token", ",.0f"),
        ">tokens/s": _cell("perf/tokens_per_s", ",.0f"),
        "kernel": _cell("kernel"),
    }
    more = {">FLOPs": _cell("flops", ".2e")}
    if any(arm["attended_share"] < 1 for arm in arms):
        more[">attends"] = _cell("attended_share", ".0%")
    if served := next((arm for arm in arms if arm["cache_devices"]), None):
        more[f">cache÷{served['cache_devices']:.0f}"] = _cell("cache_per_device", ",.0f")
        more[">decode/s"] = _cell("decode_tokens_per_s", ",.0f")
    return main, more
