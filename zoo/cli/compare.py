"""zoo compare: rank runs, print the tables and write the report."""

from pathlib import Path
from typing import TYPE_CHECKING

import zoo
from zoo.cli.parser import Parser

if TYPE_CHECKING:
    from zoo.studies.standings import Standings


def main(command: str, args: list[str]) -> None:
    parser = Parser("zoo compare", description="Rank runs fairly, with their costs.")
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a run, a sweep, or a folder of them")
    add("--baseline", metavar="ARM", help="default: the study's, or the largest cache")
    add_smallest_difference(parser)
    add(
        "--output", type=Path, metavar="DIR", help="default: DIR/report, or logs/report for several"
    )
    add("--serving", action="store_true", help="measure decoding speed and cache per device here")
    given = parser.parse(args)
    standings = zoo.compare(
        *given.folders,
        baseline=given.baseline,
        smallest_difference=given.smallest_difference,
        serving=given.serving,
    )
    present(standings, given.output)


def add_smallest_difference(parser: Parser) -> None:
    parser.add_argument(
        "--smallest-difference",
        "--smallest_difference",
        type=float,
        metavar="X",
        help="arms shown to be closer are equivalent; default: the study's",
    )


def present(standings: "Standings", folder: Path | None = None) -> None:
    print(standings, flush=True)  # the tables need not wait for the figures
    page, here = standings.write(folder), Path.cwd()
    print(f"Report: {page.relative_to(here) if page.is_relative_to(here) else page}")
