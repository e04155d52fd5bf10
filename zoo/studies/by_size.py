"""Draw each arm's difference from the baseline against size, over a study's conditions."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from zoo.studies import holding, style
from zoo.studies.conditions import name_of
from zoo.studies.layout import Panel
from zoo.studies.ranking import Ranking

LEAST_RATIO = 1.1  # matched models differ by a few percent, which is no other size


def panels(rankings: Sequence[Ranking]) -> list[tuple[Panel, Ranking | None]]:
    """One for each arm of a group whose conditions differ in size."""
    return [
        (Panel("sizes", name_of(each.group, name), log="x", arms=[name]), each.first)
        for each in holding.repeats(rankings)
        if max(sizes := [_size(r) for r in each.known.values()]) > LEAST_RATIO * min(sizes)
        for name in each.rivals
    ]


def draw(ax: Axes, rankings: Sequence[Ranking], first: Ranking, name: str) -> None:
    """A mark for each condition, which is hollow where the runs cannot rank designs."""
    repeats = next(each for each in holding.repeats(rankings) if each.first is first)
    sizes = {condition: _size(ranking) for condition, ranking in repeats.known.items()}
    arms, points, shift = repeats.arms(name), [], 1.0
    step, before = (max(sizes.values()) / min(sizes.values())) ** (1 / 30), 0.0
    for condition, size in sorted(sizes.items(), key=lambda pair: pair[1]):
        shift, before = shift * step if size < LEAST_RATIO * before else 1.0, size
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
        if (xs[1:] > LEAST_RATIO * xs[:-1]).all():  # conditions of one size make no trend
            ax.plot(xs, ys, color="0.7", zorder=1)
    ax.axhline(0, color="0.4", lw=0.8, zorder=1)
    ax.set_xlim(min(sizes.values()) / step**3, max(sizes.values()) * step ** (2 + len(sizes)))


def _size(ranking: Ranking) -> float:
    return ranking.baseline.mean("parameters")
