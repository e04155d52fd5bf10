"""Digests of Python files, and of those that they import. Nothing is run to find them."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from zoo.errors import ZooError, brief

_LIBRARIES = "torch", "lightning"  # a class from these is nobody's own code
DATA = ".json", ".yaml", ".yml", ".toml", ".npy", ".pt", ".safetensors"


class Module(NamedTuple):
    """The digest leaves out comments, docstrings and layout."""

    file: Path
    digest: str
    data_files: list[Path]  # beside it, which it mentions by name


def closure(
    roots: Iterable[str], skipped: Callable[[str], object], imported: Iterable[str] = ()
) -> dict[str, Module]:
    """The roots, and what they import from their own packages or from outside site-packages.

    The modules in `imported` count as if a root imported them.
    """
    waiting = [root for root in roots if not _is_library(root.partition(".")[0])]
    file_of = _Finder({"zoo", *(root.partition(".")[0] for root in waiting)}).file
    waiting += imported
    found, followed = dict[str, Module](), set[str]()
    while waiting:
        name = waiting.pop()
        if name in followed or skipped(name) or not (file := file_of(name)):
            continue
        followed.add(name)
        found[name], imports = _module(name, file)
        waiting += [part if file_of(part) else whole for whole, part in imports]
        # Its packages' own code runs too, but what they import is often every other variant.
        while (name := name.rpartition(".")[0]) and not skipped(name):
            if name not in found and (file := file_of(name)):
                found[name], _ = _module(name, file)
    return found


def _module(name: str, file: Path) -> tuple[Module, list[tuple[str, str]]]:
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    try:
        digest, imports, mentioned = _read(file.read_bytes(), package)
    except (SyntaxError, OSError) as error:
        raise ZooError(f"{file} cannot be read: {brief(error)}") from error
    beside = (file.parent / each for each in mentioned)
    return Module(file, digest, [path for path in beside if path.is_file()]), imports


def _is_library(package: str) -> bool:
    return package in _LIBRARIES or package in sys.stdlib_module_names


class _Finder:
    """Finds no installed package but those that it is given."""

    def __init__(self, packages: set[str]) -> None:
        self.packages = packages
        self.spec = cache(self._spec)  # for one search only, as files come and go

    def file(self, name: str) -> Path | None:
        if name == "__main__":
            script = getattr(sys.modules[name], "__file__", "")
            if not Path(script).is_file():
                raise ZooError("A notebook's code cannot be recorded with a run. Put it in a file.")
            return Path(script)
        origin = spec.origin if (spec := self.spec(name)) else None
        return Path(origin) if origin and origin.endswith(".py") else None

    def _spec(self, name: str) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if package:
            places = spec.submodule_search_locations if (spec := self.spec(package)) else None
            return PathFinder.find_spec(last, list(places)) if places else None
        if name and not _is_library(name):
            with suppress(ValueError):  # a module that was made in memory
                spec = find_spec(name)
                return spec if spec and (name in self.packages or not _installed(spec)) else None
        return None


def _installed(spec: ModuleSpec) -> bool:
    libraries = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    return all(
        p.startswith(libraries) for p in spec.submodule_search_locations or [spec.origin or ""]
    )


@cache
def _read(source: bytes, package: str) -> tuple[str, list[tuple[str, str]], list[str]]:
    """The digest; each import as a module and as what may be one inside it; and files' names."""
    tree, imports, mentioned = ast.parse(source), [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that only a `try` makes harmless
                whole = resolve_name("." * node.level + (node.module or ""), package)
                imports += [(whole, f"{whole}.{alias.name}") for alias in node.names]
        elif isinstance(node, ast.Constant) and str(node.value).endswith(DATA):
            mentioned += [str(node.value)] if len(str(node.value)) < 200 else []
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:12], imports, mentioned


def _words(node: Any) -> Iterator[str]:
    """Like `ast.dump`, but without empty fields, which differ between releases of Python."""
    if isinstance(node, list):
        for each in node:
            bare = isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)
            if not (bare or isinstance(each, ast.Pass)):  # docstrings, and what stands in for them
                yield from _words(each)
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if value is not None and value != []:
                yield field
                yield from _words(value)
        yield ")"
    else:
        yield ascii(node)
