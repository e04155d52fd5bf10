"""The kinds of panel. Lines and marks are means over seeds; bands and bars, their range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from zoo.studies import scaling, statistics, style
from zoo.studies.comparison import Comparison
from zoo.studies.layout import Panel
from zoo.studies.ranking import Arm, Ranking, better
from zoo.studies.results import Result

MOST_POINTS = 100
_LINE: dict[str, Any] = {"marker": "none"}
_MARK: dict[str, Any] = {"linestyle": "none"}


@dataclass
class Canvas:
    """Each kind of panel is a method that draws, and returns the labels of its two axes."""

    ax: Axes
    panel: Panel
    comparison: Comparison
    ranking: Ranking
    looks: Mapping[str, dict[str, Any]]

    def curves(self) -> tuple[str, str]:
        for arm in self._arms():
            tokens, values = shared_curve(arm.runs, self.panel.y)
            shown = tokens >= self.panel.skip * tokens.max(initial=0)
            self._band(arm.name, tokens[shown], values[:, shown], MOST_POINTS)
        return "Tokens", _label(self.panel.y)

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
        less = f" less {self.ranking.baseline.name}'s" if self.panel.relative else ""
        return "Position in the sequence", f"Validation loss{less}"

    def points(self) -> tuple[str, str]:
        panel, spots = self.panel, []
        # After a search, the validation scores of the chosen rates are flattered.
        tag = self.ranking.metric if panel.y == self.ranking.design.metric else panel.y
        arms = sorted(self._arms(panel.levels), key=lambda a: np.nan_to_num(a.mean(panel.x)))
        marked = (arm for arm in arms if arm.name not in panel.levels)
        places = {arm: x for arm in marked if np.isfinite(x := arm.mean(panel.x))}
        aside = places if panel.join else _spread(places, "x" in panel.log)
        # A joined series of one variant is told apart by `x`, and keeps that variant's look.
        variant, *others = {"-".join(arm.runs[0].variants) for arm in places} or {""}
        series = variant if panel.join and not others and variant in self.looks else None
        for arm in arms:
            values = np.array(list(arm.by_seed(tag).values()))
            x, y = arm.mean(panel.x), float(values.mean())
            if arm.name in panel.levels and np.isfinite(y):
                look = self.looks[arm.name]
                self.ax.axhline(y, label=arm.name, **look | _LINE)
                self.ax.axhspan(min(values), max(values), color=look["color"], alpha=0.12, lw=0)
            elif np.isfinite([x, y]).all():
                look, label = self.looks[series or arm.name], None if series else arm.name
                self.ax.vlines(aside[arm], min(values), max(values), color=look["color"], lw=1)
                self.ax.plot(aside[arm], y, label=label, ms=7, **look | _MARK)
                spots.append((x, y))
        if panel.join and spots:
            line = self.looks[series] if series else {"color": "0.6"}
            self.ax.plot(*zip(*sorted(spots), strict=True), label=series, zorder=1, **line)
        if panel.front and spots:
            unbeaten = statistics.front([(better(panel.x) * x, better(tag) * y) for x, y in spots])
            xs, ys = zip(
                *sorted(s for s, on in zip(spots, unbeaten, strict=True) if on), strict=True
            )
            corner: Any = "post" if better(panel.x) > 0 else "pre"
            self.ax.step(xs, ys, where=corner, color="0.75", zorder=1, label="front")
        return _label(panel.x), _label(tag)

    def differences(self) -> tuple[str, str]:
        ranking = self.ranking
        for arm in [] if ranking.baseline.failed else reversed(self._arms()):
            look, gap = self.looks[arm.name], arm.difference
            mean, *ends = (gap.mean, gap.low, gap.high) if gap else (0.0, 0.0, 0.0)
            self.ax.plot(ends, [arm.name] * 2, color=look["color"])
            self.ax.plot([mean], [arm.name], ms=7, **look | _MARK)
        self.ax.axvline(0, color="0.6", lw=0.8, zorder=1)
        intervals = f"{statistics.CONFIDENCE:.0%} intervals"
        return f"{_label(ranking.metric)} less {ranking.baseline.name}'s, with {intervals}", ""

    def scaling(self) -> tuple[str, str]:
        panel, span = self.panel, ""
        for name, sizes in scaling.families(self.comparison).items():
            if panel.arms and name not in panel.arms:
                continue
            colour, costs = (
                self.looks[name]["color"],
                [scaling.compute(a, panel.dense) for a in sizes],
            )
            for arm, cost in zip(sizes, costs, strict=True):
                tokens, values = shared_curve(
                    arm.runs, tag := scaling.loss_tag(arm, panel.sixteenth)
                )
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
        for n, (name, given) in enumerate([*panel.values.items(), *panel.laws.items()]):
            look = self.looks.get(name) or style.look(-1 - n)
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
                    self.ax.plot([str(x)], [y], ms=7, **self.looks.get(x, look))
        if categories:
            self.ax.tick_params(axis="x", labelrotation=45)
        self.ax.set_facecolor("#fbf8f0")
        return "Compute (PFLOP/s-days)" if panel.laws else "", _label(panel.y)

    def _arms(self, also: Sequence[str] = ()) -> list[Arm]:
        wanted = [*self.panel.arms, *also] if self.panel.arms else None
        return [arm for arm in self.ranking.sound_arms if wanted is None or arm.name in wanted]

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


def shared_curve(runs: Sequence[Result], tag: str) -> tuple[np.ndarray, np.ndarray]:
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


def _by_position(run: Result) -> np.ndarray:
    return np.array(run.facts.get("loss_by_position", []))


def _label(key: str) -> str:
    return style.LABELS.get(key, key)
