"""A variant's or router's options, read from its constructor and from those that it calls."""

import ast
import inspect
import textwrap
import types
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from zoo.attention.contract import Attention
from zoo.attention.router import Router
from zoo.errors import ZooError


class _Forwarding(NamedTuple):
    """What a constructor does with its `**options`.

    Attributes:
        reads: Whether it uses them itself too, so that it may take more than its parent does.
        positions: How many of its parent's arguments it fills by position.
        keywords: Those that it fills by name.
    """

    reads: bool
    positions: int
    keywords: set[str]


def options(cls: type) -> dict[str, Parameter]:
    """The options that a recipe may give the class. If it takes any name, `**options` is last."""
    base, filled = (Router, 2) if issubclass(cls, Router) else (Attention, 1)
    found: dict[str, Parameter] = {}
    fixed, open_end = set[str](), None
    constructors = (
        vars(c)["__init__"] for c in cls.__mro__ if "__init__" in vars(c) and c not in base.__mro__
    )
    rest = None
    for constructor in constructors:
        named, rest = _parameters(constructor, filled)
        found |= {p.name: p for p in named if p.name not in found and p.name not in fixed}
        if rest is None or (call := _forwarding(constructor, rest.name)) is None:
            break
        filled, fixed = max(filled, call.positions), fixed | call.keywords
        if call.reads:
            open_end = rest
    if rest := rest or open_end:
        found[rest.name] = rest
    return found


def takes_any(known: Mapping[str, Parameter]) -> bool:
    return any(option.kind is option.VAR_KEYWORD for option in known.values())


def required(known: Mapping[str, Parameter]) -> list[str]:
    return [k for k, p in known.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


def option_help(cls: type) -> dict[str, str]:
    """Each option's entry under `Args:`, in the nearest class docstring that has one."""
    from docstring_parser import parse

    entries = (p for base in reversed(cls.__mro__) for p in parse(base.__doc__ or "").params)
    return {p.arg_name: " ".join((p.description or "").split()) for p in entries}


def check_type(setting: str, value: Any, annotation: Any) -> None:
    """Check plain scalars. Anything richer is the class's own business."""
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    allowed = set(typing.get_args(annotation)) if union else {annotation}
    if not allowed <= {int, float, bool, str, types.NoneType}:
        return
    if type(value) not in allowed and not (type(value) is int and float in allowed):
        raise ZooError(f"{setting} must be {inspect.formatannotation(annotation)}, not {value!r}.")


def _parameters(
    constructor: Callable[..., None], filled: int
) -> tuple[list[Parameter], Parameter | None]:
    """The named parameters after `self` and `filled` positional ones, and any `**options`."""
    try:
        signature = inspect.signature(constructor, eval_str=True)
    except NameError:  # an annotation that exists only for type checkers
        signature = inspect.signature(constructor)
    _, *given = signature.parameters.values()
    named = [p for p in given[filled:] if p.kind is p.POSITIONAL_OR_KEYWORD]
    named += [p for p in given if p.kind is p.KEYWORD_ONLY]
    return named, next((p for p in given if p.kind is p.VAR_KEYWORD), None)


def _forwarding(constructor: Callable[..., None], name: str) -> _Forwarding | None:
    """None if it does not pass `**name` to another constructor."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))))
    except (OSError, SyntaxError):  # with no source to tell, refuse nothing
        return _Forwarding(reads=True, positions=0, keywords=set())
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(parent, "__init__"), args, keywords) if any(
                each.arg is None and each.value in uses for each in keywords
            ):
                passes_self = not isinstance(parent, ast.Call)  # as it is not `super()`
                positions = len(args) - 1 if passes_self else len(args)
                return _Forwarding(len(uses) > 1, positions, {k.arg for k in keywords if k.arg})
    return None
