"""zoo sweep."""

import signal
from argparse import Namespace, RawDescriptionHelpFormatter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

import zoo
from zoo.cli.compare import present
from zoo.cli.parser import Parser
from zoo.cli.tables import say, show
from zoo.errors import ZooError, require_positive
from zoo.progress import progress_bar
from zoo.studies import study as studies
from zoo.studies.names import short
from zoo.training import recipes

if TYPE_CHECKING:
    from zoo.studies.plan import Trial
    from zoo.studies.worker import Task


def main(command: str, args: list[str]) -> None:
    given, flags = _parse(args)
    study = studies.load(given.study, given.scale, given.seeds)
    from zoo.studies import executors, plan, sweep  # a wrong file need not wait for PyTorch
    from zoo.training.settings import recipe_parser

    trials = plan.trials(study, *recipe_parser().split(flags), dry=given.dry_run)
    if given.dry_run:
        _list(trials, not given.drop_optimizer)
        return
    folder = sweep.folder_of(study, trials)
    with sweep.claimed(study, trials, not given.drop_optimizer) as tasks:
        print(f"{folder}: {len(trials) - len(tasks)} of {len(trials)} runs are done.", flush=True)
        if given.slurm is not None and tasks:
            jobs = executors.submit(tasks, folder, given.slurm)
            print(f"Queued {len(jobs)}; {len(tasks) - len(jobs)} were queued already.")
            print("Run zoo compare on that folder for the report, at any time.")
            return
        unfinished = _run(tasks, given.jobs, len(trials))
    present(zoo.compare(folder, serving=given.slurm is None))
    if unfinished:
        raise SystemExit(1)


def _parse(args: list[str]) -> tuple[Namespace, list[str]]:
    bundled = recipes.bundled("studies").items()
    parser = Parser(
        "zoo sweep",
        description="Run a study, or what is left of it, and report.\n"
        "Recipe flags, such as --data.path, follow STUDY and apply to every run.",
        epilog="studies:\n" + "\n".join(f"  {n:<17} {recipes.headline(p)}" for n, p in bundled),
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("study", metavar="STUDY", help="a file, or a bundled study's name")
    add("--scale", help="cpu, gpu or paper; default: the study's first")
    add("--seeds", type=int, metavar="N", help="replace the study's seeds with 0 to N - 1")
    add("--dry-run", "--dry_run", action="store_true", help="list the runs; needs no corpus")
    add("--jobs", type=int, metavar="N", help="runs at once; default: one per core or GPU")
    add("--drop-optimizer", "--drop_optimizer", action="store_true", help="keep only the weights")
    add("--slurm", nargs="?", const="{}", metavar="OPTIONS", help="such as '{partition: gpu}'")
    given, flags = parser.parse_known_args(args)
    require_positive(**{"--jobs": given.jobs, "--seeds": given.seeds})
    if given.slurm is not None:
        given.slurm = recipes.parse_value(given.slurm, "--slurm")
        if not isinstance(given.slurm, dict):
            raise ZooError("--slurm takes options such as '{partition: gpu, time: 600}'.")
    return given, flags


def _run(tasks: list["Task"], jobs: int | None, total: int) -> int:
    """Returns how many did not finish."""
    from zoo.studies.executors import run_here

    unfinished = 0
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(run_here(tasks, jobs, total)) as ended, progress_bar() as bar:
            for count, task in enumerate(bar.track(ended, len(tasks), description="Training"), 1):
                unfinished += not (done := task.done())
                outcome = "done" if done else "DID NOT FINISH"
                print(f"[{count}/{len(tasks)}] {task.run.name}: {outcome}", flush=True)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.")
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    print()
    return unfinished


def _list(trials: list["Trial"], keep_optimizer: bool) -> None:
    from zoo.studies import plan

    def time(seconds: float) -> str:
        return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"

    show(
        ("run", ">parameters", ">cache/token", ">tokens", ">FLOPs", ">device time", ">disk"),
        (
            (
                Path(*Path(t.recipe["name"]).parts[1:]),
                f"{t.cost.parameters + t.cost.table_parameters:,}",
                f"{t.cost.cache_per_token:,}",
                short(t.tokens),
                f"{t.flops:.2e}",
                time(t.device_seconds),
                decimal(t.disk(keep_optimizer)),
            )
            for t in trials
        ),
    )
    device = trials[0].device
    print()
    say(
        f"{len(trials)} runs: about {time(sum(t.device_seconds for t in trials))} on one "
        f"{'GPU' if device == 'cuda' else 'core'}, assuming "
        f"{plan.ASSUMED_FLOPS_PER_S[device]:.0e} FLOP/s, and "
        f"{decimal(sum(t.disk(keep_optimizer) for t in trials))} of checkpoints."
    )
    if not all(plan.known_vocabulary(trial.recipe) for trial in trials):
        say(f"The tokenizer was not read: its size is taken to be {plan.ASSUMED_VOCABULARY:,}.")
