"""zoo compare."""

import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

from zoo.cli.parser import Parser
from zoo.cli.tables import show
from zoo.studies import results, tables
from zoo.studies.comparison import compare


def main(command: str, args: list[str]) -> None:
    parser = Parser("zoo compare", description="Rank runs fairly, with their costs.")
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a run, a sweep, or a folder of them")
    add("--baseline", metavar="ARM", help="default: the study's, or the largest cache")
    add(
        "--output", type=Path, metavar="DIR", help="default: DIR/report, or logs/report for several"
    )
    add("--serving", action="store_true", help="measure decoding speed and cache per device here")
    given = parser.parse(args)
    home = Path(given.folders[0] if len(given.folders) == 1 else "logs").expanduser()
    present(given.folders, given.output or home / "report", given.baseline, given.serving)


def present(
    folders: Sequence[str | Path], out: Path, baseline: str | None = None, serving: bool = False
) -> None:
    runs, design = results.find(folders)
    if serving:
        from zoo.studies.serving import measure

        measure(runs)
    comparison = compare(runs, design, baseline)
    for table in tables.readable(comparison, wide=False):
        say(table.title)
        show(table.headers, table.cells)
        print()
        say(*table.notes)
        print(end="\n" * bool(table.notes and len(comparison.rankings) > 1))
    say(*comparison.notes)
    from zoo.studies import report  # after the table, which need not wait for matplotlib

    print(f"Report: {report.write(comparison, out)}")


def say(*notes: str) -> None:
    width = shutil.get_terminal_size((100, 0)).columns
    for note in filter(None, notes):
        print(
            textwrap.fill(note, width, subsequent_indent="  ", break_long_words=False), flush=True
        )
