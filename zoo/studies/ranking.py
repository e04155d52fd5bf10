"""Rank arms that met the same conditions, and judge each against the baseline."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from zoo.studies import differences
from zoo.studies.clusters import Clusters
from zoo.studies.differences import Contest, Judge, Sample
from zoo.studies.results import Design, Result, depends_on_seed
from zoo.studies.statistics import Difference

STANDING_IN = (
    "These runs start from a trained model. They measure how well a design can stand in for that "
    "model's attention, which favours designs like it."
)


@dataclass(eq=False)
class Arm:
    """One design, with one run for each seed that has a score.

    Attributes:
        failed: Its runs that failed. The survivors are then no fair sample, and show nothing.
        difference: From the baseline, if neither has a failed run.
        more_seeds: About how many would resolve that difference, if it is open and any would.
        on_front: Whether no arm is shown to beat it on both score and cache.
        by_rate: In a search, the validation score of each rate and seed. NaN for a failed run.
    """

    name: str
    runs: list[Result]
    failed: list[Result] = field(default_factory=list)
    difference: Difference | None = None
    more_seeds: float | None = None
    on_front: bool = False
    by_rate: dict[float, dict[int, float]] = field(default_factory=dict)

    def mean(self, key: str) -> float:
        return fmean(run.number(key) for run in self.runs)

    def by_seed(self, key: str) -> dict[int, float]:
        return {run.seed: run.number(key) for run in self.runs}

    @property
    def architecture(self) -> dict[str, Any]:
        return self.runs[0].record["architecture"]

    @property
    def is_control(self) -> bool:
        return self.runs[0].is_control


@dataclass
class Ranking:
    """Arms that met the same conditions, best first.

    Attributes:
        apart: How those conditions differ from the ones of its group's main ranking.
        absent: The runs of arms that belong here, but have no score yet.
        comparisons: How many the whole report makes.
        clusters: Where its runs end, if they either learn or do not.
    """

    design: Design
    group: str
    apart: str
    arms: list[Arm]
    baseline: Arm
    absent: list[Result]
    notes: list[str] = field(default_factory=list)
    smallest_difference: float | None = None
    comparisons: int = 1
    clusters: Clusters | None = None

    @property
    def metric(self) -> str:
        return self.design.ranked_by

    @property
    def title(self) -> str:
        apart = f"Ranked apart, because {self.apart}." if self.apart else ""
        return ": ".join(filter(None, (self.group, apart)))

    @property
    def sound_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if not arm.failed]

    @property
    def failed(self) -> list[str]:
        """The names of the arms with a failed seed, whether or not any survived."""
        names = [arm.name for arm in self.arms if arm.failed]
        return list(dict.fromkeys(names + [run.arm for run in self.absent if run.failure]))

    @property
    def controls(self) -> dict[str, bool]:
        """For each block-local arm, whether the baseline is shown to beat it."""
        if self.baseline.is_control:
            return {}
        absent = {run.arm: False for run in self.absent if run.is_control and len(self.arms) > 1}
        return absent | {a.name: self.verdict(a) == "worse" for a in self.arms if a.is_control}

    @property
    def blind(self) -> bool:
        """Whether the runs fail to show that distant context helps at all."""
        return not all(self.controls.values())

    @property
    def retrofits(self) -> bool:
        """Whether it compares designs that were put into weights trained with another."""
        runs = [arm.runs[0] for arm in self.arms]
        designs = {run.record["label"] for run in runs if run.record["initial_weights"]}
        return len(designs) > 1 or any(r.facts["convert.tokens"] is not None for r in runs)

    def verdict(self, arm: Arm) -> str:
        if arm is self.baseline:
            return "baseline"
        if (gap := arm.difference) is None:
            return "failed" if arm.failed else "baseline failed"
        return _verdict(gap, self.metric)


def better(value: str) -> int:
    """The sign that makes lower better."""
    is_loss = value.endswith(("/loss", "/perplexity", "/bits_per_byte"))  # whatever its set's name
    return -1 if re.search("accuracy|per_s$|utilisation", value) and not is_loss else 1


def rank(
    design: Design, arms: list[Arm], absent: list[Result], wanted: Sequence[str], apart: str
) -> Ranking:
    """Not yet judged. The baseline is the first of the `wanted` that is among the arms."""
    metric, named, notes = design.ranked_by, {arm.name: arm for arm in arms}, []
    baseline = next((named[name] for name in wanted if name in named), None)
    baseline = baseline or max(arms, key=_as_baseline)
    if wanted and wanted[0] != baseline.name and not apart:
        notes.append(f"{wanted[0]} has no result here, so {baseline.name} is the baseline.")
    arms = sorted(arms, key=lambda arm: (bool(arm.failed), better(metric) * arm.mean(metric)))
    group = baseline.runs[0].group
    return Ranking(design, group, apart, arms, baseline, absent, notes, design.smallest_difference)


def _as_baseline(arm: Arm) -> tuple[bool, bool, float]:
    """The one that reads the most. Never by score, which would bias every difference."""
    reads_all = not (arm.architecture["routing"] or arm.mean("attended_share") < 1 - 1e-9)
    return reads_all, not arm.is_control, arm.mean("cache_bytes")


def judge(rankings: Sequence[Ranking]) -> None:
    """Give a report's arms their differences and their places on the front."""
    samples = [{arm: _sample(arm, r.metric) for arm in r.sound_arms} for r in rankings]
    contests = [_contest(r, list(s.values())) for r, s in zip(rankings, samples, strict=True)]
    for ranking, of, each in zip(rankings, samples, differences.judges(contests), strict=True):
        ranking.comparisons, ranking.clusters = each.family.comparisons, each.clusters
        for arm in [] if ranking.baseline.failed else of:
            if arm is not ranking.baseline:
                arm.difference = each.difference(of[arm], of[ranking.baseline])
                if not arm.difference.resolved:
                    arm.more_seeds = each.more_seeds(of[arm], of[ranking.baseline])
        _mark_the_front(ranking, of, each.among_all_pairs())


def _sample(arm: Arm, metric: str) -> Sample:
    first = arm.runs[0]
    documents = {run.seed: run.facts.get("loss_by_document") for run in arm.runs}
    is_random = depends_on_seed(first.record["recipe"])
    return Sample(
        arm.by_seed(metric),
        "trained" if first.trained else "converted" if is_random else "fixed",
        arm.is_control,
        documents if metric == "val/loss" else {},
    )


def _contest(ranking: Ranking, samples: list[Sample]) -> Contest:
    """Arms that are still to come count already, so that an early look takes no more risk."""
    shares = all(0 <= score <= 1 for sample in samples for score in sample.scores.values())
    is_accuracy = "accuracy" in ranking.metric and better(ranking.metric) < 0 and shares
    awaited = set() if ranking.apart else {run.arm for run in ranking.absent if not run.failure}
    return Contest(samples, is_accuracy, ranking.smallest_difference, len(awaited))


def _mark_the_front(ranking: Ranking, samples: dict[Arm, Sample], pairwise: Judge) -> None:
    """An arm leaves it only for one that is shown to be better, or as good with less cache."""
    cache = {arm: arm.mean("cache_bytes") for arm in samples}

    def beats(winner: Arm, loser: Arm) -> bool:
        if loser is ranking.baseline:
            gap, winning = winner.difference, "better"
        elif winner is ranking.baseline:
            gap, winning = loser.difference, "worse"
        else:
            gap, winning = pairwise.difference(samples[winner], samples[loser]), "better"
        verdict = gap and _verdict(gap, ranking.metric)
        return verdict == winning or (verdict == "equivalent" and cache[winner] < cache[loser])

    for arm in samples:
        no_dearer = (other for other in samples if other is not arm and cache[other] <= cache[arm])
        arm.on_front = not any(beats(other, arm) for other in no_dearer)


def _verdict(gap: Difference, metric: str) -> str:
    if not gap.resolved:
        return "unresolved" if gap.has_interval else "no interval"
    if gap.equivalent:
        return "equivalent"
    return "better" if better(metric) * gap.mean < 0 else "worse"
