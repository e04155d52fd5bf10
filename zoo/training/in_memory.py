"""Digests of classes that cannot be imported: a notebook's, a script's or a factory's.

Such a class counts by what it is now: its code, and every value that this code refers to. The
script's text would not do, as one script can make a different class each time round a loop.
"""

import copyreg
import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import Path
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch

from zoo import started
from zoo.training.modules import DATA

# Prose, positions, and what Python and PyTorch note on a class.
_NO_PART = {
    *("__doc__", "__module__", "__firstlineno__", "__annotations__", "__annotate_func__"),
    *("__annotations_cache__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"),
    "_backward_cls",
}
_PLAIN = str, bytes, int, float, complex, bool, NoneType, EllipsisType
_opaque: dict[int, Any] = {}  # kept, so that no later object has the id of one


class Value(NamedTuple):
    """A class's digest, in which importable things count only by name, and their modules."""

    digest: str
    modules: list[str]


def value_of(cls: type) -> Value:
    walk = _Walk()
    return Value(walk.digest(cls)[:12], sorted(walk.modules))


def importable(named: Any) -> bool:
    """Whether another process would find this class or function under its name."""
    module = sys.modules.get(named.__module__)
    if getattr(module, "__spec__", None) is None or named.__module__ == "__main__":
        return False
    with suppress(AttributeError):
        return reduce(getattr, named.__qualname__.split("."), module) is named
    return False


class _Walk:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}  # each is kept, so that no id is used twice

    def digest(self, value: Any) -> str:
        if id(value) in self._seen:  # as a method that calls `super()` refers to its class
            return f"again {self._seen[id(value)][0]}"
        if type(value) not in (*_PLAIN, tuple, frozenset):  # which Python shares as it likes
            self._seen[id(value)] = len(self._seen), value
        words = [type(value).__name__, *self._words(value)]
        return hashlib.sha256(ascii(words).encode()).hexdigest()

    def _words(self, value: Any) -> list[Any]:
        if isinstance(value, str) and value.endswith(DATA):
            with suppress(OSError, ValueError):
                return [value, hashlib.sha256(Path(value).read_bytes()).hexdigest()]
        if type(value) in _PLAIN:
            return [value]
        if type(value) in (set, frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, type | FunctionType) and importable(value):
            self.modules.add(value.__module__)
            return [value.__module__, value.__qualname__]
        try:
            parts = self._parts(value)
        except Exception:  # an open file, say. It has no value that another process could match
            _opaque[id(value)] = value
            return [started.AT, id(value)]
        return [self.digest(part) for part in parts]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, type):
            own = {name: each for name, each in vars(value).items() if name not in _NO_PART}
            return [value.__name__, value.__bases__, own]
        if isinstance(value, FunctionType):
            if value.__globals__.get("__name__", "").startswith("torch._dynamo."):
                return [vars(value)["__wrapped__"]]  # compiling changes only the speed
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, cells, vars(value), self._globals(value)]
        if isinstance(value, CodeType):
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [arguments, value.co_exceptiontable, *_instructions(value)]
        if isinstance(value, torch.Tensor):
            numbers = value.detach().cpu().contiguous().flatten().view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), numbers.numpy().tobytes()]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod) or hasattr(value, "cache_info"):
            return [value.__wrapped__]
        special = copyreg.dispatch_table.get(type(value))
        pickled = special(value) if special else value.__reduce_ex__(4)
        if isinstance(pickled, str):
            return [getattr(value, "__module__", None), pickled]
        return [list(each) if isinstance(each, Iterator) else each for each in pickled]

    def _globals(self, function: FunctionType) -> dict[str, Any]:
        """Those that it reads. The modules that it reaches in other ways are noted too."""
        steps = list(_nested(function.__code__))
        read = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        found = {name: function.__globals__[name] for name in read if name in function.__globals__}
        words = {step.argval for step in steps if step.opcode in dis.hasname}
        packages = [each.__name__ for each in found.values() if isinstance(each, ModuleType)]
        packages += [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        self.modules.update(packages)
        while packages:  # `import lab.ops` binds only `lab`
            package = packages.pop()
            inside = [f"{package}.{word}" for word in words]
            self.modules.update(inside)
            packages += [name for name in inside if name in sys.modules]
        return found


def _instructions(code: CodeType) -> Iterator[tuple[Any, ...]]:
    """Unlike the raw bytes, these are the same with any docstring."""
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasconst:
            yield step.opname, code.co_consts[step.arg or 0]
        else:
            yield step.opname, step.arg, step.argrepr


def _nested(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _nested(step.argval)
