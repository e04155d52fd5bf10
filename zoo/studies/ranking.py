"""Rank arms that met the same conditions, and say what the ranking can show."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from zoo.studies import differences, statistics
from zoo.studies.results import Design, Result
from zoo.studies.statistics import CONFIDENCE, Difference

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
    """

    name: str
    runs: list[Result]
    failed: list[Result] = field(default_factory=list)
    difference: Difference | None = None
    on_front: bool = False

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
    """

    design: Design
    group: str
    apart: str
    arms: list[Arm]
    baseline: Arm
    absent: list[Result]
    notes: list[str] = field(default_factory=list)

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
        if not gap.resolved:
            return "unresolved" if gap.has_interval else "no interval"
        return "better" if better(self.metric) * gap.mean < 0 else "worse"


def better(value: str) -> int:
    """The sign that makes lower better."""
    is_loss = value.endswith(("/loss", "/perplexity", "/bits_per_byte"))  # whatever its set's name
    return -1 if re.search("accuracy|per_s$|utilisation", value) and not is_loss else 1


def rank(
    design: Design, arms: list[Arm], absent: list[Result], wanted: Sequence[str], apart: str
) -> Ranking:
    """The baseline is the first of the `wanted` that is among the arms."""
    metric, named, notes = design.ranked_by, {arm.name: arm for arm in arms}, []
    baseline = next((named[name] for name in wanted if name in named), None)
    baseline = baseline or max(arms, key=_as_baseline)
    if wanted and wanted[0] != baseline.name and not apart:
        notes.append(f"{wanted[0]} has no result here, so {baseline.name} is the baseline.")
    rivals = [arm for arm in arms if arm is not baseline]
    family = sum(not arm.is_control for arm in rivals)
    for arm in rivals:
        if not (arm.failed or baseline.failed):
            size = 1 if arm.is_control else family
            arm.difference = differences.between(arm.runs, baseline.runs, metric, size)
    arms = sorted(arms, key=lambda arm: (bool(arm.failed), better(metric) * arm.mean(metric)))
    ranking = Ranking(design, baseline.runs[0].group, apart, arms, baseline, absent)
    sound = ranking.sound_arms
    points = [(arm.mean("cache_bytes"), better(metric) * arm.mean(metric)) for arm in sound]
    for arm, unbeaten in zip(sound, statistics.front(points), strict=True):
        arm.on_front = unbeaten
    ranking.notes = _on_failures(ranking) + _on_controls(ranking) + _on_intervals(ranking, family)
    ranking.notes += _on_retrofits(ranking) + notes
    if unfinished := [run.name for arm in arms for run in arm.runs if run.status != "finished"]:
        ranking.notes.append(f"Not finished: {_list(unfinished)}.")
    return ranking


def _as_baseline(arm: Arm) -> tuple[bool, bool, float]:
    """The one that reads the most. Never by score, which would bias every difference."""
    reads_all = not (arm.architecture["routing"] or arm.mean("attended_share") < 1 - 1e-9)
    return reads_all, not arm.is_control, arm.mean("cache_bytes")


def _on_failures(ranking: Ranking) -> list[str]:
    notes = []
    for arm in ranking.arms:
        if seeds := sorted({run.seed for run in arm.failed}):
            outcome = "no arm is judged against it" if arm is ranking.baseline else "is not judged"
            notes.append(
                f"{arm.name} failed at seed {', '.join(map(str, seeds))}, and {outcome}. "
                "Its score is that of the other seeds alone."
            )
    return notes


def _on_controls(ranking: Ranking) -> list[str]:
    baseline, controls = ranking.baseline.name, _list(ranking.controls)
    if ranking.blind:
        measured = {arm.name for arm in ranking.arms if arm.difference} >= ranking.controls.keys()
        advice = "Train longer, or add seeds." if measured else "The runs of both must finish."
        return [
            f"These runs cannot rank attention designs: {baseline} is not shown to beat "
            f"{controls}, which sees only its own block. {advice}"
        ]
    return [f"{baseline} beats {controls}, so the runs use distant context."] if controls else []


def _on_retrofits(ranking: Ranking) -> list[str]:
    budgets = {arm.runs[0].facts["convert.tokens"] for arm in ranking.arms} - {None}
    unequal = (
        ["The conversions were fitted on unequal amounts of text."] if len(budgets) > 1 else []
    )
    return [STANDING_IN, *unequal] if ranking.retrofits else []


def _on_intervals(ranking: Ranking, family: int) -> list[str]:
    rivals = [arm for arm in ranking.arms if arm is not ranking.baseline]
    gaps = {arm.name: arm.difference for arm in rivals if arm.difference}
    lone = [name for name, gap in gaps.items() if not gap.has_interval]
    unresolved = [
        f"{name} {gap.margin:.2g}"
        for name, gap in gaps.items()
        if gap.has_interval and not gap.resolved
    ]
    notes = []
    if len(lone) < len(gaps):
        corrected = f", corrected for {family} comparisons" if family > 1 else ""
        notes.append(f"Intervals are {CONFIDENCE:.0%}, over {_pairs(gaps.values())}{corrected}.")
    if unresolved:
        notes.append(f"Not resolved, with the difference that it would take: {_list(unresolved)}.")
    if lone:
        whose = "" if len(lone) == len(gaps) else f" for {_list(lone)}"
        why = "One shared seed or none gives no interval{}"
        if any(not arm.runs[0].trained for arm in ranking.arms):
            why = (
                "There is no interval{}. Without training, one needs val/loss as the metric, two "
                "held-out documents, and two seeds of any conversion"
            )
        notes.append(f"{why.format(whose)}: the order may be noise.")
    return notes


def _pairs(gaps: Iterable[Difference]) -> str:
    """What the intervals are over."""
    known = [gap for gap in gaps if gap.has_interval]
    if not (documents := max(gap.documents for gap in known)):
        return "paired seeds"
    if all(gap.pairs < 2 for gap in known):
        return f"{documents:,} paired documents, as nothing in these runs is random"
    return f"{documents:,} paired documents where an arm has not trained, and over any seeds"


def _list(names: Iterable[str]) -> str:
    return "; ".join(names)
