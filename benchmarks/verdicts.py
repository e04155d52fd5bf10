"""Measure false and true verdicts on made-up scores, for the tables of docs/verdicts.md.

python -m benchmarks.verdicts [REPORTS]
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from zoo.studies.judging.differences import Contest, Sample, judges
from zoo.studies.judging.statistics import Difference


@dataclass(frozen=True)
class World:
    """Studies whose truth is known. Scores are in units of an ordinary arm's noise.

    Attributes:
        noise: Each arm's standard deviation, the baseline's first.
        gap: By how much each rival truly differs from the baseline.
        luck: The deviation of a seed's luck, which all arms share.
        control: The noise of a control in each group, if there is one.
        copies: How many arms repeat each one's scores almost exactly.
        most_seeds: For the first arms, the number at which each stops getting seeds.
        learns: If given, scores are accuracies, and this is each arm's chance of learning.
        only_open: As in a sweep of one group, a rival gets no more seeds while it is resolved.
    """

    noise: Sequence[float]
    gap: float = 0
    luck: float = 2
    groups: int = 1
    control: float | None = None
    copies: int = 1
    most_seeds: Sequence[int] = ()
    learns: Sequence[float] = ()
    smallest_difference: float | None = None
    only_open: bool = False

    def draw(self, random: np.random.Generator, seeds: int) -> np.ndarray:
        """Scores by group, arm and seed."""
        noise = np.array([*self.noise, *([] if self.control is None else [self.control])])
        scores = noise[:, None] * random.normal(size=(self.groups, len(noise), seeds))
        if self.learns:
            learnt = random.random(scores.shape) < np.array(self.learns)[:, None]
            return np.where(learnt, 0.97, 0.2) + 0.005 * scores
        scores = scores.repeat(self.copies, axis=1)
        scores += 1e-3 * random.normal(size=scores.shape)
        scores[:, 1:] += self.gap
        return 1000 + scores + self.luck * random.normal(size=(self.groups, 1, seeds))

    def report(self, scores: np.ndarray, seeds: int) -> list[Difference]:
        """Each rival's difference from its baseline, by the first `seeds`."""
        contests = []
        for group in scores[:, :, :seeds].tolist():
            limits = dict(enumerate(self.most_seeds))
            control = None if self.control is None else len(group) - 1
            samples = [
                Sample(dict(enumerate(arm[: limits.get(place)])), is_control=place == control)
                for place, arm in enumerate(group)
            ]
            contests.append(Contest(samples, bool(self.learns), self.smallest_difference))
        return [
            judge.difference(rival, judge.contest.samples[0])
            for judge in judges(contests)
            for rival in judge.contest.samples[1:]
        ]

    def looks(self, scores: np.ndarray, counts: Sequence[int]) -> Iterator[Difference]:
        """The differences of a report at each number of seeds."""
        world = self
        for seeds in counts:
            yield from (gaps := world.report(scores, seeds))
            if self.only_open:
                limits = [gap.pairs if gap.resolved else max(counts) for gap in gaps]
                world = replace(self, most_seeds=[max(counts), *limits])

    def is_false(self, found: Difference) -> bool:
        if found.equivalent:
            return abs(self.gap) >= (self.smallest_difference or 0)
        return found.resolved and found.mean * self.gap <= 0


def false_share(world: World, looks: Sequence[int], reports: int) -> float:
    """Of studies that are looked at after each number of seeds, those with any false verdict."""
    random, wrong = np.random.default_rng(0), 0
    for _ in range(reports):
        wrong += any(map(world.is_false, world.looks(world.draw(random, max(looks)), looks)))
    return wrong / reports


def found_share(world: World, seeds: int, reports: int) -> float:
    """Of the rivals, those that get a true verdict."""
    random = np.random.default_rng(0)
    gaps = [gap for _ in range(reports) for gap in world.report(world.draw(random, seeds), seeds)]
    return sum(gap.resolved and not world.is_false(gap) for gap in gaps) / len(gaps)


UNEQUAL = 12, 12, 8, 5, 4, 3, 3, 3, 2, 2, 2
ALIKE = {
    "1 rival": World([1] * 2),
    "2 rivals": World([1] * 3),
    "10 rivals": World([1] * 11),
    "10 rivals with unequal numbers of seeds": World([1] * 11, most_seeds=UNEQUAL),
    "5 groups of a rival and a control": World([1] * 2, groups=5, control=1),
    "The same, with controls that barely vary": World([1] * 2, groups=5, control=0.01),
    "8 of 10 rivals barely vary": World([1] * 3 + [0.01] * 8, luck=0),
    "Two designs, each five times over": World([1] * 2, copies=5),
    "2 rivals, just too far to be equivalent": World([1] * 3, gap=4, smallest_difference=4),
    "10 rivals, with seeds only for the open ones": World(
        [1] * 11, smallest_difference=3, only_open=True
    ),
    "Half of all runs learn, 1 rival": World([1] * 2, learns=[0.5] * 2),
    "Half of all runs learn, 10 rivals": World([1] * 11, learns=[0.5] * 11),
    "Half of all runs learn, 5 groups": World([1] * 2, learns=[0.5] * 2, groups=5),
}
ONE_NOISY = {
    "Noisy baseline, 1 rival": World([3, 1]),
    "Noisy baseline, 2 rivals": World([3, 1, 1]),
    "Noisy baseline, 10 rivals": World([3] + [1] * 10),
    "Noisy baseline, unequal numbers of seeds": World([3] + [1] * 10, most_seeds=UNEQUAL),
    "Noisy baseline in each of 5 groups with controls": World([3, 1, 1], groups=5, control=1),
    "Noisy baseline, with seeds only for the open rivals": World(
        [3] + [1] * 10, smallest_difference=6, only_open=True
    ),
    "Noisy rival, one of 2": World([1, 1, 3]),
    "Noisy rival, one of 10": World([1] * 10 + [3]),
    "Noisy control, 10 rivals": World([1] * 11, control=3),
}
HARSHER = {
    "One of 10 rivals is ten times as noisy": World([1] * 10 + [10]),
    "3 of 10 rivals are three times as noisy": World([1] * 8 + [3] * 3),
    "The baseline and 2 of 10 rivals are five times as noisy": World([5] * 3 + [1] * 8),
}

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    for name, world in (ALIKE | ONE_NOISY | HARSHER).items():
        once, often = (false_share(world, looks, count) for looks in ([3], range(2, 13)))
        print(f"| {name} | {once:.1%} | {often:.1%} |", flush=True)
    for rivals in (1, 2, 10):
        shares = (found_share(World([1] * (rivals + 1), gap=5), n, count) for n in (2, 3, 4, 5))
        print(f"| {rivals} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)
