"""`zoo.sweep`: run a study, or what is left of it, and report."""

import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd

from zoo import terminal
from zoo.errors import ZooError, require_positive
from zoo.progress import progress_bar
from zoo.studies.standings import Standings, compare
from zoo.studies.sweeping import local, planning
from zoo.studies.sweeping import study as studies
from zoo.studies.sweeping.folders import Found, claimed, find, on_stale
from zoo.studies.sweeping.planning import RunPlan
from zoo.studies.sweeping.schedule import Schedule
from zoo.studies.sweeping.watching import Watcher
from zoo.studies.sweeping.worker import SPEEDS, Worker
from zoo.training.settings import recipe_parser


@dataclass(frozen=True)
class Options:
    """How to run a study. `sweep` describes each."""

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
    *overlays: str | PathLike[str] | Mapping[str, Any],
    scale: str | None = None,
    seeds: int | None = None,
    smallest_difference: float | None = None,
    max_runs: int | None = None,
    jobs: int | None = None,
    drop_optimizer: bool = False,
    keep_stale: bool = False,
    slurm: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> Standings | pd.DataFrame:
    """Run a study as `zoo sweep` does, write its report, and give what `zoo.compare` would.

    Args:
        study: A file, or a bundled study's name.
        overlays: Recipes and settings for every run, as `zoo.fit` takes them.
        scale: By default the study's first.
        seeds: Replace the study's seeds with this many, from 0.
        smallest_difference: Arms shown to be closer to the baseline are equivalent.
        max_runs: Give unresolved arms more seeds, until the study has this many runs.
        jobs: Runs at once. By default one for each core or GPU. More than that share the GPUs.
        drop_optimizer: Keep only the weights of finished runs.
        keep_stale: Keep finished runs whose code alone has changed. The report says so.
        slurm: Queue the runs with these options, and do not wait for them.
        dry_run: Train nothing, and give a row for each run, with its state and costs.
    """
    options = Options(jobs, drop_optimizer, keep_stale, slurm)
    loaded = studies.load(
        fspath(study), scale, seeds, smallest_difference=smallest_difference, max_runs=max_runs
    )
    planner = partial(planning.plan_runs, overrides=recipe_parser().overlays(overlays), dry=dry_run)
    schedule = Schedule(loaded, planner, keep_stale)
    if dry_run:
        return listing(schedule, options)
    standings, _ = carry_out(schedule, options)
    if slurm is None:
        standings.write()
    return standings


def listing(schedule: Schedule, options: Options) -> pd.DataFrame:
    """The runs that are wanted so far, and those of a search that may be wanted later."""
    study, now = schedule.study, schedule.now(whole_grid=options.slurm is not None)
    wanted = {plan.recipe["name"] for plan in now.plans}
    others = [plan for plan in schedule.grid if plan.recipe["name"] not in wanted]
    rows = []
    for plan in [*now.plans, *others]:
        run, changed, keepable = find(plan)
        tested, keep_optimizer = bool(study.learning_rates), not options.drop_optimizer
        if plan.recipe["name"] not in wanted:
            state, changed = "if needed" if now.searching else "dropped", ""
        elif schedule.overshot(plan):
            state = "diverged"
        elif changed:
            state = "kept" if keepable and options.keep_stale else "stale"
        elif run and (worker := Worker(plan, run, tested, keep_optimizer)).done_but_for_exams():
            state = "to score" if worker.exams_left() else "done"
        else:
            state = "to do"
        rows.append(
            {
                "run": plan.recipe["name"].partition("/")[2],
                "state": state,
                "changed": changed,
                "parameters": plan.cost.parameters + plan.cost.table_parameters,
                "cache_per_token": plan.cost.cache_per_token,
                "cache_bytes": plan.cache_bytes,
                "tokens": plan.tokens,
                "flops": plan.flops,
                "device_seconds": plan.device_seconds,
                "disk_bytes": plan.disk(keep_optimizer),
            }
        )
    return pd.DataFrame(rows)


def carry_out(schedule: Schedule, options: Options) -> tuple[Standings, int]:
    """Run what is left. Returns the standings, and how many runs have not finished.

    On this machine, rounds follow until none is left. With Slurm, one is queued and not waited for.
    """
    study, grid = schedule.study, schedule.grid
    folder = planning.folder_of(study, grid[0].recipe)
    sharing = local.runs_per_gpu(grid, options.jobs)
    if sharing > 1 and study.metric in SPEEDS:
        raise ZooError(f"Runs that share a GPU cannot be ranked by {study.metric}. Lower jobs.")
    tried, said = set[str](), list[Found]()
    while True:
        now = schedule.now(whole_grid=options.slurm is not None)
        with claimed(
            study,
            now.plans,
            keep_optimizer=not options.drop_optimizer,
            keep_stale=options.keep_stale,
            notes=now.notes,
            searching=now.searching,
        ) as (left, found):
            left = [worker for worker in left if not schedule.overshot(worker.plan)]
            workers = [
                worker for worker in left if worker.run.name not in tried
            ]  # a failure, once each
            if tried and not workers:
                break
            unsaid = [each for each in found if each not in said]
            _say_what_changed(unsaid, options.keep_stale)
            said += unsaid
            total = len(now.plans)
            print(f"{folder}: {total - len(left)} of {total} runs are done.", flush=True)
            if not workers:
                break
            if trained := sum(worker.done_but_for_exams() for worker in workers):
                print(f"{trained} have trained, and need only further scores.", flush=True)
            if sharing > 1 and not tried:
                print(f"Up to {sharing} runs share each GPU, so their speeds are left out.")
            if options.slurm is not None:
                _queue(workers, folder, options.slurm, schedule.adapts)
                break
            _run(workers, options.jobs, grid, schedule.adapts)
            tried |= {worker.run.name for worker in workers}
    return compare(folder, serving=options.slurm is None), len(left)


def _queue(workers: list[Worker], folder: Path, options: Mapping[str, Any], adapts: bool) -> None:
    from zoo.studies.sweeping import slurm  # only this needs submitit

    jobs = slurm.submit(workers, folder, options)
    print(f"Queued {len(jobs)}; {len(workers) - len(jobs)} were queued already.")
    if adapts:
        print("When they have ended, repeat this command: their scores may call for more runs.")
    print("Run zoo compare on that folder for the report, at any time.")


def _run(workers: list[Worker], jobs: int | None, grid: Sequence[RunPlan], adapts: bool) -> None:
    # SIGTERM stops the sweep as Ctrl-C does. Only the main thread may set a handler.
    is_main = threading.current_thread() is threading.main_thread()
    before = is_main and signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar() as bar:
            watcher = Watcher(bar, workers, adapts)
            with closing(local.run_here(workers, jobs, grid, watcher.look)) as ended:
                for worker in ended:
                    print(watcher.ended(worker), flush=True)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.")
        raise
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)
    print()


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
