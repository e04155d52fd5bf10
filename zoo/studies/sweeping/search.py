"""The search for each arm's learning rate: which runs its scores so far call for.

Every rate gets the first seed, and the leading one gets the rest, which show the noise. Another
gets them too, unless its first seed trails by so much that it would not have won.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from zoo.studies.judging.statistics import student

FURTHEST = 3  # rates past each end of the list
_WIDEST_STEP = 4  # a factor
_RISK = 0.02  # on both sides, so a rate as good as the leader is dropped once in a hundred times

Tried = Mapping[float, Mapping[int, float]]  # by rate and seed; lower is better, and NaN failed


@dataclass(frozen=True)
class Search:
    rates: Sequence[float]
    seeds: Sequence[int]

    def next_runs[K](self, arms: Mapping[K, Tried]) -> list[tuple[K, float, int]]:
        """Each one's arm, rate and seed."""
        leaders = {
            arm: lr for arm, tried in arms.items() if (lr := self._leader(tried)) is not None
        }
        beyond = {arm: self._past_the_edge(arms[arm], lr) for arm, lr in leaders.items()}
        extended = [arm for arm, lr in beyond.items() if lr]
        runs = [(arm, lr, self.seeds[0]) for arm in extended if (lr := beyond[arm])]
        margin = self._margin([arms[arm][lr] for arm, lr in leaders.items()])
        for arm, leader in leaders.items():
            if arm not in extended:
                runs += [
                    (arm, lr, seed)
                    for lr in self._contenders(arms[arm], leader, margin)
                    for seed in self.seeds
                    if seed not in arms[arm][lr]
                ]
        return runs

    def _leader(self, tried: Tried) -> float | None:
        """The best of the rates with the most seeds, none of which failed."""
        if not (sound := _sound(tried)):
            return None
        most = max(len(tried[lr]) for lr in sound)
        repeated = (lr for lr in sound if len(tried[lr]) == most)
        return min(repeated, key=lambda lr: fmean(tried[lr].values()))

    def _past_the_edge(self, tried: Tried, leader: float) -> float | None:
        """The next rate, as far from the leader as its neighbour is, if none lies that way."""
        rates = sorted(tried)
        if len(rates) < 2 or rates[0] <= 0 or leader not in (rates[0], rates[-1]):
            return None
        if leader == rates[-1]:
            step = min(leader / rates[-2], _WIDEST_STEP)
            added = sum(lr > max(self.rates) for lr in rates)
        else:
            step = max(leader / rates[1], 1 / _WIDEST_STEP)
            added = sum(lr < min(self.rates) for lr in rates)
        new = float(f"{leader * step:.3g}")
        return new if added < FURTHEST and not rates[0] <= new <= rates[-1] else None

    def _margin(self, leaders: Sequence[Mapping[int, float]]) -> float:
        """By how much one run may trail another by luck. Infinite until seeds have shown it."""
        repeated = [scores for scores in leaders if len(scores) > 1]
        if not (freedom := sum(len(scores) - 1 for scores in repeated)):
            return math.inf
        return student(freedom, _RISK) * math.sqrt(
            2 * fmean(variance(s.values()) for s in repeated)
        )

    def _contenders(self, tried: Tried, leader: float, margin: float) -> list[float]:
        if len(tried[leader]) < len(self.seeds):
            return [leader]
        first = self.seeds[0]
        return [lr for lr in _sound(tried) if tried[lr][first] - tried[leader][first] <= margin]


def _sound(tried: Tried) -> list[float]:
    return [lr for lr in sorted(tried) if not any(map(math.isnan, tried[lr].values()))]
