"""zoo sweep: run a study, or list its runs."""

from argparse import Namespace, RawDescriptionHelpFormatter
from functools import partial
from typing import TYPE_CHECKING

from rich.filesize import decimal

from zoo.cli.compare import add_smallest_difference, present
from zoo.cli.parser import Parser
from zoo.cli.tables import say, show
from zoo.studies.reporting.names import short
from zoo.studies.sweeping import study as studies
from zoo.training import recipes
from zoo.training.keys import require_known_flags

if TYPE_CHECKING:
    import pandas as pd

    from zoo.studies.sweeping.schedule import Schedule


def main(command: str, args: list[str]) -> None:
    given, flags = _parse(args)
    require_known_flags(flags)
    study = studies.load(
        given.study,
        given.scale,
        given.seeds,
        smallest_difference=given.smallest_difference,
        max_runs=given.max_runs,
    )
    from zoo.studies import running
    from zoo.studies.sweeping import planning  # a wrong file need not wait for PyTorch
    from zoo.studies.sweeping.schedule import Schedule
    from zoo.training.settings import recipe_parser

    options = running.Options(given.jobs, given.drop_optimizer, given.keep_stale, given.slurm)
    overrides, flags = recipe_parser().split(flags)
    planner = partial(planning.plan_runs, overrides=overrides, flags=flags, dry=given.dry_run)
    schedule = Schedule(study, planner, given.keep_stale)
    if given.dry_run:
        _list(running.listing(schedule, options), schedule)
        return
    standings, unfinished = running.carry_out(schedule, options)
    if given.slurm is None or not unfinished:
        present(standings)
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
    add_smallest_difference(parser)
    add(
        "--max-runs",
        "--max_runs",
        type=int,
        metavar="N",
        help="give unresolved arms more seeds, up to N runs in all",
    )
    add("--dry-run", "--dry_run", action="store_true", help="list the runs; needs no corpus")
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="runs at once; above the default of one per core or GPU, they share",
    )
    add("--drop-optimizer", "--drop_optimizer", action="store_true", help="keep only the weights")
    add("--keep-stale", "--keep_stale", action="store_true", help="use runs of older code")
    add("--slurm", nargs="?", const="{}", metavar="OPTIONS", help="such as '{partition: gpu}'")
    given, flags = parser.parse_known_args(args)
    if given.slurm is not None:
        given.slurm = recipes.parse_value(given.slurm, "--slurm")
    return given, flags


def _list(runs: "pd.DataFrame", schedule: "Schedule") -> None:
    from zoo.studies.sweeping import planning
    from zoo.studies.sweeping.watching import duration

    study, plans = schedule.study, schedule.grid
    columns = {
        "run": runs["run"],
        "state": runs["state"],
        ">parameters": runs["parameters"].map("{:,}".format),
        ">cache B/tok": runs["cache_bytes"].map("{:,.0f}".format),
        ">tokens": runs["tokens"].map(short),
        ">FLOPs": runs["flops"].map("{:.2e}".format),
        ">device time": runs["device_seconds"].map(duration),
        ">disk": runs["disk_bytes"].map(decimal),
    }
    show(list(columns), zip(*columns.values(), strict=True))
    print()
    for changed, count in runs["changed"][runs["changed"] != ""].value_counts().items():
        say(f"{count} stale, as {changed}.")
    left, device = runs[runs["state"].isin(["to do", "stale", "if needed"])], plans[0].device
    of_them = "" if len(left) == len(runs) else f", of which {len(left)} would train"
    say(
        f"{len(runs)} runs{of_them}: about {duration(left['device_seconds'].sum())} on one "
        f"{'GPU' if device == 'cuda' else 'core'}, assuming "
        f"{planning.ASSUMED_FLOPS_PER_S[device]:.0e} FLOP/s, and "
        f"{decimal(int(left['disk_bytes'].sum()))} of checkpoints."
    )
    if (runs["state"] == "if needed").any():
        say("The search drops poor rates, and may add others past the ends of the list.")
    if study.max_runs and len(left):
        say(f"Arms that are then unresolved get more seeds, up to {study.max_runs} runs in all.")
    if not all(planning.known_vocabulary(plan.recipe) for plan in plans):
        say(f"The tokenizer was not read: its size is taken to be {planning.ASSUMED_VOCABULARY:,}.")
