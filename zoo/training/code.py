"""Which code trains a run, without its comments, docstrings and layout.

The zoo's own files count only where they differ from `released.json`. Every release trains a
stored recipe as the earlier ones did, which the tests check, so no upgrade makes a run stale.

    python -m zoo.training.code    # takes the present files as the released ones
"""

import ast
import hashlib
import json
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from zoo import attention
from zoo.attention import registry
from zoo.errors import ZooError, brief
from zoo.storage.history import AS_RELEASED
from zoo.training import identity, machine

RELEASED = Path(__file__).with_name("released.json")
_ROOTS = "zoo.lightning.module", "zoo.training.trainers"
# These cannot change a score, or only through tokens and weights, which have digests of their own.
_NO_PART = re.compile(
    r"zoo(\.(errors|files|progress|interop|storage|testing)(\..*)?)?"
    r"|zoo\.attention\.(history|registry|sharding)"
    r"|zoo\.data\.(?!(batch|datamodule|loader|probes|windows)$).*"
    r"|zoo\.kernels\.(torch_decode|trials|verdicts|triton_backend\.(decoding|factors))"
    r"|zoo\.lightning\.(checkpoint_io|choices|ranks|refusals|resuming)"
    r"|zoo\.model\.(cache|causality|cost|generation|parallel|stepping|survey)"
    r"|zoo\.training\.(?!(experiment|trainers)$).*"
)
_LIBRARIES = "torch", "lightning"  # a base class from these is no part of a plugin
_as_imported: dict[str, tuple[object, str]] = {}


def shared(recipe: Mapping[str, Any]) -> str:
    """The code around the attention, with that of any class that the trainer's settings name."""
    named = re.findall(r'"class_path": "([\w.]+)\.\w+"', json.dumps(identity.settings(recipe)))
    on_gpu = machine.device_type(recipe["trainer"]["accelerator"]) == "cuda"
    idle = [k for k in ("triton", "xformers") if not on_gpu and k not in recipe["model"]["kernel"]]
    unused = tuple(f"zoo.kernels.{kernel}_backend" for kernel in idle)
    return _edits({m: d for m, d in digests([*_ROOTS, *named]).items() if not m.startswith(unused)})


def of_variant(name: str) -> str:
    """The files of its class and bases, and what those import from their own package or folder."""
    around = digests(_ROOTS)
    return _edits({m: d for m, d in digests(_homes(name)).items() if m not in around})


def built_in() -> dict[str, str]:
    ours = [name for name in attention.names() if registry.package(name) == "attention-zoo"]
    return dict(sorted(digests([*_ROOTS, *(m for name in ours for m in _homes(name))]).items()))


def digests(roots: Iterable[str]) -> dict[str, str]:
    """Of these modules, and of those that they import, apart from installed libraries."""
    waiting = [root for root in roots if not _is_library(root.partition(".")[0])]
    packages, found = {"zoo", *(root.partition(".")[0] for root in waiting)}, dict[str, str]()
    while waiting:
        name = waiting.pop()
        if name in found or _NO_PART.fullmatch(name) or not (file := _file(name, packages)):
            continue
        package = name if file.name == "__init__.py" else name.rpartition(".")[0]
        try:
            found[name], imports = _read(file.read_bytes(), package)
        except SyntaxError as error:
            raise ZooError(f"{file} cannot be read: {brief(error)}") from error
        _require_as_imported(name, file, found[name])
        waiting += [part if _file(part, packages) else whole for whole, part in imports]
    return found


def _homes(variant: str) -> list[str]:
    return [base.__module__ for base in attention.variant(variant).__mro__]


def _is_library(package: str) -> bool:
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _edits(found: Mapping[str, str]) -> str:
    released = json.loads(RELEASED.read_bytes())
    edited = [f"{m} ({digest})" for m, digest in sorted(found.items()) if released.get(m) != digest]
    return ", ".join(edited) or AS_RELEASED


def _file(name: str, packages: set[str]) -> Path | None:
    """None for another party's installed package, and for a name that is no module."""
    top = name.partition(".")[0]
    try:
        if top not in packages and (_is_library(top) or _installed(top)):
            return None
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _installed(package: str) -> bool:
    spec = find_spec(package)
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    libraries = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    return all(place.startswith(libraries) for place in places)


def _require_as_imported(name: str, file: Path, digest: str) -> None:
    """In a notebook, a run would be recorded with code that did not train it."""
    if (spec := getattr(sys.modules.get(name), "__spec__", None)) is None:
        return
    if name not in _as_imported or _as_imported[name][0] is not spec:  # a reload makes a new one
        _as_imported[name] = spec, digest
    if _as_imported[name][1] != digest:
        raise ZooError(f"{file} has changed since it was imported. Restart Python, or reload it.")


@cache
def _read(source: bytes, package: str) -> tuple[str, list[tuple[str, str]]]:
    """The digest, and each import as a module and as what may be a module inside it."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            whole = resolve_name("." * node.level + (node.module or ""), package)
            imports += [(whole, f"{whole}.{alias.name}") for alias in node.names]
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:12], imports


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


if __name__ == "__main__":
    RELEASED.write_text(json.dumps(built_in(), indent=2) + "\n")
