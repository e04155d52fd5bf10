"""Rank arms that met the same conditions, and judge each against the baseline."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from zoo.studies.judging import differences, exams
from zoo.studies.judging.clusters import Clusters
from zoo.studies.judging.differences import Contest, Judge, Sample
from zoo.studies.judging.results import Design, RecordedRun, depends_on_seed
from zoo.studies.judging.statistics import Difference

STANDING_IN = (
    "These runs start from a trained model. They measure how well a design can stand in for that "
    "model's attention, which favours designs like it."
)
RESOLVED = "better", "equivalent", "worse"
_REVERSED = {"better": "worse", "worse": "better"}


@dataclass(eq=False)
class Arm:
    """One design, with one run for each seed that has a score.

    Attributes:
        failed: Its runs that failed. The survivors are then no fair sample, and show nothing.
        difference: From the baseline, if neither has a failed run.
        more_seeds: About how many would resolve that difference, if it is open and any would.
        on_front: Whether it is shown to be worth its cache, against every arm with no more.
        may_be_on_front: Whether none of those is shown to be the better choice.
        by_rate: In a search, the validation score of each rate and seed. NaN for a failed run.
        under_all: In a study with conditions, its verdict under all of them, or why it has none.
    """

    name: str
    runs: list[RecordedRun]
    failed: list[RecordedRun] = field(default_factory=list)
    difference: Difference | None = None
    more_seeds: float | None = None
    on_front: bool = False
    may_be_on_front: bool = False
    by_rate: dict[float, dict[int, float]] = field(default_factory=dict)
    under_all: str = ""

    def mean(self, key: str) -> float:
        return fmean(run.number(key) for run in self.runs)

    def by_seed(self, key: str) -> dict[int, float]:
        return {run.seed: run.number(key) for run in self.runs}

    @property
    def architecture(self) -> dict[str, Any]:
        return self.runs[0].record["architecture"]

    @property
    def at_an_edge(self) -> bool:
        """Whether a search chose the lowest or the highest rate that it tried."""
        rates = sorted(self.by_rate)
        return self.runs[0].rate in rates[:1] + rates[-1:]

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
    absent: list[RecordedRun]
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
        """For each control, whether the baseline is shown to beat it."""
        if self.baseline.is_control or self.design.searching:
            return {}
        absent = {run.arm: False for run in self.absent if run.is_control and len(self.arms) > 1}
        return absent | {a.name: self.verdict(a) == "worse" for a in self.arms if a.is_control}

    @property
    def blind(self) -> bool:
        """Whether some control is not shown to be worse, so that the runs cannot rank designs."""
        return not all(self.controls.values())

    @property
    def starved(self) -> set[str]:
        """The name of the control with a starved cache, if there is one."""
        runs = [*self.absent, *(arm.runs[0] for arm in self.arms)]
        return {run.arm for run in runs if run.is_starved}

    @property
    def blind_to_cache(self) -> bool:
        """Whether that control is the only one that the baseline is not shown to beat."""
        unbeaten = {name for name, beaten in self.controls.items() if not beaten}
        return self.blind and unbeaten <= self.starved

    @property
    def unequal_parameters(self) -> dict[Arm, float]:
        """The designs with over 5% more or fewer parameters than the baseline, and that share."""
        theirs = self.baseline.mean("parameters")
        gaps = {arm: arm.mean("parameters") / theirs - 1 for arm in self.arms if not arm.is_control}
        return {arm: gap for arm, gap in gaps.items() if abs(gap) > 0.05}

    @property
    def retrofits(self) -> bool:
        """Whether it compares designs that were put into weights trained with another."""
        runs = [arm.runs[0] for arm in self.arms]
        designs = {run.record["label"] for run in runs if run.record["initial_weights"]}
        return len(designs) > 1 or any(r.facts["convert.tokens"] is not None for r in runs)

    def score(self, arm: Arm) -> float:
        """Its mean, less any luck of having other seeds than the baseline."""
        gap, baseline = arm.difference, self.baseline
        if gap is None or not gap.pairs or gap.pairs == len(arm.runs) == len(baseline.runs):
            return arm.mean(self.metric)
        return baseline.mean(self.metric) + gap.mean

    def verdict(self, arm: Arm) -> str:
        if arm is self.baseline:
            return "baseline"
        if (gap := arm.difference) is None:
            return "failed" if arm.failed else "baseline failed"
        if self.design.searching:  # the next rate may turn any difference round
            return "searching"
        return "cannot rank" if not arm.is_control and self.blind else _verdict(gap, self.metric)


def better(value: str) -> int:
    """1 if a lower value is better, and -1 if a higher one is."""
    if value.startswith(exams.TASKS):
        return 1 if exams.is_task_loss(value) else -1
    is_loss = value.endswith(("/loss", "/perplexity", "/bits_per_byte"))  # whatever its set's name
    return -1 if re.search("accuracy|per_s$|utilisation", value) and not is_loss else 1


def rank(
    design: Design, arms: list[Arm], absent: list[RecordedRun], wanted: Sequence[str], apart: str
) -> Ranking:
    """Not yet judged. The baseline is the first of the `wanted` that is among the arms."""
    named, notes = {arm.name: arm for arm in arms}, []
    baseline = next((named[name] for name in wanted if name in named), None)
    baseline = baseline or max(arms, key=_as_baseline)
    if wanted and wanted[0] != baseline.name and not apart:
        notes.append(f"{wanted[0]} has no result here, so {baseline.name} is the baseline.")
    group = baseline.runs[0].group
    return Ranking(design, group, apart, arms, baseline, absent, notes, design.smallest_difference)


def _as_baseline(arm: Arm) -> tuple[bool, bool, float]:
    """Prefer full attention, then the largest cache. Choosing by score would bias every gap."""
    reads_all = not (arm.architecture["routing"] or arm.mean("attended_share") < 1 - 1e-9)
    return not arm.is_control, reads_all, arm.mean("cache_bytes")


def judge(rankings: Sequence[Ranking], awaited_groups: Sequence[int] = ()) -> None:
    """Give a report's arms their differences, their order and their places on the front.

    `awaited_groups` has the number of arms in each group that has no ranking yet. They share the
    risk already, or a group that ends early would be judged more leniently.
    """
    samples = [{arm: _sample(arm, r.metric) for arm in r.sound_arms} for r in rankings]
    contests = [_contest(r, list(s.values())) for r, s in zip(rankings, samples, strict=True)]
    contests += [Contest([], awaited=arms) for arms in awaited_groups]
    judges = differences.judges(contests)[: len(rankings)]
    for ranking, of, each in zip(rankings, samples, judges, strict=True):
        ranking.comparisons, ranking.clusters = each.family.comparisons, each.clusters
        baseline = ranking.baseline
        rivals = [] if baseline.failed else [arm for arm in of if arm is not baseline]
        for arm in rivals:
            arm.difference = each.difference(of[arm], of[baseline])
        for arm in rivals:  # only now, as a design's verdict waits for those of the controls
            if ranking.verdict(arm) in ("unresolved", "no interval"):
                arm.more_seeds = each.more_seeds(of[arm], of[baseline])
        sign = better(ranking.metric)
        ranking.arms.sort(key=lambda arm: (bool(arm.failed), sign * ranking.score(arm)))
        if not (ranking.blind or ranking.design.searching):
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
        step=exams.step_of(metric, first.facts),
    )


def _contest(ranking: Ranking, samples: list[Sample]) -> Contest:
    """Arms that are still to come or left out count too, so no partial look takes more risk."""
    shares = all(0 <= score <= 1 for sample in samples for score in sample.scores.values())
    named_so = "accuracy" in ranking.metric or exams.is_task_accuracy(ranking.metric)
    is_accuracy = named_so and better(ranking.metric) < 0 and shares
    awaited = len({run.arm for run in ranking.absent if not run.failure})
    awaited += ranking.design.unpicked.get(ranking.group, 0)
    return Contest(
        samples, is_accuracy, ranking.smallest_difference, 0 if ranking.apart else awaited
    )


def _mark_the_front(ranking: Ranking, samples: dict[Arm, Sample], pairwise: Judge) -> None:
    """An unresolved difference neither wins a place on it nor loses one."""
    choices = (arm for arm in samples if not arm.runs[0].is_starved)  # its tiny cache would win
    cache = {arm: size for arm in choices if math.isfinite(size := arm.mean("cache_bytes"))}

    def against(arm: Arm, other: Arm) -> str:
        if other is ranking.baseline:
            verdict = ranking.verdict(arm)
        elif arm is ranking.baseline:
            verdict = _REVERSED.get(theirs := ranking.verdict(other), theirs)
        else:
            verdict = _verdict(pairwise.difference(samples[arm], samples[other]), ranking.metric)
        return "worse" if verdict == "equivalent" and cache[other] < cache[arm] else verdict

    for arm in cache:
        no_dearer = (other for other in cache if other is not arm and cache[other] <= cache[arm])
        verdicts = {against(arm, other) for other in no_dearer}
        arm.on_front = verdicts <= {"better", "equivalent"}
        arm.may_be_on_front = "worse" not in verdicts


def _verdict(gap: Difference, metric: str) -> str:
    if not gap.resolved:
        return "unresolved" if gap.has_interval else "no interval"
    if gap.equivalent:
        return "equivalent"
    return "better" if better(metric) * gap.mean < 0 else "worse"
