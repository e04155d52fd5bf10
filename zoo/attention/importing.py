"""Import a file from any folder, with the modules beside it that it imports.

The folder does not join `sys.path`, where its other files could hide a library, and where two
folders' `helper.py` would silently be one module.
"""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo.errors import ZooError

HOMES: dict[str, Path] = {}  # the folder of each module that is imported this way
_as_imported: dict[Path, bytes] = {}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [str(HOMES[name])]) if name in HOMES else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Uncached(name, spec.origin)
        return spec


class _Uncached(SourceFileLoader):
    """Cached bytecode goes by size and whole seconds, so it can outlive a quick edit."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError


def find_in(homes: Mapping[str, Path]) -> None:
    """From now on, import each of these modules from its folder."""
    HOMES.update(homes)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def prepare(file: Path) -> None:
    """Make the file and its siblings importable, unless a name is taken. This runs none of them."""
    invalidate_caches()
    own = PathFinder.find_spec(file.stem, [str(file.parent)])
    if own is None or own.origin != str(file):
        raise ZooError(f"The plugin {file} cannot be imported as {file.stem}. Rename the file.")
    modules = _with_siblings(file)
    files = [each for found in modules.values() for each in found]
    moved = any(HOMES.get(name, file.parent) != file.parent for name in modules)
    if moved or any(map(edited, files)):
        for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
            del sys.modules[name]
    _as_imported.update({each: each.read_bytes() for each in files})
    find_in(dict.fromkeys(modules, file.parent))


def run(file: Path) -> ModuleType:
    """Import a prepared file anew."""
    sys.modules.pop(file.stem, None)
    return import_module(file.stem)


def edited(file: Path) -> bool:
    """Whether it was imported this way, and is not what it was then."""
    return file in _as_imported and _as_imported[file] != file.read_bytes()


def _with_siblings(file: Path) -> dict[str, list[Path]]:
    """Each module's or package's files."""
    found, waiting = dict[str, list[Path]](), [file.stem]
    while waiting:
        name = waiting.pop()
        if name in found or (spec := PathFinder.find_spec(name, [str(file.parent)])) is None:
            continue
        if spec.origin is None and name not in HOMES and _present(name):
            continue  # a mere folder, such as `torch/`, loses to any real module
        if spec.origin:
            _require_free(name, Path(spec.origin))
        if name == "zoo" and name != file.stem:  # the plugin lies in a checkout
            continue
        folders = map(Path, spec.submodule_search_locations or [])
        found[name] = [each for folder in folders for each in folder.rglob("*.py")]
        found[name] += [Path(spec.origin)] if spec.origin else []
        waiting += [module for each in found[name] for module in _imports(each)]
    return found


def _imports(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # importing it reports that, with the line
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _present(name: str) -> ModuleSpec | None:
    """What importing a name would give now."""
    with suppress(ValueError):  # a module that was made in memory
        return find_spec(name)
    return None


def _require_free(name: str, file: Path) -> None:
    if name in sys.stdlib_module_names or name.startswith("__"):
        raise ZooError(f"{file} would hide Python's own module {name}. Rename the file.")
    spec = _present(name)
    other = Path(spec.origin) if spec and spec.origin else None
    if other is None or not other.exists() or other.samefile(file):
        return
    # `python -m` and notebooks put the working folder on the path, and the `zoo` command does not.
    by_chance = other.parent == Path.cwd() and name not in {*sys.modules, *HOMES}
    if not by_chance:
        raise ZooError(f"{file} and {other} would both be the module {name}. Rename one.")
