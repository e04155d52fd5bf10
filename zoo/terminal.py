"""Tables and notes as plain text that fits the terminal."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A header that starts with `>` is aligned right. Nothing is read as markup."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        name, right = Text(header.removeprefix(">")), header.startswith(">")
        grid.add_column(name, justify="right" if right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    # A file, a pipe or a notebook has no edge to wrap at.
    width = _width() if sys.stdout.isatty() else 1000
    console = Console(width=width, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(grid)
    return captured.get().removesuffix("\n")


def wrapped(note: str) -> str:
    return textwrap.fill(note, _width(), subsequent_indent="  ", break_long_words=False)


def _width() -> int:
    return shutil.get_terminal_size((100, 0)).columns
