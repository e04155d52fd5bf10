"""How far seeds move a difference between two arms, estimated from the runs of many arms.

A score is its arm's level, plus its seed's luck, plus noise. Pairing cancels the luck. What is left
after fitting both is the noise, which the arms share, so three seeds give many degrees of freedom.

An arm may be noisier than the rest, and a few seeds may not show it. So a margin is the widest of
three: by the shared noise, by the baseline's own, and by the pair's own. The last two are guards.
They take more risk than the first, or nothing would be gained, and `benchmarks.verdicts` measures
what comes of it.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtrc

from zoo.studies.judging.statistics import RISK, Family, share_of_risk, student

Scores = Mapping[int, float]  # by seed

_BASELINE_GUARD, _PAIR_GUARD = 2 * RISK, 4 * RISK  # an unlucky baseline spoils every comparison
_WILD = 0.01  # how often one of several like arms is taken to be wild
_TWIN = 0.02  # how often two independent arms are taken to be twins


class Spread(NamedTuple):
    """The variance of one seed's difference, and the risk that an interval by it may take."""

    variance: float
    freedom: float
    risk: float


def margin(spreads: Sequence[Spread], pairs: int, at: int) -> float:
    """The widest of the spreads' margins, as it would be if their `pairs` of seeds grew to `at`."""
    growth, share = (at - 1) / (pairs - 1), share_of_risk(at)
    return max(
        student(freedom * growth, risk * share) * math.sqrt(variance / at)
        for variance, freedom, risk in spreads
    )


class Noise:
    """The seed noise of arms that are alike enough to share it. An arm is known by its index.

    Attributes:
        wild: The arm, if any, that is far noisier than the rest. It shares nothing with them.
    """

    def __init__(self, arms: Sequence[Scores]) -> None:
        seeds = sorted({seed for arm in arms for seed in arm})
        self._table = np.array([[arm.get(seed, math.nan) for seed in seeds] for arm in arms])
        self._variances, self._pair_freedom = _of_each_pair(self._table)
        self._fit = _Fit(self._table, np.flatnonzero(self._pair_freedom.max(axis=1) > 0))
        self.wild = self._set_aside_the_wild()
        self._shared = self._without_twins().pooled() if len(self._fit.arms) > 1 else None

    def spreads(self, arm: int, baseline: int, family: Family) -> list[Spread]:
        """The two must have two seeds in common."""
        own = float(self._variances[arm, baseline]), float(self._pair_freedom[arm, baseline])
        risk = RISK / family.comparisons
        if self._shared is None or self.wild in (arm, baseline):
            return [Spread(*own, risk)]
        return [
            Spread(*self._shared, risk),
            Spread(*self._fit.against_the_rest[baseline], _BASELINE_GUARD / family.rankings),
            Spread(*own, _PAIR_GUARD / family.rankings),
        ]

    def _set_aside_the_wild(self) -> int | None:
        whole = self._fit
        if len(whole.arms) < 3 or not whole.squares:
            return None
        noisiest = int(whole.arms[whole.variances.argmax()])
        others = whole.arms[whole.arms != noisiest]
        if not self._pair_freedom[others][:, others].any(axis=1).all():
            return None  # it alone links some arm to the rest
        rest = _Fit(self._table, others)
        freedom = whole.freedom - rest.freedom
        excess = max(0.0, whole.squares - rest.squares) / freedom
        ratio = excess * rest.freedom / rest.squares if rest.squares else math.inf
        if fdtrc(freedom, rest.freedom, ratio) * len(whole.arms) > _WILD:
            return None
        self._fit = rest
        return noisiest

    def _without_twins(self) -> "_Fit":
        """Arms that move as one, or do not move, count once. More would shrink the noise."""
        fit, arms = self._fit, self._fit.arms
        variances, freedom = self._variances[arms][:, arms], self._pair_freedom[arms][:, arms]
        least = np.array([_least_likely(n) for n in range(freedom.max() + 1)])[freedom]
        twins = (variances < least * 2 * fit.squares / fit.freedom).nonzero()
        later = {first for first, second in zip(*twins, strict=True) if first > second}
        kept = np.delete(arms, list(later))
        linked = self._pair_freedom[kept][:, kept].any(axis=1).all()
        return _Fit(self._table, kept) if later and linked else fit


class _Fit:
    """What is left of some arms' scores, after a level for each arm and a luck for each seed."""

    def __init__(self, table: np.ndarray, arms: np.ndarray) -> None:
        self.arms, scores = arms, table[arms]
        present = ~np.isnan(scores)
        leaves, rows, self._shares, self._seeds = _layout(present.tobytes(), present.shape)
        squares = np.bincount(rows, (leaves @ scores[present]) ** 2, len(arms))
        self.squares, self.freedom = float(squares.sum()), round(self._shares.sum())
        self.variances = squares / self._shares

    @cached_property
    def against_the_rest(self) -> dict[int, tuple[float, float]]:
        """Each arm's variance about the mean of the others, and its freedom."""
        count = len(self.arms)
        variances = (self.variances * count / (count - 1)).tolist()
        own = zip(variances, (self._seeds - 1).tolist(), strict=True)
        return dict(zip(self.arms.tolist(), own, strict=True))

    def pooled(self) -> tuple[float, float]:
        """A difference's variance and freedom. Unequal arms count as fewer (Satterthwaite)."""
        count, own = len(self.arms), self._seeds - 1
        unequal = self.freedom * float(self._shares @ (self.variances**2 * own / (own + 2)))
        effective = min(count, max(2, count * self.squares**2 / unequal)) if unequal else count
        freedom = max(1.0, self.freedom * (effective - 1) / (count - 1))
        return 2 * self.squares / self.freedom, freedom


@lru_cache(32)
def _layout(mask: bytes, shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """The matrix from scores to residuals, each score's arm, and each arm's freedom and seeds."""
    rows, columns = np.frombuffer(mask, bool).reshape(shape).nonzero()
    design = np.hstack([np.eye(shape[0])[rows], np.eye(shape[1])[columns]])
    leaves = np.eye(len(rows)) - design @ np.linalg.pinv(design, rcond=1e-9)
    shares = np.bincount(rows, leaves.diagonal(), shape[0])
    return leaves, rows, shares, np.bincount(rows, leaves.diagonal() > 1e-9, shape[0])


def _of_each_pair(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the differences over shared seeds, and its freedom: 0 where there is none."""
    gaps = table[:, None] - table  # arm, arm, seed
    shared = ~np.isnan(gaps)
    gaps, pairs = np.where(shared, gaps, 0), np.maximum(shared.sum(axis=2), 1)
    squares = ((gaps - (gaps.sum(axis=2) / pairs)[..., None]) ** 2 * shared).sum(axis=2)
    freedom = pairs - 1
    np.fill_diagonal(freedom, 0)
    return squares / np.maximum(freedom, 1), freedom


@lru_cache
def _least_likely(freedom: int) -> float:
    """The least share of its true size that a measured variance is likely to have."""
    return float(chdtri(freedom, 1 - _TWIN)) / freedom if freedom else 0.0
