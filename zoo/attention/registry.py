"""Find variants through the `zoo.attention` entry points. Each is imported only when asked for."""

import inspect
import types
import typing
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from zoo.attention.contract import Attention, Site
from zoo.errors import ZooError, suggest

GROUP = "zoo.attention"


def names() -> list[str]:
    return sorted(_entries())


def variant(name: str) -> type[Attention]:
    """The class registered under a name."""
    if name not in _entries():
        raise ZooError(
            f"attention cannot be '{name}'. {suggest(name, names())} "
            "If it is a plugin, install its package."
        )
    entry, *rivals = _entries()[name]
    if rivals:
        packages = " and ".join(sorted(_package(e) for e in (entry, *rivals)))
        raise ZooError(f"attention '{name}' is registered by {packages}. Rename or remove one.")
    origin = f"attention '{name}' ({entry.value}, from the package {_package(entry)})"
    try:
        cls = entry.load()
    except (Exception, SystemExit) as error:
        raise ZooError(f"{origin} fails to import: {type(error).__name__}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Attention)):
        raise ZooError(f"{origin} is not a subclass of zoo.Attention.")
    if inspect.isabstract(cls):
        raise ZooError(f"{origin} does not define {', '.join(sorted(cls.__abstractmethods__))}.")
    return cls


def package(name: str) -> str:
    """The distribution that registers a name."""
    return _package(_entries()[name][0])


def options(cls: type[Attention]) -> dict[str, inspect.Parameter]:
    """The constructor's parameters after `site`, which are the recipe's `attention_args`."""
    try:
        signature = inspect.signature(cls, eval_str=True)
    except NameError:  # an annotation that exists only for type checkers
        signature = inspect.signature(cls)
    return dict(list(signature.parameters.items())[1:])


def option_help(cls: type[Attention]) -> dict[str, str]:
    """Each option's entry under `Args:`, in the nearest class docstring that has one."""
    from docstring_parser import parse

    entries = (p for base in reversed(cls.__mro__) for p in parse(base.__doc__ or "").params)
    return {p.arg_name: " ".join((p.description or "").split()) for p in entries}


def build(name: str, site: Site, args: Mapping[str, Any] | None = None) -> Attention:
    """One layer of a variant, with its options checked against the constructor's signature."""
    cls, args = variant(name), args or {}
    known = options(cls)
    open_ended = any(p.kind is p.VAR_KEYWORD for p in known.values())
    for key, value in args.items():
        if key in known:
            _check_type(key, value, known[key].annotation)
        elif not open_ended:
            shared = key in ("output_gate", "routing", "n_heads", "head_dim")
            hint = f"Set model.{key} instead." if shared else suggest(key, known)
            raise ZooError(f"attention_args.{key} is not an option of {name}. {hint}")
    try:
        inspect.signature(cls).bind(site, **args)
    except TypeError as error:
        origin = f"attention '{name}' (from the package {package(name)})"
        raise ZooError(f"{origin} cannot take a site and attention_args: {error}.") from error
    return cls(site, **args)


def _check_type(key: str, value: Any, annotation: Any) -> None:
    """Check plain scalars. Anything richer is the variant's own business."""
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    allowed = set(typing.get_args(annotation)) if union else {annotation}
    if not allowed <= {int, float, bool, str, types.NoneType}:
        return
    if type(value) not in allowed and not (type(value) is int and float in allowed):
        wanted = inspect.formatannotation(annotation)
        raise ZooError(f"attention_args.{key} must be {wanted}, not {value!r}.")


@cache
def _entries() -> dict[str, list[EntryPoint]]:
    found = defaultdict(list)
    for entry in entry_points(group=GROUP):
        found[entry.name].append(entry)
    return dict(found)


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else "unknown"
