"""Sort runs into arms, and arms into fair rankings."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zoo.errors import ZooError, suggest
from zoo.storage.records import RECORD, kernel_names
from zoo.studies.judging import by_condition, caveats, fairness, further
from zoo.studies.judging.ranking import Arm, Ranking, better, judge, rank
from zoo.studies.judging.results import Design, RecordedRun, on_split, require_smallest_difference


@dataclass
class Comparison:
    """All that a report shows. `design` is its study's manifest, if it has just one study."""

    design: Design
    runs: list[RecordedRun]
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


class Aim(NamedTuple):
    """The ranking and the arm that a run was meant for, however far it got."""

    ranking: str
    arm: str


def compare(
    runs: Sequence[RecordedRun],
    baseline: str | None = None,
    smallest_difference: float | None = None,
) -> Comparison:
    """The baseline and the smallest difference, if given, replace those of any study."""
    require_smallest_difference(smallest_difference)
    aims = {run: _aim(run) for run in runs}
    scored = [run for run in runs if _has(run, run.design.ranked_by) and not run.failure]
    _name_arms(scored, aims)
    if baseline and baseline not in (arms := {run.arm for run in scored}):
        raise ZooError(f"baseline '{baseline}' is not an arm. {suggest(baseline, arms)}")
    studies = [run.design for run in runs if not run.loose]
    tables = _fair_sets(scored, beside_a_study=bool(studies))
    rankings = [r for apart, alike in tables if (r := _ranking(alike, aims, baseline, apart))]
    for ranking in rankings:
        ranking.smallest_difference = smallest_difference or ranking.smallest_difference
    judge(rankings, _awaited_groups(runs, rankings))
    by_condition.mark(rankings)
    for ranking in rankings:
        ranking.notes[:0] = caveats.on(ranking)
    alone = studies and all(design == studies[0] for design in studies)
    notes = [*dict.fromkeys(note for d in studies for note in (d.waiting, *d.notes) if note)]
    notes += _on_unscored(runs, set(scored)) + _on_setups(scored, rankings)
    notes += further.notes(rankings)
    return Comparison(studies[0] if alone else Design(), list(runs), rankings, notes)


def _by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _has(run: RecordedRun, tag: str) -> bool:
    return math.isfinite(run.number(tag))


def _awaited_groups(runs: Sequence[RecordedRun], rankings: Sequence[Ranking]) -> list[int]:
    """The number of arms in each of a study's groups that has no ranking."""
    ranked = {ranking.group for ranking in rankings if not ranking.apart}
    awaited = {(run.group, run.arm) for run in runs if not (run.loose or run.failure)}
    unpicked = {group: n for run in runs for group, n in run.design.unpicked.items()}
    arms = Counter(group for group, _ in awaited) + Counter(unpicked)
    return [count for group, count in arms.items() if group not in ranked]


def _aim(run: RecordedRun) -> Aim:
    if not run.loose:
        return Aim(run.group, run.arm)
    held = fairness.held_equal(run) | {"tokens seen": None}
    return Aim(json.dumps(held, sort_keys=True), json.dumps(_traits(run)))


def _traits(run: RecordedRun) -> dict[str, str]:
    routing = run.record["architecture"]["routing"] or {}
    return {
        "label": run.record["label"],
        "full layers": str(routing.get("full_layers")),
        "kernel": kernel_names(run.record) if run.facts["model.kernel"] != "auto" else "auto",
        "conversion": str({k: v for k, v in run.record["recipe"]["convert"].items() if v}),
        "source": run.record["source"],
    }


def _name_arms(scored: Sequence[RecordedRun], aims: dict[RecordedRun, Aim]) -> None:
    """Runs of one name must be of one design. A loose run takes its label, never a study's arm."""
    taken = {run.arm for run in aims if not run.loose}
    for run in aims:
        if run.loose:
            label = run.record["label"]
            run.arm = f"{label}, outside the study" if label in taken else label
    for (_, name), alike in _by(scored, lambda run: (run.group, run.arm)).items():
        traits = {run: _traits(run) for run in alike}
        varying = [k for k in traits[alike[0]] if len({t[k] for t in traits.values()}) > 1]
        for run in alike:
            run.arm = ", ".join([name, *(f"{key} {traits[run][key]}" for key in varying)])


def _fair_sets(
    scored: list[RecordedRun], beside_a_study: bool
) -> list[tuple[str, list[RecordedRun]]]:
    """The runs that may be ranked together, each after the reason why they are ranked apart."""
    planned = _by((run for run in scored if not run.loose), lambda run: run.group)
    sets = [each for members in planned.values() for each in _alike_sets(members)]
    hosts = sets[0][1] if list(planned) == [""] else []
    for apart, alike in _alike_sets([run for run in scored if run.loose]):
        # No axis is free to a loose run, so it must equal every run that it would stand beside.
        held = fairness.held_equal(alike[0])
        gaps = (fairness.describe(held, fairness.held_equal(host)) for host in hosts)
        gap = next(filter(None, gaps), "") or _clash(alike, hosts)
        if hosts and not gap and all(_has(run, hosts[0].design.ranked_by) for run in alike):
            hosts += alike
        else:
            outside = "no study asks for these runs" if beside_a_study else ""
            sets.append(("; ".join(filter(None, (outside, gap or apart))), alike))
    return sets


def _alike_sets(runs: list[RecordedRun]) -> Iterator[tuple[str, list[RecordedRun]]]:
    """Sets of runs that held the same equal, each after how it differs from the main set.

    That comes first, and is the one with the most finished runs.
    """
    held = {run: _held_equal(run) for run in runs}
    sets: list[list[RecordedRun]] = []
    for alike in _by(runs, lambda run: json.dumps(held[run], sort_keys=True)).values():
        parts: list[list[RecordedRun]] = []
        for same in _by(alike, _code).values():
            if (part := next((p for p in parts if not _clash(same, p)), None)) is None:
                parts.append(part := [])
            part += same
        sets += parts
    ordered = sorted(sets, key=lambda alike: -sum(run.status == "finished" for run in alike))
    for alike in ordered:
        apart = fairness.describe(held[alike[0]], held[ordered[0][0]])
        yield apart or _clash(alike, ordered[0]), alike


def _code(run: RecordedRun) -> tuple[tuple[str, ...], str]:
    return run.variants, run.record["source"]


def _clash(runs: list[RecordedRun], others: list[RecordedRun]) -> str:
    ours, theirs = ({_code(run): run for run in each}.values() for each in (runs, others))
    return next(filter(None, (fairness.clash(a, b) for a in ours for b in theirs)), "")


def _held_equal(run: RecordedRun) -> dict[str, Any]:
    design = run.design
    held = fairness.held_equal(run, design.axes)
    # A finer tokenizer has a lower loss for each token, without being any better.
    if fairness.within("data.tokenizer", design.axes) and "bits_per_byte" not in design.metric:
        held["the tokenizer"] = run.record["data"]["tokenizer"]
    return held


def _ranking(
    runs: list[RecordedRun], aims: dict[RecordedRun, Aim], baseline: str | None, apart: str
) -> Ranking | None:
    design, arms = runs[0].design, []  # a study's runs come before its guests
    notes: list[str] = []
    here = set(runs)
    tables = {aims[run].ranking for run in runs}
    others = [run for run, aim in aims.items() if aim.ranking in tables and run not in here]
    for name, members in _by(runs, lambda run: run.arm).items():
        missing = [run for run in others if aims[run] == aims[members[0]]]
        build = _at_best_rate if members[0].design.learning_rates else _one_per_seed
        if arm := build(name, members, missing, notes):
            arms.append(arm)
    if not arms:
        return None
    ranked = {aims[arm.runs[0]] for arm in arms}
    absent = [run for run in runs + others if aims[run] not in ranked]
    wanted = list(filter(None, (baseline, design.baselines.get(runs[0].group))))
    ranking = rank(design, arms, absent, wanted, apart)
    ranking.notes += notes
    return ranking


def _one_per_seed(
    name: str, runs: list[RecordedRun], missing: list[RecordedRun], notes: list[str]
) -> Arm:
    """A repeat of a seed is no new evidence, but it does replace a failure."""
    kept = {}
    for seed, repeats in sorted(_by(runs, lambda run: run.seed).items()):
        *older, kept[seed] = sorted(repeats, key=_written)
        notes += [f"{run.name} is left out: {kept[seed].name} repeats its seed." for run in older]
    failed = [
        run
        for run in missing
        if run.failure and not (run.seed in kept and _written(kept[run.seed]) > _written(run))
    ]
    return Arm(name, list(kept.values()), failed)


def _written(run: RecordedRun) -> float:
    return (run.folder / RECORD).stat().st_mtime


def _at_best_rate(
    name: str, runs: list[RecordedRun], missing: list[RecordedRun], notes: list[str]
) -> Arm | None:
    """The arm at the rate with the best validation score, over the seeds that have ended.

    Diverging rules a rate out. So does having fewer seeds than another: the search dropped it.
    """
    tag = on_split("val", runs[0].design.metric)
    failed = [run for run in missing if run.failure]
    under_way = {run.seed for run in missing if not run.failure}
    ended = sorted((run for run in runs if run.seed not in under_way), key=lambda run: run.seed)
    arms = {
        # A crash may have hidden the best rate, so it counts against them all.
        lr: Arm(name, tried, [run for run in failed if run.rate == lr or not run.diverged])
        for lr, tried in _by(ended, lambda run: run.rate).items()
    }
    if not arms:
        return None
    recorded = [*runs, *(run for run in failed if run.record)]
    by_rate = {
        lr: {run.seed: math.nan if run.failure else run.number(tag) for run in tried}
        for lr, tried in sorted(_by(recorded, lambda run: run.rate).items())
    }
    sound = [arm for arm in arms.values() if not arm.failed]
    most = max(len(arm.runs) for arm in sound or arms.values())
    kept = [lr for lr, arm in arms.items() if len(arm.runs) + len(arm.failed) >= most]
    best = min(kept, key=lambda lr: (len(arms[lr].failed), better(tag) * arms[lr].mean(tag)))
    arms[best].by_rate = by_rate
    if arms[best].at_an_edge:
        notes.append(f"{name}: the best learning rate, {best:g}, is at the edge of those tried.")
    return arms[best]


def _on_unscored(runs: Sequence[RecordedRun], scored: set[RecordedRun]) -> list[str]:
    notes = []
    for run in runs:
        if run.failure:
            notes.append(f"{run.name} {run.failure}")
        elif run.record and run not in scored:
            notes.append(f"{run.name} is {run.status}, and has no {run.design.ranked_by}.")
    if waiting := sum(run.status == "not started" for run in runs):
        notes.append(f"{waiting} of {len(runs)} runs have not started.")
    if any(run.design.learning_rates and not run.failure for run in set(runs) - scored):
        notes.append(
            "A seed counts for an arm once it has ended at every rate that is still tried."
        )
    return notes


def _on_setups(scored: Sequence[RecordedRun], rankings: Sequence[Ranking]) -> list[str]:
    notes = []
    trained = (r for r in rankings if any(arm.runs[0].trained for arm in r.arms))
    designs = [ranking.design for ranking in trained if len(ranking.arms) > 1]
    if not all(d.learning_rates or fairness.within("optimizer.lr", d.axes) for d in designs):
        notes.append("Learning rates were not tuned, and can matter more than the design.")
    if len({run.record["data"]["tokenizer"] for run in scored}) > 1:
        notes.append("Losses under different tokenizers are not comparable: see val/bits_per_byte.")
    if len({(run.record["device"], run.record["devices"]) for run in scored}) > 1:
        notes.append("The runs had different hardware or threads, so speeds are not comparable.")
    if any(run.record.get("runs_per_gpu", 1) > 1 for run in scored):
        notes.append("Runs that shared a GPU are given no speed.")
    return notes
