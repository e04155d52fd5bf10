"""Intervals for differences between arms, and for scaling laws."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit  # scipy.stats takes a second longer to import

CONFIDENCE = 0.95
RISK = 1 - CONFIDENCE


class Difference(NamedTuple):
    """`mean`, within `low` to `high`, from so many pairs of seeds and of documents.

    Attributes:
        margin: From the mean to the farther end. Too few pairs leave it and both ends NaN.
        equivalent: Whether it is shown to be less than the smallest difference that matters.
    """

    mean: float
    margin: float
    pairs: int
    documents: int = 0
    low: float = math.nan
    high: float = math.nan
    equivalent: bool = False

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.margin)

    @property
    def resolved(self) -> bool:
        return self.equivalent or self.low > 0 or self.high < 0

    def interval(self, digits: int) -> str:
        """To follow the mean: `± margin`, or both ends if they lie unequally far from it."""
        if not self.has_interval:
            return ""
        if math.isclose(self.high - self.mean, self.mean - self.low, abs_tol=10**-digits):
            return f" ± {self.margin:.{digits}f}"
        return f" ({self.low:+.{digits}f} to {self.high:+.{digits}f})"


class Family(NamedTuple):
    """All that a report compares, which shares one risk of a false verdict."""

    comparisons: int = 1
    rankings: int = 1


class PowerLaw(NamedTuple):
    """`loss = a · compute^−b`. The intervals are NaN with fewer than three points."""

    a: float
    a_low: float
    a_high: float
    b: float
    b_low: float
    b_high: float


def share_of_risk(seeds: int) -> float:
    """What a look at so many seeds may spend. The shares sum to 1, so one may stop at any look."""
    return 0.1 if seeds == 2 else 0.9 * ((2 / (seeds - 1)) ** 2 - (2 / seeds) ** 2)


@lru_cache(1024)
def student(freedom: float, risk: float = RISK) -> float:
    """How many standard errors an interval reaches to each side."""
    return -float(stdtrit(freedom, risk / 2))


def wilson(share: float, count: int, risk: float) -> tuple[float, float]:
    """How far below and above the `share` seen in `count` trials the true one may lie."""
    pull = float(ndtri(risk / 2)) ** 2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return share - (centre - reach), centre + reach - share


def over_documents(gaps: np.ndarray, tokens: np.ndarray, family: int = 1) -> float:
    """The margin of `Σ gaps / Σ tokens`, where each document gives one of each.

    It is the jackknife's. Documents of unequal length count as fewer, by Kish's rule.
    """
    count, effective = len(gaps), tokens.sum() ** 2 / (tokens**2).sum()
    if count < 2:
        return math.nan
    without_each = (gaps.sum() - gaps) / (tokens.sum() - tokens)
    error = math.sqrt((count - 1) * without_each.var())
    return student(max(1, effective - 1), RISK / family) * error


def power_law(compute: Sequence[float], loss: Sequence[float]) -> PowerLaw:
    """Least squares on logarithms. Give one point per size: its seeds share that size's misfit."""
    x, y = np.log(compute), np.log(loss)
    spread, freedom = np.sum((x - x.mean()) ** 2), len(x) - 2
    slope = np.sum((x - x.mean()) * y) / spread
    level = y.mean() - slope * x.mean()
    misfit = np.sum((y - level - slope * x) ** 2)
    on_slope = student(freedom) * math.sqrt(misfit / freedom / spread) if freedom else math.nan
    on_level = on_slope * math.sqrt(np.mean(x**2))
    a = np.exp([level, level - on_level, level + on_level])
    return PowerLaw(*map(float, (*a, -slope, -slope - on_slope, -slope + on_slope)))


def front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Whether each point is unbeaten: no other is as low in both values and lower in one."""
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]
