"""`zoo.sweep`: run a study, or what is left of it, and report."""

import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import pandas as pd

from zoo import terminal
from zoo.errors import ZooError, require_positive
from zoo.progress import progress_bar
from zoo.studies import executors, plan, slots
from zoo.studies import study as studies
from zoo.studies.plan import Trial
from zoo.studies.standings import Standings, compare
from zoo.studies.study import Study
from zoo.studies.sweep import Found, claimed, find, on_stale
from zoo.studies.worker import SPEEDS, Task
from zoo.training.settings import recipe_parser


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    drop_optimizer: bool = False
    keep_stale: bool = False
    slurm: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        require_positive(jobs=self.jobs)
        if self.slurm is not None and not isinstance(self.slurm, Mapping):
            raise ZooError("slurm takes options such as '{partition: gpu, time: 600}'.")
        if self.slurm is not None and self.jobs:
            raise ZooError("jobs is for this machine. With slurm, set its array_parallelism.")


def sweep(
    study: str | PathLike[str],
    *layers: str | PathLike[str] | Mapping[str, Any],
    scale: str | None = None,
    seeds: int | None = None,
    jobs: int | None = None,
    drop_optimizer: bool = False,
    keep_stale: bool = False,
    slurm: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> Standings | pd.DataFrame:
    """Run a study as `zoo sweep` does, write its report, and give what `zoo.compare` would.

    Args:
        study: A file, or a bundled study's name.
        layers: Recipes and settings for every run, as `zoo.fit` takes them.
        scale: By default the study's first.
        seeds: Replace the study's seeds with this many, from 0.
        jobs: Runs at once. By default one for each core or GPU. More than that share the GPUs.
        drop_optimizer: Keep only the weights of finished runs.
        keep_stale: Keep finished runs whose code alone has changed. The report says so.
        slurm: Queue the runs with these options, and do not wait for them.
        dry_run: Train nothing, and give a row for each run, with its state and costs.
    """
    options = Options(jobs, drop_optimizer, keep_stale, slurm)
    loaded = studies.load(fspath(study), scale, seeds)
    trials = plan.trials(loaded, recipe_parser().layers(layers), dry=dry_run)
    if dry_run:
        return listing(loaded, trials, options)
    standings, _ = carry_out(loaded, trials, options)
    if slurm is None:
        standings.write()
    return standings


def listing(study: Study, trials: Sequence[Trial], options: Options) -> pd.DataFrame:
    rows = []
    for trial in trials:
        run, changed, keepable = find(trial)
        tested, whole = bool(study.learning_rates), not options.drop_optimizer
        done = run and Task(trial, run, tested, whole).done()
        rows.append(
            {
                "run": trial.recipe["name"].partition("/")[2],
                "state": ("kept" if keepable and options.keep_stale else "stale")
                if changed
                else "done"
                if done
                else "to do",
                "changed": changed,
                "parameters": trial.cost.parameters + trial.cost.table_parameters,
                "cache_per_token": trial.cost.cache_per_token,
                "cache_bytes": trial.cost.sequence_cache_bytes / trial.recipe["data"]["seq_len"],
                "tokens": trial.tokens,
                "flops": trial.flops,
                "device_seconds": trial.device_seconds,
                "disk_bytes": trial.disk(whole),
            }
        )
    return pd.DataFrame(rows)


def carry_out(study: Study, trials: Sequence[Trial], options: Options) -> tuple[Standings, int]:
    """How the arms stand afterwards, and how many runs have not finished."""
    folder = plan.folder_of(study, trials[0].recipe)
    sharing = slots.runs_per_gpu(trials, options.jobs)
    if sharing > 1 and study.metric in SPEEDS:
        raise ZooError(f"Runs that share a GPU cannot be ranked by {study.metric}. Lower jobs.")
    with claimed(study, trials, not options.drop_optimizer, options.keep_stale) as (tasks, found):
        _say_what_changed(found, options.keep_stale)
        print(f"{folder}: {len(trials) - len(tasks)} of {len(trials)} runs are done.", flush=True)
        if sharing > 1 and tasks:
            print(f"Up to {sharing} runs share each GPU, so their speeds are left out.", flush=True)
        if options.slurm is None:
            unfinished = _run(tasks, options.jobs, trials)
        elif unfinished := len(tasks):
            jobs = executors.submit(tasks, folder, options.slurm)
            print(f"Queued {len(jobs)}; {len(tasks) - len(jobs)} were queued already.")
            print("Run zoo compare on that folder for the report, at any time.")
    return compare(folder, serving=options.slurm is None), unfinished


def _run(tasks: list[Task], jobs: int | None, trials: Sequence[Trial]) -> int:
    unfinished, in_charge = 0, threading.current_thread() is threading.main_thread()
    before = in_charge and signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(executors.run_here(tasks, jobs, trials)) as ended, progress_bar() as bar:
            for count, task in enumerate(bar.track(ended, len(tasks), description="Training"), 1):
                unfinished += not (done := task.done())
                outcome = "done" if done else "DID NOT FINISH"
                print(f"[{count}/{len(tasks)}] {task.run.name}: {outcome}", flush=True)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.")
        raise
    finally:
        if in_charge:
            signal.signal(signal.SIGTERM, before)
    print()
    return unfinished


def _say_what_changed(found: Sequence[Found], keep_stale: bool) -> None:
    kept = [each for each in found if each.keepable and keep_stale]
    anew = [each for each in found if each.changed and not (each.keepable and keep_stale)]
    hint = " --keep-stale would use those whose code alone differs."
    fates = (
        (kept, "They are kept, and the report says so."),
        (
            anew,
            "They stay on the disk, and new versions start."
            + (hint if any(each.keepable for each in anew) else ""),
        ),
    )
    for runs, fate in fates:
        if runs:
            lines = f"Earlier runs no longer match the study. {fate}", *on_stale(runs)
            print("\n".join(map(terminal.wrapped, lines)), flush=True)
