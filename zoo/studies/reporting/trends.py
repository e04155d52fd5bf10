"""Draw each arm's score against what it was tried at: a length, a learning rate or a size."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from zoo.studies.judging import by_condition
from zoo.studies.judging.by_condition import name_of
from zoo.studies.judging.exams import is_further
from zoo.studies.judging.further import Score
from zoo.studies.judging.ranking import Arm, Ranking
from zoo.studies.reporting import style
from zoo.studies.reporting.layout import Panel

_MOST_TICKS = 7
_LEAST_RATIO = 1.1  # matched models differ by a few percent, which is no other size


def by_length(
    ax: Axes, scores: Sequence[Score], baseline: Arm, looks: style.Looks, relative: bool
) -> None:
    """Bars span the seeds, or with `relative` the interval of the difference from the baseline."""
    lines: dict[str, dict[float, tuple[float, float, float]]] = {}
    trained, own = set[float](), baseline.mean("data.seq_len")
    for score in scores:
        if score.length is None or score.arm.failed:
            continue
        trained.add(as_trained := score.arm.mean("data.seq_len"))
        line, gap = lines.setdefault(score.arm.name, {}), score.difference
        if not relative:
            seeds = score.arm.by_seed(score.tag).values()
            line[score.length] = score.mean, min(seeds), max(seeds)
        elif score.arm.name == baseline.name:
            line[score.length] = 0, 0, 0
        elif gap and (as_trained == own or is_further(score.tag)):  # both at the same length
            line[score.length] = gap.mean, gap.low, gap.high
    for n, (name, line) in enumerate(lines.items()):
        aside = 1.015 ** (n - (len(lines) - 1) / 2)  # or the bars would hide one another
        lengths = sorted(line)
        x = [length * aside for length in lengths]
        means, lows, highs = ([line[length][i] for length in lengths] for i in range(3))
        ax.vlines(x, lows, highs, color=looks[name]["color"], lw=1)
        ax.plot(x, means, label=name, **looks[name])
    for length in trained:
        ax.axvline(length, color="0.6", linestyle=":", lw=1, zorder=1)
    _logarithmic(ax, {length for line in lines.values() for length in line})


def by_rate(ax: Axes, arms: Sequence[Arm], looks: style.Looks) -> None:
    """A rate with a failed seed has no mean, and breaks its arm's line."""
    for n, arm in enumerate(arm for arm in arms if arm.by_rate):
        look, chosen = looks[arm.name], arm.runs[0].rate
        means = {rate: fmean(seeds.values()) for rate, seeds in arm.by_rate.items()}
        ax.plot(list(means), list(means.values()), label=arm.name, **look)
        for rate, seeds in arm.by_rate.items():
            if math.isnan(means[rate]):
                top = ax.get_xaxis_transform()
                ax.plot(rate, 0.98 - 0.03 * n, "x", color=look["color"], transform=top)
                continue
            ax.vlines(rate, min(seeds.values()), max(seeds.values()), color=look["color"], lw=1)
            if rate == chosen:
                ax.plot(rate, means[rate], **style.RING)
            elif len(seeds) < len(arm.runs):
                hollow: style.Look = {"mfc": "white", "markeredgewidth": 1}
                ax.plot(rate, means[rate], **look | hollow | {"markeredgecolor": look["color"]})
    _logarithmic(ax, {rate for arm in arms for rate in arm.by_rate})


def size_panels(rankings: Sequence[Ranking]) -> list[tuple[Panel, Ranking | None]]:
    """One for each arm of a group whose conditions differ in size."""
    return [
        (Panel("sizes", name_of(each.group, name), log="x", arms=[name]), each.first)
        for each in by_condition.repeats(rankings)
        if max(sizes := [_size(r) for r in each.known.values()]) > _LEAST_RATIO * min(sizes)
        for name in each.rivals
    ]


def by_size(ax: Axes, rankings: Sequence[Ranking], first: Ranking, name: str) -> None:
    """A mark for each condition, which is hollow where the runs cannot rank designs."""
    repeats = next(each for each in by_condition.repeats(rankings) if each.first is first)
    sizes = {condition: _size(ranking) for condition, ranking in repeats.known.items()}
    arms, points, shift = repeats.arms(name), [], 1.0
    step, before = (max(sizes.values()) / min(sizes.values())) ** (1 / 30), 0.0
    for condition, size in sorted(sizes.items(), key=lambda pair: pair[1]):
        shift, before = shift * step if size < _LEAST_RATIO * before else 1.0, size
        if condition in arms and (gap := arms[condition].difference):
            look = style.look(1 + list(repeats.rankings).index(condition))
            look["linestyle"] = "none"
            if repeats.known[condition].blind:
                look |= {"mfc": "white", "markeredgecolor": look["color"], "markeredgewidth": 1.2}
            ax.plot([size * shift] * 2, [gap.low, gap.high], color=look["color"], lw=1.6)
            ax.plot([size * shift], [gap.mean], label=condition, ms=7, **look)
            points.append((size, gap.mean))
    if len(points) > 1:
        xs, ys = np.transpose(points)
        if (xs[1:] > _LEAST_RATIO * xs[:-1]).all():  # conditions of one size make no trend
            ax.plot(xs, ys, color="0.7", zorder=1)
    ax.axhline(0, color="0.4", lw=0.8, zorder=1)
    ax.set_xlim(min(sizes.values()) / step**3, max(sizes.values()) * step ** (2 + len(sizes)))


def _size(ranking: Ranking) -> float:
    return ranking.baseline.mean("parameters")


def _logarithmic(ax: Axes, tried: Collection[float]) -> None:
    """With ticks where something was tried."""
    if not tried or min(tried) <= 0:
        return
    ax.set_xscale("log")
    ax.set_xlim(min(tried) / 1.2, max(tried) * 1.2)
    ax.set_xticks(sorted(tried)[:: math.ceil(len(tried) / _MOST_TICKS)])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(style.SHORT)
