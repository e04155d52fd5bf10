"""Print tables and notes."""

from collections.abc import Iterable, Sequence

from zoo import terminal


def show(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(terminal.table(headers, rows), flush=True)


def say(*notes: str) -> None:
    for note in notes:
        print(terminal.wrapped(note), flush=True)
