"""How far one arm lies from another, with an interval over whatever could have been otherwise."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from zoo.studies.judging import clusters, noise, statistics
from zoo.studies.judging.clusters import Clusters
from zoo.studies.judging.noise import Noise, Scores
from zoo.studies.judging.statistics import RISK, Difference, Family

MOST_SEEDS = 100  # no forecast looks further
Reach = Callable[[int], tuple[float, float]]  # below and above a mean, with so many pairs of seeds


@dataclass(frozen=True, eq=False)
class Sample:
    """One arm's evidence.

    Attributes:
        kind: Only arms of one kind share their noise. A fixed one has nothing random in it.
        documents: By seed, the nats and the tokens of each held-out document, if they are known.
        step: The least by which two scores can differ, as with the accuracy on a few examples.
    """

    scores: Scores
    kind: Literal["trained", "converted", "fixed"] = "trained"
    is_control: bool = False
    documents: Mapping[int, Sequence[Sequence[float]] | None] = field(default_factory=dict)
    step: float = 0.0


class Contest(NamedTuple):
    """The arms of one ranking, and how many more it still waits for."""

    samples: Sequence[Sample]
    is_accuracy: bool = False
    smallest_difference: float | None = None
    awaited: int = 0


def judges(contests: Sequence[Contest]) -> list["Judge"]:
    """One for each ranking of a report. They share its risk, and any sign of two clusters."""
    sizes = [max(0, len(each.samples) + each.awaited - 1) for each in contests]
    family = Family(max(1, sum(sizes)), max(1, sum(map(bool, sizes))))
    scores = [[sample.scores for sample in each.samples] for each in contests]
    found = [clusters.find(s, each.is_accuracy) for s, each in zip(scores, contests, strict=True)]
    return [
        Judge(contest, family, own or next((c for c in found if c and c.suit(arms)), None))
        for contest, arms, own in zip(contests, scores, found, strict=True)
    ]


class Judge:
    """Gives the difference between any two arms of a contest."""

    def __init__(self, contest: Contest, family: Family, found: Clusters | None) -> None:
        self.contest, self.family, self.clusters = contest, family, found
        seeds = {seed for sample in contest.samples for seed in sample.scores}
        self._scores = {  # a run with nothing random in it stands for every seed
            s: dict.fromkeys(seeds, fmean(s.scores.values())) if s.kind == "fixed" else s.scores
            for s in contest.samples
        }
        self._noises: dict[tuple[Sample, ...], Noise] = {}

    def among_all_pairs(self) -> "Judge":
        """For claims about any two arms, which are more than those against a baseline."""
        count = len(self.contest.samples)
        family = Family(self.family.comparisons * math.ceil(count / 2), self.family.rankings)
        return Judge(self.contest, family, self.clusters)

    def difference(self, arm: Sample, baseline: Sample) -> Difference:
        ours, theirs = self._paired(arm, baseline)
        pairs = 1 if arm.kind == baseline.kind == "fixed" else len(ours)
        level = fmean((theirs or baseline.scores).values())
        mean = fmean((ours or arm.scores).values()) - level
        reach, documents = self._reach(arm, baseline, ours, theirs)
        if reach is None:
            return Difference(mean, math.nan, pairs)
        down, up = reach(pairs)
        low, high, equivalent = mean - down, mean + up, self._is_small(mean, down, up)
        if self.contest.is_accuracy:  # only now: a lucky baseline must not make an arm equivalent
            low, high = max(low, -level), min(high, 1 - level)
        margin = max(mean - low, high - mean)
        return Difference(mean, margin, pairs, documents, low, high, equivalent)

    def more_seeds(self, arm: Sample, baseline: Sample) -> float | None:
        """How many would resolve it, if its mean and its noise stayed as they are.

        Infinite if that is beyond `MOST_SEEDS`, and None if no number would.
        """
        if arm.kind == baseline.kind == "fixed":
            return None
        gap, (ours, theirs) = self.difference(arm, baseline), self._paired(arm, baseline)
        of_documents, _ = self._over_documents(arm, baseline, ours)
        if gap.pairs < 2:
            return None if math.isnan(of_documents) else 3 - gap.pairs
        reach, _ = self._reach(arm, baseline, ours, theirs)

        def resolves(down: float, up: float) -> bool:
            return not -up <= gap.mean <= down or self._is_small(gap.mean, down, up)

        if reach is None or (gap.documents and not resolves(of_documents, of_documents)):
            return None
        counts = range(gap.pairs + 1, MOST_SEEDS + 1)
        too_few = bisect_left(counts, True, key=lambda pairs: resolves(*reach(pairs)))
        return too_few + 1 if too_few < len(counts) else math.inf

    def _is_small(self, mean: float, down: float, up: float) -> bool:
        return max(down - mean, mean + up) < (self.contest.smallest_difference or 0)

    def _paired(self, arm: Sample, baseline: Sample) -> tuple[Scores, Scores]:
        ours, theirs = self._scores[arm], self._scores[baseline]
        seeds = sorted(ours.keys() & theirs.keys())
        return {seed: ours[seed] for seed in seeds}, {seed: theirs[seed] for seed in seeds}

    def _reach(
        self, arm: Sample, baseline: Sample, ours: Scores, theirs: Scores
    ) -> tuple[Reach | None, int]:
        """The interval's reach, or None if there is no interval, and its number of documents."""
        of_documents, documents = self._over_documents(arm, baseline, ours)
        if math.isnan(of_documents):
            return None, 0
        if arm.kind == baseline.kind == "fixed":
            return lambda _: (of_documents, of_documents), documents
        if len(ours) < 2:
            return None, 0
        spreads, at_stake = self._spreads(arm, baseline), self._at_stake(ours, theirs)

        def reach(pairs: int) -> tuple[float, float]:
            margin = math.hypot(noise.margin(spreads, len(ours), pairs), of_documents)
            risk = RISK * statistics.share_of_risk(pairs) / self.family.comparisons
            if step := max(arm.step, baseline.step):
                # Such scores tie by luck, and then show no noise. They have at least rounding's.
                rounding = step / math.sqrt(6 * pairs)
                margin = max(margin, statistics.student(pairs - 1, risk) * rounding)
            if at_stake is None:
                return margin, margin
            down, up = at_stake.reach(ours.values(), theirs.values(), pairs, risk)
            return margin + down, margin + up

        return reach, documents

    def _spreads(self, arm: Sample, baseline: Sample) -> list[noise.Spread]:
        """Controls and fixed arms are quieter than designs, so they join only their own pool."""
        kinds = {arm.kind, baseline.kind} - {"fixed"}
        pool = tuple(
            sample
            for sample in self.contest.samples
            if sample in (arm, baseline) or (kinds == {sample.kind} and not sample.is_control)
        )
        if pool not in self._noises:
            scores = [self._scores[sample] for sample in pool]
            levelled = list(map(self.clusters.levelled, scores)) if self.clusters else scores
            self._noises[pool] = Noise(levelled)
        return self._noises[pool].spreads(pool.index(arm), pool.index(baseline), self.family)

    def _at_stake(self, ours: Scores, theirs: Scores) -> Clusters | None:
        """The clusters, if luck between them may be what sets these two apart, or together."""
        if (found := self.clusters) is None:
            # Two seeds of each agree by luck too often to show that there are no clusters.
            suspected = Clusters(*sorted(fmean(each.values()) for each in (ours, theirs)))
            too_few = self.contest.is_accuracy and len(ours) == 2
            return suspected if too_few and suspected.jump > clusters.LEAST_JUMP else None
        designs = (sample for sample in self.contest.samples if not sample.is_control)
        sides = [side for s in designs for side in set(map(found.is_upper, s.scores.values()))]
        common = min(sides.count(False), sides.count(True)) > 1  # and not one arm's own trouble
        return found if common or found.divide([*ours.values(), *theirs.values()]) else None

    def _over_documents(self, arm: Sample, baseline: Sample, seeds: Scores) -> tuple[float, int]:
        """The margin for the choice of documents, and their number.

        A run that has not trained is moved little by its seed, or not at all, and seeds alone
        would make any gap look certain.
        """
        if arm.kind == baseline.kind == "trained":
            return 0.0, 0
        tables = [
            sample.documents.get(min(sample.scores) if sample.kind == "fixed" else seed)
            for sample in (arm, baseline)
            for seed in seeds
        ]
        lengths = {tuple(tokens for _, tokens in table or ()) for table in tables}
        if len(lengths) != 1 or not all(lengths):
            return math.nan, 0
        nats = np.array(tables)[:, :, 0].reshape(2, len(seeds), -1).mean(axis=1)
        tokens = np.array(lengths.pop(), dtype=float)
        family = self.family.comparisons
        return statistics.over_documents(nats[0] - nats[1], tokens, family), len(tokens)
