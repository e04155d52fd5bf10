"""Which variants and routers a model names, and which came from `--plugin` or `zoo.register`.

It does not import PyTorch, so the command line can look a name up at once.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

Kind = Literal["attention", "router"]
GROUPS: dict[Kind, str] = {"attention": "zoo.attention", "router": "zoo.routers"}
DESIGN = "attention", "attention_args", "routing", "output_gate", "window", "sink", "rope", "conv"
"""The settings of a layer that make up its design, as opposed to its sizes."""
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


def entries_of(model: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The entries of `model.layers` as dicts, where a name stands for `{attention: name}`."""
    layers = model.get("layers")
    entries = layers if isinstance(layers, list | tuple) else []
    return [dict(each) if isinstance(each, Mapping) else {"attention": each} for each in entries]


def used_by(model: Mapping[str, Any]) -> list[Key]:
    """The variants and routers in a recipe's `model` section, or in an architecture's dict.

    A run's identity, its record and what is sent to other processes all follow from this.
    """
    entries = entries_of(model)
    variants = [entry.get("attention", model["attention"]) for entry in entries or [{}]]
    routings = [each.get("routing") for each in (model, *entries)]
    routers = [
        each["router"] for each in routings if isinstance(each, Mapping) and "router" in each
    ]
    if entries:  # an entry may be routed by its variant's default
        routers.append("moba")
    keys = [Key("attention", name) for name in variants] + [Key("router", n) for n in routers]
    return list(dict.fromkeys(keys))


def note_files(files: Mapping[str, str]) -> None:
    """Remember where a run's record says its plugins were: for messages, never for importing."""
    _recorded_files.update(files)


def how_to_get(key: Key) -> str:
    """Advice for the error about an unknown variant or router."""
    if file := _recorded_files.get(str(key)):
        return f"The run had it from a file, which a checkpoint may not import: add --plugin {file}"
    return "If it is a plugin, add --plugin FILE, call zoo.register, or install its package."
