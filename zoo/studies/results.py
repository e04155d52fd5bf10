"""Find runs under folders, and read what they recorded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.training.runs import RECORD, read_record


def find(folders: Iterable[str | Path]) -> list[dict[str, Any]]:
    """The record of every run at or below the folders."""
    found: dict[Path, None] = {}
    for folder in map(Path, folders):
        here = sorted(record.parent.resolve() for record in folder.expanduser().rglob(RECORD))
        if not here:
            raise ZooError(f"There is no run in {folder}. Runs are under logs/.")
        found |= dict.fromkeys(here)
    return [read_record(logs) for logs in found]
