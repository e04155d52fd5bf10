"""What a report says beside a ranking: what it can show, and what it cannot."""

import math
from collections.abc import Iterable

from zoo.studies.judging.differences import MOST_SEEDS
from zoo.studies.judging.ranking import STANDING_IN, Ranking, better
from zoo.studies.judging.results import WINDOW_LOCAL
from zoo.studies.judging.statistics import CONFIDENCE, Difference

_USE_CACHE = "the runs use the cache"
_BLOCK_EDGES = "the runs use context outside a block, if only the few tokens before its edge"


def on(ranking: Ranking) -> list[str]:
    topics = (
        _on_failures,
        _on_controls,
        _on_parameters,
        _on_intervals,
        _on_open_arms,
        _on_clusters,
        _on_retrofits,
    )
    notes = [note for topic in topics for note in topic(ranking)]
    runs = (run for arm in ranking.arms for run in arm.runs)
    if unfinished := [run.name for run in runs if run.status != "finished"]:
        notes.append(f"Not finished: {_list(unfinished)}.")
    return notes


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
    controls, starved = ranking.controls, ranking.starved
    windows = {name for name in controls if name.partition(", ")[0] == WINDOW_LOCAL}
    blocks = controls.keys() - starved - windows
    kinds = (
        (blocks, "attention", "sees only its own block", _BLOCK_EDGES),
        (windows, "attention", "sees only the last few tokens", "the runs use distant context"),
        (controls.keys() & starved, "cache", "has far less cache than any arm", _USE_CACHE),
    )
    baseline, notes = ranking.baseline.name, []
    for kind, designs, lack, shown in kinds:
        if not all(controls[name] for name in kind):
            measured = {arm.name for arm in ranking.arms if arm.difference} >= kind
            task = ", use a task that needs more cache" if designs == "cache" else ""
            advice = f"Train longer{task}, or add seeds."
            notes.append(
                f"These runs cannot rank {designs} designs: {baseline} is not shown to beat "
                f"{_list(sorted(kind))}, which {lack}. "
                + (advice if measured else "The runs of both must finish.")
            )
        elif kind:
            notes.append(f"{baseline} beats {_list(sorted(kind))}, so {shown}.")
    return notes


def _on_parameters(ranking: Ranking) -> list[str]:
    if not (unequal := ranking.unequal_parameters):
        return []
    gaps = _list(f"{arm.name} has {gap:+.0%}" for arm, gap in unequal.items())
    return [f"Parameters are not equal to {ranking.baseline.name}'s: {gaps}."]


def _on_retrofits(ranking: Ranking) -> list[str]:
    budgets = {arm.runs[0].facts["convert.tokens"] for arm in ranking.arms} - {None}
    unequal = (
        ["The conversions were fitted on unequal amounts of text."] if len(budgets) > 1 else []
    )
    return [STANDING_IN, *unequal] if ranking.retrofits else []


def _on_intervals(ranking: Ranking) -> list[str]:
    gaps = {arm.name: arm.difference for arm in ranking.arms if arm.difference}
    lone = [name for name, gap in gaps.items() if not gap.has_interval]
    notes = []
    if len(lone) < len(gaps):
        count = ranking.comparisons
        corrected = f", corrected for the report's {count} comparisons" if count > 1 else ""
        notes.append(f"Intervals are {CONFIDENCE:.0%}, over {_pairs(gaps.values())}{corrected}.")
        if ranking.smallest_difference:
            notes.append(f"Equivalent means within {ranking.smallest_difference:g} either way.")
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


def _on_open_arms(ranking: Ranking) -> list[str]:
    def needed(more: float | None) -> str:
        if more is None:
            return "more held-out documents"
        if math.isinf(more):
            return f"over {MOST_SEEDS} seeds"
        return f"about {more:.0f} more seed{'' if more == 1 else 's'}"

    arms = [arm for arm in ranking.arms if ranking.verdict(arm) == "unresolved"]
    if not arms:
        return []
    needs = _list(f"{arm.name}, {needed(arm.more_seeds)}" for arm in arms)
    note = f"Not resolved, with what it would take if the scores stay as they are: {needs}."
    if not ranking.smallest_difference and any(arm.more_seeds == math.inf for arm in arms):
        note += " With a smallest_difference, arms can be shown to be equivalent."
    return [note]


def _on_clusters(ranking: Ranking) -> list[str]:
    if (found := ranking.clusters) is None:
        return []
    upper_learns, counts = better(ranking.metric) < 0, []
    for arm in ranking.sound_arms:
        if found.split(scores := arm.by_seed(ranking.metric)):
            learnt = sum(found.is_upper(score) == upper_learns for score in scores.values())
            counts.append(f"{arm.name} learnt with {learnt} of {len(scores)} seeds")
    return [
        f"Runs either learn or do not, and end near {found.lower:.2g} or {found.upper:.2g}: "
        f"{_list(counts) or 'another table shows it'}. The intervals allow for that luck."
    ]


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
