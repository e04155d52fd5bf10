"""The variants and routers that no package provides. Their names are known without PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["attention", "router"]
GROUPS: dict[Kind, str] = {"attention": "zoo.attention", "router": "zoo.routers"}
PLUGIN_HELP = "a Python file whose variants and routers get their snake_case names; can be repeated"


class Key(NamedTuple):
    """A variant and a router may share a name."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"


class Added(NamedTuple):
    cls: type
    file: Path | None = None  # the plugin file that gave it this name, if one did


ADDED: dict[Key, Added] = {}
_recorded_files: dict[str, str] = {}


def note_files(files: Mapping[str, str]) -> None:
    """Take a run's word for where its plugins were. That is only ever shown, never imported."""
    _recorded_files.update(files)


def how_to_get(key: Key) -> str:
    """For a name that nothing here provides."""
    if file := _recorded_files.get(str(key)):
        return f"The run had it from a file, which a checkpoint may not import: add --plugin {file}"
    return "If it is a plugin, add --plugin FILE, call zoo.register, or install its package."
