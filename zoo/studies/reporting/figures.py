"""Choose a report's figures, lay out their panels, and render each as PNG, SVG and PDF."""

import io
import math
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from zoo.studies.judging import exams
from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.ranking import STANDING_IN, Ranking
from zoo.studies.reporting import spending, style, trends
from zoo.studies.reporting.layout import Panel
from zoo.studies.reporting.panels import Canvas, say

COLUMNS = 3
MOST_SETS = 6  # of default figures
OPENING, BY_SIZE = "differences", "by-size"
_BLIND = {
    False: "cannot rank designs: a control is not shown to be worse.",
    True: "cannot rank cache designs: a starved cache is not shown to be worse.",
}
UNASKED = "lengths", "rates"  # kinds of panel that get a figure unless the study draws them
_WIDTH, _HEIGHT, _ROW = 4.8, 3.6, 0.17  # inches of a panel, and of a line in a legend or caption
FORMATS: dict[str, Any] = {  # without dates, so that the same runs give the same files
    "png": {"dpi": 150},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
Parts = list[tuple[Panel, Ranking | None]]


class Picture(NamedTuple):
    """`files` are by suffix. The picture that `opens` a report shows the differences."""

    name: str
    files: dict[str, bytes]
    opens: bool


def draw(
    comparison: Comparison, formats: Collection[str] = FORMATS, only_opening: bool = False
) -> Iterator[Picture]:
    """Runs that are ranked apart never share a panel."""
    rankings = comparison.rankings
    baselines = {ranking.baseline.name for ranking in rankings}
    looks = style.styles((arm for ranking in rankings for arm in ranking.arms), baselines)
    figures, opening = _chosen(comparison), OPENING
    while opening in figures:  # the study's own has that name
        opening += "-all"
    figures = {opening: _differences(rankings)} | ({} if only_opening else figures)
    for name, parts in figures.items():
        if parts and rankings:
            with matplotlib.rc_context(style.RC):
                figure = _figure(parts, comparison, looks)
                files = {suffix: _rendered(figure, suffix) for suffix in formats}
            yield Picture(name, files, name == opening)


def _chosen(comparison: Comparison) -> dict[str, Parts]:
    """The study's figures, or else an overview of each ranking."""
    main = {ranking.group: ranking for ranking in comparison.rankings if not ranking.apart}
    first_group = next(iter(comparison.design.baselines), "")
    figures: dict[str, Parts] = {}
    for name, given in comparison.design.figures.items():
        panels = [Panel(**panel) for panel in given]
        figures[name] = [(p, main.get(p.group or first_group)) for p in panels]
    for n, ranking in enumerate([] if figures else comparison.rankings[:MOST_SETS]):
        figures[f"overview-{n + 1}" if n else "overview"] = _overview(ranking)
    sizes = BY_SIZE
    while sizes in figures:
        sizes += "-all"
    figures[sizes] = trends.size_panels(comparison.rankings)
    drawn = {panel.kind for parts in figures.values() for panel, _ in parts}
    for kind in UNASKED:
        if kind not in drawn:
            figures[f"{kind}-all" if kind in figures else kind] = _unasked(kind, main.values())
    return figures


def _unasked(kind: str, rankings: Collection[Ranking]) -> Parts:
    if kind == "rates":
        return [(Panel(kind, r.group), r) for r in rankings if r.design.learning_rates]
    return [
        (Panel(kind, ranking.group, relative=relative), ranking)
        for ranking in rankings
        for relative in ((False, True) if len(ranking.arms) > 1 else (False,))
        if ranking.design.lengths
    ]


def _differences(rankings: Sequence[Ranking]) -> Parts:
    judged = [r for r in rankings if not r.apart and any(arm.difference for arm in r.arms)]
    return [(Panel("differences", title=ranking.group), ranking) for ranking in judged]


def _overview(ranking: Ranking) -> Parts:
    """FLOPs and seconds get panels where they can show something that tokens do not."""
    arms, spent = ranking.sound_arms, ["tokens"]
    prices = [arm.mean("flops_per_token") for arm in arms]
    if prices and max(prices) > 1.02 * min(prices):
        spent.append("flops")
    if len(arms) > 1 and not spending.why_incomparable(run for arm in arms for run in arm.runs):
        spent.append("seconds")
    title = f"Ranked apart: {ranking.apart}" if ranking.apart else ranking.group
    logged = "val/loss" if exams.is_further(ranking.design.metric) else ranking.design.metric
    panels = [Panel("curves", title, x, logged, skip=0.1) for x in spent]
    panels.append(Panel("points", title, y=ranking.design.metric, front=True, log="x"))
    return [(panel, ranking) for panel in panels]


def _figure(parts: Parts, comparison: Comparison, looks: style.Looks) -> Figure:
    columns = 2 if len(parts) == 4 else min(COLUMNS, len(parts))
    rows = math.ceil(len(parts) / columns)
    figure = Figure()
    grid = figure.add_gridspec(rows, columns)
    for n, (panel, shown) in enumerate(parts):
        ax = figure.add_subplot(grid[n])
        if shown is None:
            say(ax, "No results to draw")
        else:
            _draw(Canvas(ax, panel, comparison, shown, looks))
    spans_groups = any(panel.kind in ("scaling", "sizes") for panel, _ in parts)
    main = [ranking for ranking in comparison.rankings if not ranking.apart]
    drawn = main if spans_groups else [shown for _, shown in parts if shown]
    caption = textwrap.wrap(_caption(drawn), 80 * columns)
    width, height = _panel_size(parts)
    under_panels, under_figure = _add_legends(figure, columns, _ROW * len(caption))
    height = rows * (height + under_panels) + under_figure
    figure.set_size_inches(columns * width, height)
    figure.text(0.5, 0.06 / height, "\n".join(caption), ha="center", size=8, color="0.3")
    # Once for all formats: laying out takes as long as rendering.
    bottom = under_figure / height
    ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08, rect=(0, bottom, 1, 1 - bottom)).execute(figure)
    return figure


def _panel_size(parts: Parts) -> tuple[float, float]:
    """Differences need a row for each arm, and room for names and verdicts at the sides."""
    arms = [len(r.arms) for panel, r in parts if r and panel.kind == "differences"]
    if len(arms) == len(parts):
        return 6.4 if len(parts) == 1 else 5.4, 1.2 + 0.26 * max(arms)
    return _WIDTH, max(_HEIGHT, 1.1 + 0.17 * max(arms, default=0))


def _add_legends(figure: Figure, columns: int, caption: float) -> tuple[float, float]:
    """One for all if a panel's legend covers the others'. Returns the inches that they need."""
    keys = {ax: named for ax in figure.axes if (named := _named_lines(ax))}
    merged: dict[str, Line2D] = {}
    for label, line in (pair for named in keys.values() for pair in named.items()):
        merged.setdefault(label, line)
    if len(merged) in map(len, keys.values()):
        place = offset_copy(figure.transFigure, figure, y=caption)
        return 0, caption + _ROW * (_legend(figure, merged, columns, "lower center", place) + 1)
    most = 0
    for ax, named in keys.items():
        place = offset_copy(ax.transAxes, figure, y=-0.45)  # below the axis's label
        most = max(most, _legend(ax, named, 1, loc="upper center", place=place))
    return _ROW * most, caption


def _named_lines(ax: Axes) -> dict[str, Line2D]:
    named = {str(line.get_label()): line for line in ax.lines}
    return {label: line for label, line in named.items() if not label.startswith("_child")}


def _legend(
    owner: Figure | Axes, named: dict[str, Line2D], panels: int, loc: Any, place: Any
) -> int:
    """As wide as so many panels. Returns its number of lines."""
    labels = [textwrap.fill(label, 50, max_lines=2) for label in named]
    columns = max(1, min(len(labels), 62 * panels // (max(map(len, labels)) + 8)))
    rows = math.ceil(len(labels) / columns)
    options: Any = {"columnspacing": 1.2, "handlelength": 2.6, "bbox_transform": place}
    options |= {"loc": loc, "bbox_to_anchor": (0.5, 0), "ncols": math.ceil(len(labels) / rows)}
    owner.legend(list(named.values()), labels, **options)
    return rows + sum("\n" in label for label in labels)


def _rendered(figure: Figure, suffix: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=suffix, **FORMATS[suffix])
    return file.getvalue()


def _caption(drawn: Collection[Ranking]) -> str:
    """A figure travels without its report."""
    sentences = []
    for to_cache, what in _BLIND.items():
        if blind := dict.fromkeys(
            r.group for r in drawn if r.blind and r.blind_to_cache == to_cache
        ):
            whose = f"The runs of {'; '.join(blind)}" if any(blind) else "These runs"
            sentences.append(f"{whose} {what}")
    if any(ranking.retrofits for ranking in drawn):
        sentences.append(STANDING_IN)
    if failed := dict.fromkeys(name for ranking in drawn for name in ranking.failed):
        sentences.append(f"Left out, because a seed failed: {'; '.join(failed)}.")
    return " ".join(sentences)


def _draw(canvas: Canvas) -> None:
    ax, panel = canvas.ax, canvas.panel
    xlabel, ylabel = getattr(canvas, panel.kind)()
    origin = f"Published: {panel.source}" if panel.kind == "published" else ""
    title = "\n".join(textwrap.fill(t, 54, max_lines=2) for t in (origin, panel.title) if t)
    ax.set(title=title, xlabel=panel.xlabel or xlabel, ylabel=panel.ylabel or ylabel)
    if not ax.lines:
        if not ax.texts:
            say(ax, "No results to draw")
        return
    log = panel.log or ("xy" if panel.kind == "scaling" or panel.laws else "")
    if "x" in log:
        ax.set_xscale("log")
        style.log_ticks(ax.xaxis, *ax.get_xlim())
    elif ax.xaxis.units is None and ax.get_xscale() == "linear":
        ax.xaxis.set_major_formatter(style.SHORT)
        ax.locator_params(axis="x", nbins=6)
    if panel.x.endswith("flops"):
        ax.xaxis.set_major_formatter(style.POWERS)
    if "y" in log:
        ax.set_yscale("log")
        style.log_ticks(ax.yaxis, *ax.get_ylim())
    elif ax.get_ylim()[1] - ax.get_ylim()[0] > 10_000:
        ax.yaxis.set_major_formatter(style.SHORT)
    if panel.join or (panel.values and "x" in log):
        marked = (line for line in ax.lines if line.get_marker() != "none")
        ax.set_xticks(sorted({x for line in marked for x in np.ravel(line.get_xdata())}))
