"""Send a recipe's plugins to another process, if no installed package provides them."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle

from zoo.attention import importing, plugin_files, registry
from zoo.errors import ZooError, brief
from zoo.registered import ADDED, Key, used_by
from zoo.training.in_memory import Value, value_of

_as_sent: dict[type, Value] = {}


@dataclass(frozen=True)
class Parcel:
    """Plugin files go by path. Registered classes are pickled, with their code if need be.

    They stay bytes until `unpack`, which first makes what they import importable.
    """

    path: list[str]
    homes: dict[str, Path]
    files: list[Path]
    classes: dict[Key, tuple[bytes, Value]]

    @classmethod
    def of(cls, recipe: Mapping[str, Any]) -> Self:
        used = {key: ADDED[key] for key in used_by(recipe["model"]) if key in ADDED}
        files = list(dict.fromkeys(each.file for each in used.values() if each.file))
        classes = {
            key: (_pickled(key, each.cls), value(each.cls))
            for key, each in used.items()
            if each.file is None
        }
        return cls(list(sys.path), dict(importing.HOMES), files, classes)

    def unpack(self) -> None:
        if not (self.files or self.classes):
            return
        sys.path[:] = self.path
        importing.find_in(self.homes)
        for file in self.files:
            plugin_files.load(file)
        for key, (pickled, sent) in self.classes.items():
            try:
                cls = pickle.loads(pickled)
            except Exception as error:  # it imports the user's modules
                raise ZooError(f"{key} cannot be rebuilt here: {brief(error)}") from error
            registry.register(key.name, cls)
            _as_sent[cls] = sent


def value(cls: type) -> Value:
    """A class that was sent here keeps its sender's digest, which pickling need not preserve."""
    return _as_sent.get(cls) or value_of(cls)


@contextmanager
def without_the_users_script() -> Iterator[None]:
    """Other processes never run it, since it would start its `zoo.fit` or `zoo.sweep` again."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _pickled(key: Key, cls: type) -> bytes:
    try:
        with without_the_users_script():  # so that what is pickled by its name there fails now
            return cloudpickle.dumps(cls)
    except Exception as error:
        raise ZooError(
            f"{key} must train in another process, and cannot be sent there: {brief(error)}. "
            f"Move {cls.__name__} to a file of its own, and import it from there."
        ) from error
