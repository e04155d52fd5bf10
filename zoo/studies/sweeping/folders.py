"""Give each run of a study a folder, and find out what is left to do there."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from zoo.files import atomic
from zoo.storage.history import UNKNOWN
from zoo.storage.records import Run, claim
from zoo.studies.judging import results
from zoo.studies.judging.exams import Exam, HarnessTask
from zoo.studies.judging.results import ERROR, MANIFEST, Design, RecordedRun
from zoo.studies.sweeping.planning import RunPlan, folder_of
from zoo.studies.sweeping.study import Study
from zoo.studies.sweeping.worker import Worker
from zoo.training import identity


class Found(NamedTuple):
    """What earlier sweeps left of a planned run.

    Attributes:
        run: The version with its identity, or else the trained one that is nearest to that.
        changed: In the second case, how the plan differs from that run.
        keepable: Whether it has finished, and differs only in code, so `keep_stale` may use it.
    """

    run: Run | None
    changed: str = ""
    keepable: bool = False


def find(plan: RunPlan) -> Found:
    stale = []
    for run in Run.existing(plan.root, plan.recipe["name"]):
        if (record := run.record()) is None:
            continue
        changed = identity.differences(record, plan.facts)
        # A dry run may have been unable to read the text or the weights.
        changed = {key: pair for key, pair in changed.items() if pair[1] != identity.UNREAD}
        if record["changes"]:
            changed["what was changed on resuming"] = record["changes"][0]["setting"], "nothing"
        if not changed:
            return Found(run)
        of_code = (
            k in identity.ALL_CODE or str(old).startswith(UNKNOWN)
            for k, (old, _) in changed.items()
        )
        keepable = record["status"] == "finished" and all(of_code)
        if record["step"]:
            stale.append(
                ((not keepable, len(changed)), Found(run, identity.describe(changed), keepable))
            )
    return min(stale, key=lambda pair: pair[0])[1] if stale else Found(None)


def on_stale(found: Sequence[Found]) -> list[str]:
    """For each change, the runs that it concerns."""
    names = defaultdict(list)
    for run, changed, _ in found:
        if run and changed:
            names[changed].append(run.name.partition("/")[2])
    return [
        f"{', '.join(runs[:3])}{f' and {len(runs) - 3} more' if runs[3:] else ''}: {changed}."
        for changed, runs in names.items()
    ]


def outcome(study: Study, plan: RunPlan, keep_stale: bool) -> RecordedRun | None:
    """The planned run's result, if it has ended, well or badly."""
    found = find(plan)
    if (run := _usable(plan, found, keep_stale)) is None:
        return None
    worker = Worker(plan, run, bool(study.learning_rates), keep_optimizer=True)
    kept = run is found.run and bool(found.changed)
    scored = (kept or worker.done_but_for_exams()) and not any(
        map(worker.decides, worker.exams_left())
    )
    if not (scored or (run.logs / ERROR).exists()):
        return None
    record = (run.record() or {}) | (_vouched_for(plan) if kept else {})
    design = _design(study, {run.name: [plan.group, plan.arm]}, plan.exams)
    return RecordedRun(run.logs, run.name, record, plan.group, plan.arm, design)


@contextmanager
def claimed(
    study: Study,
    plans: Sequence[RunPlan],
    keep_optimizer: bool,
    keep_stale: bool = False,
    notes: Sequence[str] = (),
    searching: bool = False,
) -> Iterator[tuple[list[Worker], list[Found]]]:
    """Lock the sweep's folder, and write its manifest. Gives the work left, and what was found."""
    folder = folder_of(study, plans[0].recipe)
    with claim(folder, f"Another sweep is running in {folder}."):
        found = [find(plan) for plan in plans]
        workers, kept = [], []
        for plan, each in zip(plans, found, strict=True):
            run = _usable(plan, each, keep_stale) or Run.create(plan.root, plan.recipe["name"])
            workers.append(Worker(plan, run, bool(study.learning_rates), keep_optimizer))
            if run is each.run and each.changed:
                kept.append(workers[-1])
        spared = [each for each in found if each.keepable and keep_stale]
        notes = [*notes, *(f"Kept although out of date: {line}" for line in on_stale(spared))]
        design = _manifest(study, workers, kept, notes, folder)
        _write_manifest(replace(design, searching=searching), folder)
        # A kept run is not trained again, but may have exams to take.
        yield [w for w in workers if (w.exams_left() if w in kept else not w.done())], found


def _usable(plan: RunPlan, found: Found, keep_stale: bool) -> Run | None:
    """The run that was found, or else one that an earlier sweep claimed and never started."""
    if found.run and (not found.changed or (found.keepable and keep_stale)):
        return found.run
    for run in Run.existing(plan.root, plan.recipe["name"]):
        if run.logs.exists() and run.record() is None and not run.checkpoints.exists():
            return run
    return None


def _vouched_for(plan: RunPlan) -> dict[str, Any]:
    """Today's facts, which replace a kept run's own so that it ranks with the new runs."""
    keys = "code", "trainer_code", "source", "modules", "initial_weights"
    return {key: plan.facts[key] for key in keys}


def _manifest(
    study: Study, workers: Sequence[Worker], kept: Sequence[Worker], notes: list[str], folder: Path
) -> Design:
    def place(run: Run) -> str:
        return run.logs.relative_to(folder).as_posix()

    runs = [(worker.run, worker.plan) for worker in workers]
    firsts = [worker.plan for worker in workers if worker.plan.seed == study.seeds[0]]
    runs += [(run, plan) for plan in firsts for run in _diverged(plan, study.seeds)]
    return replace(
        _design(
            study,
            {place(run): [plan.group, plan.arm] for run, plan in runs},
            workers[0].plan.exams,
        ),
        kept={place(worker.run): _vouched_for(worker.plan) for worker in kept},
        notes=notes,
    )


def _design(study: Study, runs: dict[str, list[str]], exams: Sequence[Exam]) -> Design:
    return Design(
        name=study.name,
        question=study.question,
        axes=study.all_axes,
        baselines={group.name: group.baseline for group in study.groups},
        learning_rates=study.learning_rates,
        metric=study.metric,
        smallest_difference=study.smallest_difference,
        figures=study.figures,
        runs=runs,
        conditions=study.origins,
        starved=any(group.starved for group in study.groups),
        lengths=study.lengths,
        tasks={exam.key: list(exam.shown) for exam in exams if isinstance(exam, HarnessTask)},
    )


def _diverged(plan: RunPlan, seeds: Sequence[int]) -> Iterator[Run]:
    """The arm's diverged runs at seeds no longer listed. Dropping a seed undoes no failure."""
    arm = plan.recipe["name"].rpartition("/")[0]
    for file in sorted((plan.root / "logs" / arm).glob(f"seed-*/version_*/{ERROR}")):
        run = Run(
            plan.root,
            f"{arm}/{file.parents[1].name}",
            int(file.parent.name.removeprefix("version_")),
        )
        record = run.record()
        if record and record["recipe"]["seed_everything"] not in seeds:
            alike = list(identity.differences(record, plan.facts)) == ["seed_everything"]
            if alike and RecordedRun(run.logs, run.name, record).diverged:
                yield run


def _write_manifest(design: Design, folder: Path) -> None:
    """Where new runs replace finished ones, reports stay with those until the new have ended."""
    if reported := results.reported_design(folder):
        # A search counts no seed until it has ended at every rate, the new ones too.
        same_search = design.learning_rates == reported.learning_rates
        replaced = (name for name in reported.runs if not (same_search and name in design.runs))
        if any(results.status_in(folder / name) == "finished" for name in replaced):
            design = replace(design, earlier=asdict(replace(reported, waiting="")))
    with atomic(folder / MANIFEST) as file:
        file.write(json.dumps(asdict(design), indent=2).encode())
