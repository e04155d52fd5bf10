"""The kinds of panel. Lines and marks are means over seeds; bands and bars, their range."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from zoo.studies.judging import further, statistics
from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.ranking import RESOLVED, Arm, Ranking, better
from zoo.studies.judging.results import RecordedRun, on_split
from zoo.studies.reporting import scaling, spending, style, trends
from zoo.studies.reporting.layout import Panel

MOST_POINTS = 100
_BOX = {"boxstyle": "round,pad=0.2", "color": "0.88"}
_LINE: dict[str, Any] = {"marker": "none"}
_MARK: dict[str, Any] = {"linestyle": "none"}


@dataclass
class Canvas:
    """Each kind of panel is a method that draws, and returns the labels of its two axes."""

    ax: Axes
    panel: Panel
    comparison: Comparison
    ranking: Ranking
    looks: style.Looks

    def curves(self) -> tuple[str, str]:
        """Seeds are averaged at equal tokens, and so are the seconds that they took."""
        panel, arms, xlabel = self.panel, self._arms(), _label(self.panel.x)
        if panel.x == "seconds" and arms:
            if why := spending.why_incomparable(run for arm in arms for run in arm.runs):
                say(self.ax, f"Training times cannot be compared: {why}.")
                return xlabel, _label(panel.y)
            xlabel = f"Seconds of training on {spending.hardware(arms[0].runs[0])}"
        for arm in arms:
            tokens, values = shared_curve(arm.runs, panel.y)
            shown = tokens >= panel.skip * tokens.max(initial=0)
            spent = np.array([spending.SPENT[panel.x](run, tokens[shown]) for run in arm.runs])
            self._band(arm.name, spent.mean(0), values[:, shown], MOST_POINTS)
            if panel.x == "seconds" and shown.any():
                took, colour = spent[:, -1], self.looks[arm.name]["color"]
                self.ax.hlines(values[:, -1].mean(), took.min(), took.max(), color=colour, lw=1)
        return xlabel, _label(panel.y)

    def positions(self) -> tuple[str, str]:
        reference = [] if self.ranking.baseline.failed else self.ranking.baseline.runs
        baseline = {run.seed: _by_position(run) for run in reference}
        for arm in self._arms():
            losses = {run.seed: _by_position(run) for run in arm.runs}
            if self.panel.relative:
                paired = (s for s in losses if len(baseline.get(s, ())) == len(losses[s]))
                losses = {seed: losses[seed] - baseline[seed] for seed in paired}
            if losses:
                values = np.array(list(losses.values()))
                self._band(arm.name, np.arange(values.shape[1]), values, 32)
        less = f" − {self.ranking.baseline.name}" if self.panel.relative else ""
        return "Position in the sequence", f"Validation loss{less}"

    def points(self) -> tuple[str, str]:
        panel, spots = self.panel, {}
        # After a search, the validation scores of the chosen rates are flattered.
        tag = self.ranking.metric if panel.y == self.ranking.design.metric else panel.y
        arms = sorted(self._arms(panel.levels), key=lambda a: np.nan_to_num(a.mean(panel.x)))
        marked = (arm for arm in arms if arm.name not in panel.levels)
        places = {arm: x for arm in marked if np.isfinite(x := arm.mean(panel.x))}
        aside = places if panel.join else _spread(places, "x" in panel.log)
        # A joined series of one variant is told apart by `x`, and keeps that variant's look.
        variant, *others = set(map(_family, places)) or {""}
        series = variant if panel.join and not others else None
        for arm in arms:
            values = np.array(list(arm.by_seed(tag).values()), float)
            if tag == self.ranking.metric:  # as the table has it
                values += self.ranking.score(arm) - arm.mean(tag)
            x, y = arm.mean(panel.x), float(values.mean())
            if arm.name in panel.levels and np.isfinite(y):
                look = self.looks[arm.name]
                self.ax.axhline(y, label=arm.name, **look | _LINE)
                self.ax.axhspan(min(values), max(values), color=look["color"], alpha=0.12, lw=0)
            elif np.isfinite([x, y]).all():
                look, label = self.looks[series or arm.name], None if series else arm.name
                self.ax.vlines(aside[arm], min(values), max(values), color=look["color"], lw=1)
                self.ax.plot(aside[arm], y, label=label, ms=7, **look | _MARK)
                spots[arm] = x, y
        if panel.join and spots:
            line = self.looks[series] if series else {"color": "0.6"}
            self.ax.plot(*np.transpose(sorted(spots.values())), label=series, zorder=1, **line)
        if panel.front and (panel.x, tag) == ("cache_bytes", self.ranking.metric):
            if ringed := [(aside[arm], y) for arm, (_, y) in spots.items() if arm.on_front]:
                self.ax.plot(*np.transpose(ringed), label="front", zorder=1, **style.RING | _MARK)
        elif panel.front and spots:
            self._best_means(sorted(spots.values()), better(panel.x), better(tag))
        return _label(panel.x), _label(tag)

    def differences(self) -> tuple[str, str]:
        """A row for each arm, with its verdict. Runs that cannot rank designs stress none."""
        ax, ranking = self.ax, self.ranking
        arms = [] if ranking.baseline.failed else self._arms()
        for row, arm in enumerate(arms):
            look, gap, verdict = self.looks[arm.name], arm.difference, ranking.verdict(arm)
            if gap:
                ax.plot([gap.low, gap.high], [row, row], color=look["color"], lw=1.6)
            ax.plot([gap.mean if gap else 0.0], [row], ms=7, **look | _MARK)
            stressed = verdict in RESOLVED and not ranking.blind
            font: Any = {"color": "black", "bbox": _BOX} if stressed else {"color": "0.4"}
            ax.text(1.03, row, verdict, va="center", transform=ax.get_yaxis_transform(), **font)
        ax.axvline(0, color="0.4", lw=0.8, zorder=1)
        ax.set_yticks(range(len(arms)), [textwrap.fill(a.name, 26, max_lines=2) for a in arms])
        ax.set_ylim(max(len(arms), 1) - 0.4, -0.6)
        return self._difference_label(), ""

    def sizes(self) -> tuple[str, str]:
        trends.by_size(self.ax, self.comparison.rankings, self.ranking, self.panel.arms[0])
        return "Parameters of the baseline", self._difference_label()

    def _difference_label(self) -> str:
        ranking = self.ranking
        side = "lower" if better(ranking.metric) > 0 else "higher"
        baseline = textwrap.shorten(ranking.baseline.name, 32, placeholder="…")
        key = f"{statistics.CONFIDENCE:.0%} intervals; {side} is better"
        return f"{_label(ranking.metric)} − {baseline}\n{key}"

    def lengths(self) -> tuple[str, str]:
        names = {arm.name for arm in self._arms()}
        found = further.scores(self.comparison.rankings)
        scores = [s for r, own in found if r is self.ranking for s in own if s.arm.name in names]
        label = _label(next(iter(further.tags(self.ranking)), "val/loss"))
        trends.by_length(self.ax, scores, self.ranking.baseline, self.looks, self.panel.relative)
        if self.panel.relative:
            label += f" − {self.ranking.baseline.name}\n{statistics.CONFIDENCE:.0%} intervals"
        return "Sequence length (dotted: as in training)", label

    def rates(self) -> tuple[str, str]:
        trends.by_rate(self.ax, self._arms(), self.looks)
        key = "ringed: chosen; hollow: fewer seeds; × at the top: failed"
        return f"Learning rate\n{key}", _label(on_split("val", self.ranking.design.metric))

    def scaling(self) -> tuple[str, str]:
        panel, span = self.panel, ""
        for name, sizes in scaling.families(self.comparison).items():
            if panel.arms and name not in panel.arms:
                continue
            colour = self.looks[name]["color"]
            costs = [scaling.compute(arm, panel.dense) for arm in sizes]
            for arm, cost in zip(sizes, costs, strict=True):
                tag = scaling.loss_tag(arm, panel.sixteenth)
                tokens, values = shared_curve(arm.runs, tag)
                span = f", positions {tag.partition('/')[2]}" if panel.sixteenth else ""
                if len(tokens):
                    shown = tokens >= panel.skip * tokens[-1]
                    x, values = cost * tokens[shown] / tokens[-1], values[:, shown]
                    self.ax.plot(x, values.mean(0), color=colour, lw=0.7, alpha=0.35)
                    self.ax.vlines(cost, values[:, -1].min(), values[:, -1].max(), color=colour)
                    self.ax.plot(cost, values[:, -1].mean(), **self.looks[name])
            if law := scaling.fit(sizes, panel.sixteenth, panel.dense):
                margin = f" ± {law.b_high - law.b:.3f}" if np.isfinite(law.b_high) else ""
                ends = np.array([min(costs), max(costs)])
                label = f"{name}: a = {law.a:.3f}, b = {law.b:.3f}{margin}"
                self.ax.plot(
                    ends, law.a * ends**-law.b, label=label, **self.looks[name], markevery=[]
                )
        kind = "Dense" if panel.dense else "Real"
        return f"{kind} compute (PFLOP/s-days)", f"Validation loss{span}"

    def published(self) -> tuple[str, str]:
        panel, categories = self.panel, False
        for name, given in [*panel.values.items(), *panel.laws.items()]:
            look = self.looks[name]
            if isinstance(given, list):
                ends, (a, b) = np.array([0.1, 10.0]), given
                label = f"{name}: a = {a}, b = {b}"
                self.ax.plot(ends, a * ends**-b, label=label, **look | _LINE)
            elif not isinstance(given, dict):
                self.ax.axhline(given, label=name, **look | _LINE)
            elif all(str(x).replace(".", "", 1).isdigit() for x in given):
                self.ax.plot(list(map(float, given)), list(given.values()), label=name, **look)
            else:
                categories = True
                for x, y in given.items():
                    self.ax.plot([str(x)], [y], ms=7, **self.looks[str(x)])
        if categories:
            self.ax.tick_params(axis="x", labelrotation=45)
        self.ax.set_facecolor("#fbf8f0")
        return "Compute (PFLOP/s-days)" if panel.laws else "", _label(panel.y)

    def _arms(self, also: Sequence[str] = ()) -> list[Arm]:
        wanted = [*self.panel.arms, *also] if self.panel.arms else None
        return [arm for arm in self.ranking.sound_arms if wanted is None or arm.name in wanted]

    def _best_means(self, spots: Sequence[tuple[float, float]], x_sign: int, y_sign: int) -> None:
        """Nothing is judged on these axes, so the line is not called the front."""
        unbeaten = statistics.front([(x_sign * x, y_sign * y) for x, y in spots])
        corner: Any = "post" if x_sign > 0 else "pre"
        xs, ys = np.array(spots)[unbeaten].T
        self.ax.step(xs, ys, where=corner, color="0.75", zorder=1, label="best means")

    def _band(self, name: str, x: np.ndarray, values: np.ndarray, most: int) -> None:
        if not len(x):
            return
        bins = np.array_split(np.arange(len(x)), min(most, len(x)))
        x = np.array([x[each].mean() for each in bins])
        values = np.stack([values[:, each].mean(1) for each in bins], axis=1)
        look, every = self.looks[name], max(1, len(x) // 6)
        first = list(self.looks).index(name) % every  # or the marks would hide one another
        self.ax.plot(x, values.mean(0), label=name, markevery=(first, every), ms=4, **look)
        self.ax.fill_between(x, values.min(0), values.max(0), color=look["color"], alpha=0.15, lw=0)


def say(ax: Axes, why_empty: str) -> None:
    ax.text(0.5, 0.5, textwrap.fill(why_empty, 44), ha="center", transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])


def shared_curve(runs: Sequence[RecordedRun], tag: str) -> tuple[np.ndarray, np.ndarray]:
    """The token counts at which all the runs logged a scalar, and its `[runs, counts]` values."""
    curves = [run.curve(tag) for run in runs]
    tokens = sorted(set(curves[0]).intersection(*curves))
    return np.array(tokens), np.array([[curve[at] for at in tokens] for curve in curves])


def _spread(places: Mapping[Arm, float], log: bool) -> dict[Arm, float]:
    """Arms at the same x go side by side, or their marks would hide one another."""
    known = [x for x in places.values() if x > 0 or not log]
    span = np.ptp(np.log(known) if log else known) if known else 0
    spread = dict(places)
    for x in set(known):
        alike = [arm for arm in places if places[arm] == x]
        for n, arm in enumerate(alike):
            shift = (n - (len(alike) - 1) / 2) * span / 45
            spread[arm] = x * np.exp(shift) if log else x + shift
    return spread


def _family(arm: Arm) -> str:
    """Its router, or else its variants."""
    return (arm.architecture["routing"] or {}).get("router") or "-".join(arm.runs[0].variants)


def _by_position(run: RecordedRun) -> np.ndarray:
    return np.array(run.facts.get("loss_by_position", []))


def _label(key: str) -> str:
    return style.LABELS.get(key, key)
