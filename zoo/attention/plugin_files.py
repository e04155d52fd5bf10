"""`--plugin mine.py`: register a file's own variants and routers, under their snake_case names."""

import inspect
import re
import traceback
from pathlib import Path
from types import ModuleType

from zoo.attention import importing, registry
from zoo.errors import ZooError, brief
from zoo.registered import ADDED, Added


def load(given: str | Path) -> None:
    """Loading a file again runs it again, so that what is registered is what it now holds."""
    file = Path(given).expanduser().resolve()
    if not file.is_file():
        raise ZooError(f"The plugin {given} is not a file.")
    if file.suffix != ".py":
        raise ZooError(f"The plugin {given} is not a Python file: its name must end in .py.")
    try:
        importing.prepare(file)
    except OSError as error:
        raise ZooError(f"Cannot read {error.filename}: {error.strerror}.") from error
    for key in [key for key, old in ADDED.items() if old.file and old.file.stem == file.stem]:
        del ADDED[key]
    before = dict(ADDED)
    module = _run(file)
    # The file may call `zoo.register` itself, to choose a name.
    chosen = {key: new.cls for key, new in ADDED.items() if new is not before.get(key)}
    ADDED.update({key: Added(cls, file) for key, cls in chosen.items()})
    own = [cls for cls in _own_classes(module) if cls not in chosen.values()]
    concrete = [cls for cls in own if not inspect.isabstract(cls)]
    if not (chosen or concrete):
        lacking = "".join(
            f" {cls.__name__} lacks {', '.join(sorted(vars(cls)['__abstractmethods__']))}."
            for cls in own
        )
        raise ZooError(
            f"The plugin {file} defines no subclass of zoo.Attention or of Router to use.{lacking}"
        )
    seen = {(key.kind, key.name): cls for key, cls in chosen.items()}
    for cls in concrete:
        name, kind = snake_case(cls.__name__), registry.kind_of(cls)
        assert kind is not None
        if (twin := seen.setdefault((kind, name), cls)) is not cls:
            raise ZooError(f"{twin.__name__} and {cls.__name__} in {file} are both '{name}'.")
        registry.add(name, cls, file)


def snake_case(name: str) -> str:
    """`KVShiftMLRA4` is `kv_shift_mlra4`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _own_classes(module: ModuleType) -> list[type]:
    return [
        cls
        for cls in vars(module).values()
        if registry.kind_of(cls)
        and cls.__module__ == module.__name__
        and not cls.__name__.startswith("_")
    ]


def _run(file: Path) -> ModuleType:
    try:
        return importing.run(file)
    except SyntaxError as error:
        place = f"{Path(error.filename or file).name}, line {error.lineno}"
        raise ZooError(f"The plugin {file} fails to import ({place}): {error.msg}.") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if Path(f.filename).parent == file.parent]
        place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        raise ZooError(f"The plugin {file} fails to import{place}: {brief(error)}") from error
