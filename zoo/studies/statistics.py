"""Intervals for differences between arms, and for scaling laws."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit  # scipy.stats takes a second longer to import

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """`mean` ± `margin`, from so many pairs of seeds and of documents. Too few leave it NaN."""

    mean: float
    margin: float
    pairs: int
    documents: int = 0

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.margin)

    @property
    def resolved(self) -> bool:
        return abs(self.mean) > self.margin


class PowerLaw(NamedTuple):
    """`loss = a · compute^−b`. The intervals are NaN with fewer than three points."""

    a: float
    a_low: float
    a_high: float
    b: float
    b_low: float
    b_high: float


def paired(arm: Mapping[int, float], baseline: Mapping[int, float], family: int = 1) -> Difference:
    """Student's interval over shared seeds, which holds for a whole family at once (Bonferroni)."""
    gaps = np.array([arm[seed] - baseline[seed] for seed in sorted(arm.keys() & baseline.keys())])
    if len(gaps) < 2:
        unpaired = np.mean(list(arm.values())) - np.mean(list(baseline.values()))
        return Difference(float(gaps[0] if len(gaps) else unpaired), math.nan, len(gaps))
    margin = _t(len(gaps) - 1, family) * gaps.std(ddof=1) / math.sqrt(len(gaps))
    return Difference(float(gaps.mean()), float(margin), len(gaps))


def over_documents(gaps: np.ndarray, tokens: np.ndarray, family: int = 1) -> float:
    """The margin of `Σ gaps / Σ tokens`, where each document gives one of each.

    It is the jackknife's. Documents of unequal length count as fewer, by Kish's rule.
    """
    count, effective = len(gaps), tokens.sum() ** 2 / (tokens**2).sum()
    if count < 2:
        return math.nan
    without_each = (gaps.sum() - gaps) / (tokens.sum() - tokens)
    return _t(max(1, effective - 1), family) * math.sqrt((count - 1) * without_each.var())


def power_law(compute: Sequence[float], loss: Sequence[float]) -> PowerLaw:
    """Least squares on logarithms. Give one point per size: its seeds share that size's misfit."""
    x, y = np.log(compute), np.log(loss)
    spread, freedom = np.sum((x - x.mean()) ** 2), len(x) - 2
    slope = np.sum((x - x.mean()) * y) / spread
    level = y.mean() - slope * x.mean()
    misfit = np.sum((y - level - slope * x) ** 2)
    on_slope = _t(freedom) * math.sqrt(misfit / freedom / spread) if freedom else math.nan
    on_level = on_slope * math.sqrt(np.mean(x**2))
    a = np.exp([level, level - on_level, level + on_level])
    return PowerLaw(*map(float, (*a, -slope, -slope - on_slope, -slope + on_slope)))


def front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Whether each point is unbeaten: no other is as low in both values and lower in one."""
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]


def _t(freedom: float, family: int = 1) -> float:
    return float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / (2 * family)))
