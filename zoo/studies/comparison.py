"""Sort runs into arms and fair rankings, and say what each ranking can show."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeVar

from zoo.errors import ZooError, suggest
from zoo.studies import fairness, statistics
from zoo.studies.results import Design, Result
from zoo.studies.statistics import CONFIDENCE, Difference
from zoo.training.runs import RECORD, kernel_names

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(eq=False)
class Arm:
    """One design, with one run for each seed."""

    name: str
    runs: list[Result]
    difference: Difference | None = None  # the baseline has none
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
        """Block-local throughout, so it shows what a model scores without distant context."""
        policy = self.architecture["routing"] or {}
        return policy.get("top_k") == 1 and not (policy["full_layers"] or policy["full_after"])


@dataclass
class Ranking:
    """Arms that met the same conditions, best first.

    Attributes:
        apart: How those conditions differ from the ones of its group's main ranking.
    """

    group: str
    metric: str
    arms: list[Arm]
    baseline: Arm
    apart: str
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        apart = f"Ranked apart, because {self.apart}." if self.apart else ""
        return ": ".join(filter(None, (self.group, apart)))

    @property
    def controls(self) -> list[Arm]:
        """Block-local arms, if there is a full-attention baseline to hold against them."""
        full = not self.baseline.architecture["routing"]
        return [arm for arm in self.arms if arm.is_control and full]

    @property
    def blind(self) -> bool:
        """Whether the runs fail to show that distant context helps at all."""
        return any(self.verdict(control) != "worse" for control in self.controls)

    def verdict(self, arm: Arm) -> str:
        if (gap := arm.difference) is None:
            return "baseline"
        if not gap.resolved:
            return "unresolved" if gap.pairs > 1 else "no interval"
        return "better" if better(self.metric) * gap.mean < 0 else "worse"


@dataclass
class Comparison:
    design: Design
    runs: list[Result]
    rankings: list[Ranking]
    notes: list[str]

    @property
    def all_notes(self) -> list[str]:
        """Each ranking's, after its title, and then those on all runs."""
        titled = [
            f"{ranking.title}: {note}" if ranking.title else note
            for ranking in self.rankings
            for note in ranking.notes
        ]
        return titled + self.notes


def better(metric: str) -> int:
    """The sign that makes lower better."""
    return -1 if "accuracy" in metric else 1


def compare(runs: Sequence[Result], design: Design, baseline: str | None = None) -> Comparison:
    metric = design.metric.replace("val/", "test/") if design.learning_rates else design.metric
    notes, scored = [], []
    for run in runs:
        if run.status == "failed":
            notes.append(f"{run.name} failed. {run.error}".strip())
        elif math.isfinite(run.number(metric)):
            scored.append(run)
        elif run.record:
            notes.append(f"{run.name} is {run.status}, and has no {metric}.")
    if waiting := sum(run.status == "not started" for run in runs):
        notes.append(f"{waiting} of {len(runs)} runs have not started.")
    _name_arms(scored)
    if baseline and baseline not in (arms := {run.arm for run in scored}):
        raise ZooError(f"baseline '{baseline}' is not an arm. {suggest(baseline, arms)}")

    rankings = []
    for group, members in _by(scored, lambda run: run.group).items():
        held = {run: fairness.conditions(run, design.axes) for run in members}
        alike = defaultdict(list)
        for run, conditions in held.items():
            alike[json.dumps(conditions, sort_keys=True)].append(run)
        # The main ranking is the one with the most finished runs.
        sets = sorted(alike.values(), key=lambda s: -sum(r.status == "finished" for r in s))
        for each in sets:
            apart = fairness.describe(held[each[0]], held[sets[0][0]])
            wanted = baseline or design.baselines.get(group)
            rankings.append(_rank(each, design, metric, wanted, apart))
    tuned = fairness.within("optimizer.lr", design.axes) or design.learning_rates
    if not tuned and any(len(ranking.arms) > 1 for ranking in rankings):
        notes.append("Learning rates were not tuned, and can matter more than the design.")
    if len({run.record["data"]["tokenizer"] for run in scored}) > 1:
        notes.append("Losses under different tokenizers are not comparable: see val/bits_per_byte.")
    if len({(run.record["device"], run.record["devices"]) for run in scored}) > 1:
        notes.append("The runs had different hardware or threads, so speeds are not comparable.")
    return Comparison(design, list(runs), rankings, notes)


def _by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _name_arms(runs: Sequence[Result]) -> None:
    """A run from outside a study takes its label. Runs of one name must be of one design."""
    for (_, name), alike in _by(runs, lambda r: (r.group, r.arm or r.record["label"])).items():
        traits = {run: _traits(run) for run in alike}
        varying = [k for k in traits[alike[0]] if len({t[k] for t in traits.values()}) > 1]
        for run in alike:
            run.arm = ", ".join([name, *(f"{key} {traits[run][key]}" for key in varying)])


def _traits(run: Result) -> dict[str, str]:
    routing = run.record["architecture"]["routing"] or {}
    return {
        "label": run.record["label"],
        "full layers": str(routing.get("full_layers")),
        "kernel": kernel_names(run.record) if run.facts["model.kernel"] != "auto" else "auto",
        "source": run.record.get("source", "unknown")[:6],
    }


def _rank(
    runs: list[Result], design: Design, metric: str, wanted: str | None, apart: str
) -> Ranking:
    notes: list[str] = []
    arms = []
    for name, members in _by(runs, lambda run: run.arm).items():
        chosen = _at_best_rate(name, members, design, notes) if design.learning_rates else members
        arms.append(Arm(name, _one_per_seed(chosen, notes)))
    baseline = next((arm for arm in arms if arm.name == wanted), None)
    if baseline is None:  # never by score, which would bias every difference
        baseline = max(arms, key=lambda a: (not a.architecture["routing"], a.mean("cache_bytes")))
        if wanted and not apart:
            notes.append(f"{wanted} has no result here, so {baseline.name} is the baseline.")
    rivals = [arm for arm in arms if arm is not baseline]
    family = sum(not arm.is_control for arm in rivals)
    for arm in rivals:
        size = 1 if arm.is_control else family
        arm.difference = statistics.paired(arm.by_seed(metric), baseline.by_seed(metric), size)
    arms.sort(key=lambda arm: better(metric) * arm.mean(metric))
    points = [(arm.mean("cache_bytes"), better(metric) * arm.mean(metric)) for arm in arms]
    for arm, unbeaten in zip(arms, statistics.front(points), strict=True):
        arm.on_front = unbeaten
    ranking = Ranking(runs[0].group, metric, arms, baseline, apart)
    ranking.notes = _on_controls(ranking) + _on_intervals(rivals, family) + notes
    if any(run.status != "finished" for run in runs):
        ranking.notes.append(
            f"Not finished: {_list(r.name for r in runs if r.status != 'finished')}."
        )
    return ranking


def _one_per_seed(runs: list[Result], notes: list[str]) -> list[Result]:
    """A repeat of a seed is no new evidence."""
    kept = []
    for _, repeats in sorted(_by(runs, lambda run: run.seed).items()):
        *older, newest = sorted(repeats, key=lambda run: (run.folder / RECORD).stat().st_mtime)
        notes += [f"{run.name} is left out: {newest.name} repeats its seed." for run in older]
        kept.append(newest)
    return kept


def _at_best_rate(name: str, runs: list[Result], design: Design, notes: list[str]) -> list[Result]:
    """By validation, among the rates at which the most seeds finished."""
    rates = _by(runs, lambda run: run.number("optimizer.lr"))
    score = {
        lr: better(design.metric) * Arm(name, r).mean(design.metric) for lr, r in rates.items()
    }
    best = min(rates, key=lambda lr: (-len(rates[lr]), score[lr]))
    if best in (min(design.learning_rates), max(design.learning_rates)):
        notes.append(f"{name}: the best learning rate, {best:g}, is at the edge of the grid.")
    return rates[best]


def _on_controls(ranking: Ranking) -> list[str]:
    baseline, controls = ranking.baseline.name, _list(arm.name for arm in ranking.controls)
    if ranking.blind:
        return [
            f"These runs cannot rank attention designs: {baseline} is not shown to beat "
            f"{controls}, which sees only its own block. Train longer, or add seeds."
        ]
    return [f"{baseline} beats {controls}, so the runs use distant context."] if controls else []


def _on_intervals(rivals: list[Arm], family: int) -> list[str]:
    gaps = {arm.name: arm.difference for arm in rivals if arm.difference}
    lone = [name for name, gap in gaps.items() if gap.pairs < 2]
    unresolved = [
        f"{name} {gap.margin:.2g}"
        for name, gap in gaps.items()
        if gap.pairs > 1 and not gap.resolved
    ]
    notes = []
    if len(lone) < len(gaps):
        corrected = f", corrected for {family} comparisons" if family > 1 else ""
        notes.append(f"Intervals are {CONFIDENCE:.0%}, over paired seeds{corrected}.")
    if unresolved:
        notes.append(f"Not resolved, with the difference that it would take: {_list(unresolved)}.")
    if lone:
        whose = "" if len(lone) == len(gaps) else f" for {_list(lone)}"
        notes.append(f"One shared seed or none gives no interval{whose}: the order may be noise.")
    return notes


def _list(names: Iterable[str]) -> str:
    return "; ".join(names)
