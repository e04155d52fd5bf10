"""Runs that either learn or do not, so that their scores fall in two clusters.

An arm's mean is then mostly the share of its seeds that learn. Three lucky seeds agree closely,
and a normal interval would take that for certainty.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from zoo.studies.judging.noise import Scores
from zoo.studies.judging.statistics import student, wilson

LEAST_JUMP = 0.2  # as a share of the higher score, or of an accuracy's whole range
_LEAST_CONTRAST = 5  # of the jump to the spread within the clusters


class Clusters(NamedTuple):
    """Two clusters of scores, each known by one of its scores."""

    lower: float
    upper: float

    @property
    def jump(self) -> float:
        return self.upper - self.lower

    @property
    def middle(self) -> float:
        return (self.lower + self.upper) / 2

    def is_upper(self, score: float) -> bool:
        return score > self.middle

    def divide(self, scores: Iterable[float]) -> bool:
        """Whether some of the scores lie in each."""
        return len(set(map(self.is_upper, scores))) > 1

    def split(self, arm: Scores) -> bool:
        """Whether an arm has seeds in each. Seeds that agree on a score halfway do not count."""
        scores = arm.values()
        return self.divide(scores) and max(scores) - min(scores) > self.jump / 2

    def suit(self, arms: Sequence[Scores]) -> bool:
        """Whether the arms, which did not show these clusters, leave the gap between them empty."""
        return all(abs(y - self.middle) > self.jump / 4 for arm in arms for y in arm.values())

    def levelled(self, scores: Scores) -> Scores:
        """An arm's scores without the jump, so that only the noise within a cluster is left."""
        if not self.split(scores):
            return scores
        return {seed: y - self.jump if self.is_upper(y) else y for seed, y in scores.items()}

    def reach(
        self, ours: Iterable[float], theirs: Iterable[float], pairs: int, risk: float
    ) -> tuple[float, float]:
        """How far down and up the luck of learning may move a difference (Newcombe's interval)."""
        (our_down, our_up), (their_down, their_up) = (
            wilson(fmean(map(self.is_upper, scores)), pairs, risk) for scores in (ours, theirs)
        )
        down, up = math.hypot(our_down, their_up), math.hypot(our_up, their_down)
        return self.jump * down, self.jump * up


def find(arms: Sequence[Scores], is_accuracy: bool) -> Clusters | None:
    """The widest gap between one arm's seeds, if it is large and dwarfs all their other spread."""
    gaps = [pair for arm in arms for pair in pairwise(sorted(arm.values()))]
    widest = Clusters(*max(gaps, key=lambda pair: pair[1] - pair[0], default=(0, 0)))
    if widest.jump <= LEAST_JUMP * (1 if is_accuracy else max(map(abs, widest))):
        return None
    parts = [
        part
        for arm in arms
        for upper in (False, True)
        if (part := [y for y in arm.values() if widest.is_upper(y) == upper])
    ]
    if not (freedom := sum(len(part) - 1 for part in parts)):
        return None
    spread = math.sqrt(sum((y - fmean(part)) ** 2 for part in parts for y in part) / freedom)
    return widest if widest.jump > spread * max(_LEAST_CONTRAST, student(freedom, 0.01)) else None
