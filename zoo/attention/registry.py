"""Find variants and routers by name: in entry points, and among those that were registered.

An entry point is imported only when it is asked for.
"""

import inspect
import multiprocessing
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import Distribution, EntryPoint, entry_points
from pathlib import Path
from typing import Any

from zoo.attention.contract import Attention
from zoo.attention.router import Router
from zoo.attention.signatures import check_type, required, takes_any
from zoo.attention.signatures import option_help as option_help
from zoo.attention.signatures import options as options
from zoo.attention.site import Site
from zoo.errors import ZooError, suggest
from zoo.kernels import Routing
from zoo.registered import ADDED, GROUPS, Added, Key, Kind, how_to_get

OURS = "attention-zoo"
BASES: dict[Kind, type] = {"attention": Attention, "router": Router}
SETTINGS: dict[Kind, str] = {"attention": "attention_args", "router": "routing.router_args"}
# Settings that are easily taken for a class's own options, and their sections.
_SHARED: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "attention": (
        "model",
        ("output_gate", "routing", "window", "sink", "rope", "conv", "n_heads", "head_dim"),
    ),
    "router": ("model.routing", ("block_size", "top_k")),
}


def names(kind: Kind = "attention") -> list[str]:
    return sorted(key.name for key in {*_entries(), *ADDED} if key.kind == kind)


def router_names() -> list[str]:
    return names("router")


def variant(name: str) -> type[Attention]:
    return find(Key("attention", name))


def router(name: str) -> type[Router]:
    return find(Key("router", name))


def build(name: str, site: Site, args: Mapping[str, Any] | None = None) -> Attention:
    """One layer of a variant, with its options checked against the constructor's signature."""
    return _build(Key("attention", name), {"site": site}, args or {})


def build_router(
    name: str, site: Site, routing: Routing, args: Mapping[str, Any] | None = None
) -> Router:
    """One layer's router, with its options checked likewise."""
    return _build(Key("router", name), {"site": site, "routing": routing}, args or {})


def register(name: str, cls: type[Attention] | type[Router]) -> None:
    """Give a variant or a router a name, in this process and in those that the zoo starts from it.

    Registering a name again replaces its class. A name from a package or a plugin file is refused.
    """
    add(name, cls, file=None)


def add(name: str, cls: type, file: Path | None) -> None:
    """As `register`, on behalf of a plugin file if one is given."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise ZooError(f"{name!r} cannot be a plugin's name. Give one such as 'my_attention'.")
    if (kind := kind_of(cls)) is None:
        raise ZooError(f"'{name}' must be a subclass of zoo.Attention or of Router, not {cls!r}.")
    key = Key(kind, name)
    _require_concrete(cls, f"{key} ({cls.__name__})")
    old = ADDED.get(key)
    from_elsewhere = old and old.file != file and _path_to(old.cls) != _path_to(cls)
    if from_elsewhere or key in _entries():
        new = f" in {file}" if file else ""
        raise ZooError(
            f"{cls.__name__}{new} cannot be {key}: that name is taken by {source(key)}. "
            "Choose another name."
        )
    ADDED[key] = Added(cls, file)


def kind_of(cls: object) -> Kind | None:
    kinds = (k for k, base in BASES.items() if isinstance(cls, type) and issubclass(cls, base))
    return next(kinds, None)


def find(key: Key) -> Any:
    """The class that has a name."""
    if key in ADDED:
        return ADDED[key].cls
    if key not in _entries():
        advice = how_to_get(key)
        if multiprocessing.parent_process():
            advice += " A spawned rank needs zoo.register outside `if __name__ == '__main__'`."
        nearest = suggest(key.name, names(key.kind))
        raise ZooError(f"{key.kind} cannot be '{key.name}'. {nearest} {advice}")
    entry, *rivals = _entries()[key]
    if rivals:
        packages = " and ".join(sorted(_package(e) for e in (entry, *rivals)))
        raise ZooError(f"{key} is registered by {packages}. Rename or remove one.")
    named = f"{key} ({entry.value}, from {source(key)})"
    try:
        cls = entry.load()
    except (Exception, SystemExit) as error:
        raise ZooError(f"{named} fails to import: {type(error).__name__}: {error}") from error
    if kind_of(cls) != key.kind:
        base = "zoo.Attention" if key.kind == "attention" else "zoo.attention.Router"
        raise ZooError(f"{named} is not a subclass of {base}.")
    _require_concrete(cls, named)
    return cls


def package(name: str, kind: Kind = "attention") -> str | None:
    """The distribution that provides a name, if one does."""
    entries = _entries().get(Key(kind, name))
    return _package(entries[0]) if entries else None


def source(key: Key) -> str:
    """Where a name comes from, for messages."""
    if key not in ADDED:
        return f"the package {package(key.name, key.kind)}"
    return f"the file {file}" if (file := ADDED[key].file) else "a call of zoo.register"


def origin(cls: type) -> str:
    """Where a class comes from, for messages."""
    if built_in(cls):
        return f"the package {OURS}"
    for entry, *_ in _entries().values():  # only those that are imported already can be it
        if getattr(sys.modules.get(entry.module), entry.attr or "", None) is cls:
            return f"the package {_package(entry)}"
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return f"the file {file}" if file else "this Python session"


def built_in(cls: type) -> bool:
    return cls.__module__.startswith("zoo.")


def built_in_modules() -> set[str]:
    return {entry.module for entry, *_ in _entries().values() if _package(entry) == OURS}


def _build(key: Key, given: Mapping[str, Any], args: Mapping[str, Any]) -> Any:
    """`given` is what the zoo passes by position, and `args` what the recipe adds."""
    cls, setting = find(key), SETTINGS[key.kind]
    known = options(cls)
    for name, value in args.items():
        if name in known:
            check_type(f"{setting}.{name}", value, known[name].annotation)
        elif not takes_any(known):
            raise _not_an_option(key, name)
    try:
        inspect.signature(cls).bind(*given.values(), **args)
    except TypeError as error:
        wanted = ", ".join(f"a {name}" for name in given)
        raise ZooError(
            f"{key} (from {source(key)}) cannot take {wanted} and {setting}: {error}."
        ) from error
    if not takes_any(known) and (missing := [k for k in required(known) if k not in args]):
        raise ZooError(f"{key} (from {source(key)}) needs {setting}.{missing[0]}.")
    try:
        return cls(*given.values(), **args)
    except TypeError as error:  # it took any name, and passed one on to a parent that does not
        passed_on = re.search(
            r"__init__\(\) got an unexpected keyword argument '(\w+)'", str(error)
        )
        if passed_on and passed_on[1] in args.keys() - known.keys():
            raise _not_an_option(key, passed_on[1]) from error
        raise


def _not_an_option(key: Key, name: str) -> ZooError:
    section, shared = _SHARED[key.kind]
    known = [k for k, p in options(find(key)).items() if p.kind is not p.VAR_KEYWORD]
    hint = f"Set {section}.{name} instead." if name in shared else suggest(name, known)
    return ZooError(f"{SETTINGS[key.kind]}.{name} is not an option of {key.name}. {hint}")


def _require_concrete(cls: Any, named: str) -> None:
    if inspect.isabstract(cls):
        raise ZooError(f"{named} does not define {', '.join(sorted(cls.__abstractmethods__))}.")


def _path_to(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@cache
def _entries() -> dict[Key, list[EntryPoint]]:
    found, installed = defaultdict(list), entry_points()
    for kind, group in GROUPS.items():
        for entry in installed.select(group=group):
            found[Key(kind, entry.name)].append(entry)
    return dict(found)


def _package(entry: EntryPoint) -> str:
    return _name_of(entry.dist) if entry.dist else "unknown"


@cache
def _name_of(package: Distribution) -> str:
    """Cached, because asking parses all of the package's metadata."""
    return package.name
