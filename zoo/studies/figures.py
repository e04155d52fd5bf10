"""Lay panels out as figures, and render each as PNG and SVG."""

import io
import math
import textwrap
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from zoo.studies import style
from zoo.studies.comparison import Comparison
from zoo.studies.layout import DEFAULT_FIGURES, Panel
from zoo.studies.panels import Canvas
from zoo.studies.ranking import STANDING_IN, Ranking

COLUMNS = 3
MOST_SETS = 6  # of default figures
_BLIND = "cannot rank designs: the block-local control is not shown to be worse."


class Picture(NamedTuple):
    name: str
    png: bytes
    svg: bytes


def draw(comparison: Comparison) -> Iterator[Picture]:
    """Runs that are ranked apart never share a panel."""
    if not (rankings := comparison.rankings):
        return
    looks = style.styles(arm for ranking in rankings for arm in ranking.arms)
    main = {ranking.group: ranking for ranking in rankings if not ranking.apart}
    first_group = next(iter(comparison.design.baselines), "")
    figures: dict[str, list[tuple[Panel, Ranking | None]]] = {}
    for name, given in comparison.design.figures.items():
        panels = [Panel(**panel) for panel in given]
        figures[name] = [(p, main.get(p.group or first_group)) for p in panels]
    for n, ranking in enumerate([] if figures else rankings[:MOST_SETS]):
        for name, given in DEFAULT_FIGURES.items():
            title = f"Ranked apart: {ranking.apart}" if ranking.apart else ranking.group
            panels = [Panel(**panel, y=ranking.design.metric, title=title) for panel in given]
            figures[f"{name}-{n + 1}" if n else name] = [(p, ranking) for p in panels]
    with matplotlib.rc_context(style.RC):
        for name, parts in figures.items():
            columns = 2 if len(parts) == 4 else min(COLUMNS, len(parts))
            rows = math.ceil(len(parts) / columns)
            figure = Figure((4.8 * columns, 4.6 * rows), layout="constrained")
            for n, (panel, shown) in enumerate(parts):
                ax = figure.add_subplot(rows, columns, n + 1)
                if shown is not None:
                    _draw(Canvas(ax, panel, comparison, shown, looks))
                if not ax.lines:
                    ax.text(0.5, 0.5, "No results to draw", ha="center", transform=ax.transAxes)
            spans_groups = any(panel.kind == "scaling" for panel, _ in parts)
            drawn = main.values() if spans_groups else [shown for _, shown in parts if shown]
            if caption := _caption(drawn):
                figure.supxlabel(textwrap.fill(caption, 85 * columns), size="small", color="0.3")
            png, svg = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=150)
            figure.set_layout_engine("none")  # it is laid out now, and that is half the time
            figure.savefig(svg, format="svg", metadata={"Date": None})
            yield Picture(name, png.getvalue(), svg.getvalue())


def _caption(drawn: Collection[Ranking]) -> str:
    """A figure travels without its report."""
    sentences = []
    if blind := dict.fromkeys(ranking.group for ranking in drawn if ranking.blind):
        whose = f"The runs of {', '.join(blind)}" if any(blind) else "These runs"
        sentences.append(f"{whose} {_BLIND}")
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
        return
    log = panel.log or ("xy" if panel.kind == "scaling" or panel.laws else "")
    if "x" in log:
        ax.set_xscale("log")
        style.log_ticks(ax.xaxis, *ax.get_xlim())
    elif ax.xaxis.units is None:
        ax.xaxis.set_major_formatter(style.SHORT)
    if "y" in log:
        ax.set_yscale("log")
        style.log_ticks(ax.yaxis, *ax.get_ylim())
    elif ax.get_ylim()[1] - ax.get_ylim()[0] > 10_000:
        ax.yaxis.set_major_formatter(style.SHORT)
    if panel.join or (panel.values and "x" in log):
        marked = (line for line in ax.lines if line.get_marker() != "none")
        ax.set_xticks(sorted({x for line in marked for x in np.ravel(line.get_xdata())}))
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    if labels := [textwrap.fill(str(line.get_label()), 50, max_lines=2) for line in lines]:
        columns = max(1, min(4, 62 // (max(map(len, labels)) + 8)))
        below: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)}
        ax.legend(lines, labels, ncols=columns, columnspacing=1.2, handlelength=2.6, **below)
