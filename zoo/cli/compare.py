"""zoo compare."""

import math
from argparse import ArgumentParser

from zoo.cli.tables import show
from zoo.studies.results import find
from zoo.training.runs import kernel_names


def main(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        "zoo compare", description="List runs by validation loss, with their costs."
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, or a folder of them")
    folders = parser.parse_args(args).folders
    records = sorted(find(folders), key=lambda r: r["results"].get("val/loss", math.inf))
    headers = (
        "run",
        "variant",
        ">step",
        ">val loss",
        ">parameters",
        ">cache/token",
        ">tokens/s",
        "kernel",
    )
    rows = (
        (
            f"{r['name']}/version_{r['version']}",
            r["label"],
            r["step"],
            f"{r['results'].get('val/loss', math.nan):.4f}",
            f"{r['cost']['parameters']:,}",
            f"{r['cost']['cache_per_token']:,}",
            f"{r['results'].get('perf/tokens_per_s', math.nan):,.0f}",
            kernel_names(r),
        )
        for r in records
    )
    show(headers, rows)
