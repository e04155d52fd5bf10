"""Give each run of a study a folder, and find out what is left to do there."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from zoo.files import atomic
from zoo.storage.records import Run, claim
from zoo.studies import results
from zoo.studies.plan import Trial, folder_of
from zoo.studies.results import MANIFEST, Design
from zoo.studies.study import Study
from zoo.studies.worker import Task
from zoo.training import identity

_SET_BY_MATCHING = {"flops": ["trainer.max_steps"], "parameters": ["model.ffn_dim"]}


class Found(NamedTuple):
    """What earlier sweeps left of a trial.

    Attributes:
        run: The version with its identity, or else the finished one that is nearest to that.
        changed: In the second case, how the trial differs from that run.
    """

    run: Run | None
    changed: str = ""


def find(trial: Trial) -> Found:
    stale = []
    for run in Run.existing(trial.root, trial.recipe["name"]):
        if (record := run.record()) is None or record["changes"]:
            continue
        changed = identity.differences(record, trial.facts)
        # A dry run may have been unable to read the text or the weights.
        changed = {key: pair for key, pair in changed.items() if pair[1] != identity.UNREAD}
        if not changed:
            return Found(run)
        if record["status"] == "finished":
            stale.append((len(changed), Found(run, identity.describe(changed))))
    return min(stale, key=lambda pair: pair[0])[1] if stale else Found(None)


def on_stale(found: Sequence[Found]) -> list[str]:
    """For each change, the finished runs that it concerns."""
    names = defaultdict(list)
    for run, changed in found:
        if run and changed:
            names[changed].append(run.name.partition("/")[2])
    return [
        f"{', '.join(runs[:3])}{f' and {len(runs) - 3} more' if runs[3:] else ''}: {changed}."
        for changed, runs in names.items()
    ]


@contextmanager
def claimed(
    study: Study, trials: Sequence[Trial], keep_optimizer: bool, keep_stale: bool = False
) -> Iterator[tuple[list[Task], list[Found]]]:
    """The tasks that are not yet done, and what was found. No other sweep can take them."""
    folder = folder_of(study, trials[0].recipe)
    with claim(folder, f"Another sweep is running in {folder}."):
        found = [find(trial) for trial in trials]
        tasks, kept = [], []
        for trial, (run, changed) in zip(trials, found, strict=True):
            if run is None or (changed and not keep_stale):
                run, changed = _new_version(trial), ""
            tasks.append(Task(trial, run, bool(study.learning_rates), keep_optimizer))
            kept += [tasks[-1]] if changed else []
        notes = [f"Kept although out of date: {line}" for line in on_stale(found) if keep_stale]
        _write_manifest(_design(study, tasks, kept, notes, folder), folder)
        yield [task for task in tasks if task not in kept and not task.done()], found


def _new_version(trial: Trial) -> Run:
    """Or one that an earlier sweep claimed and never started."""
    for run in Run.existing(trial.root, trial.recipe["name"]):
        if run.logs.exists() and run.record() is None and not run.checkpoints.exists():
            return run
    return Run.create(trial.root, trial.recipe["name"])


def _design(
    study: Study, tasks: Sequence[Task], kept: Sequence[Task], notes: list[str], folder: Path
) -> Design:
    def place(task: Task) -> str:
        return task.run.logs.relative_to(folder).as_posix()

    searched = ["optimizer.lr"] if study.learning_rates else []
    return Design(
        name=study.name,
        question=study.question,
        axes=[*study.axes, *searched, *_SET_BY_MATCHING.get(study.match or "", [])],
        baselines={group.name: group.baseline for group in study.groups},
        learning_rates=study.learning_rates,
        metric=study.metric,
        figures=study.figures,
        runs={place(task): [task.trial.group, task.trial.arm] for task in tasks},
        kept={place(t): {key: t.trial.facts[key] for key in ("code", "source")} for t in kept},
        notes=notes,
    )


def _write_manifest(design: Design, folder: Path) -> None:
    """Where new runs replace finished ones, reports stay with those until the new have ended."""
    if reported := results.reported_design(folder):
        dropped = (folder / name for name in reported.runs.keys() - design.runs.keys())
        if any(results.status_in(logs) == "finished" for logs in dropped):
            design = replace(design, earlier=asdict(replace(reported, waiting="")))
    with atomic(folder / MANIFEST) as file:
        file.write(json.dumps(asdict(design), indent=2).encode())
