"""Record the operations of a `score_mod`, to repeat them on each tile in both passes.

Calling the function itself in the backward pass would read its variables too late, after a loop may
have moved them on. Nor would autograd or torch.compile know which tensors it uses.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from zoo.errors import ZooError
from zoo.kernels.call import ScoreMod

ONE_SCORE = 1, 1, 1, 1  # the shape of the arguments while it is recorded
_NOT_REPEATABLE = "__bool__", "__float__", "__int__", "__index__", "__setitem__", "item", "tolist"


class Operation(NamedTuple):
    """Tensors are named by strings such as `%5`, which torch.compile takes as constants."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[str]
    elementwise: bool = True  # whether each result is one number for each score

    def reads(self) -> set[str]:
        """The names among its arguments."""
        return set(filter(is_name, tree_leaves(self.arguments)))

    def with_arguments(self, change: Callable[[Any], Any]) -> "Operation":
        return self._replace(arguments=tree_map(change, self.arguments))


@dataclass(frozen=True)
class Recording:
    inputs: list[str]  # the five arguments, and then the tensors that the function closed over
    operations: list[Operation]
    result: str


@dataclass(frozen=True)
class Replay:
    """A `ScoreMod` that repeats a recording, with `used` for the tensors that it closed over."""

    recording: Recording
    used: Sequence[Tensor]

    def __call__(self, *score_and_indices: Tensor) -> Tensor:
        values = dict(zip(self.recording.inputs, (*score_and_indices, *self.used), strict=True))
        for function, arguments, names, _ in self.recording.operations:
            args, kwargs = tree_map(lambda x: values[x] if is_name(x) else x, arguments)
            values.update(zip(names, _tensors(function(*args, **kwargs)), strict=True))
        return values[self.recording.result]


recordings: WeakValueDictionary[str, Recording] = WeakValueDictionary()
"""An operator cannot take a recording, so it takes the key to one that its caller keeps alive."""


def is_name(x: object) -> bool:
    return isinstance(x, str) and x.startswith("%")


def call_under(mode: TorchFunctionMode, score_mod: ScoreMod, *arguments: Tensor) -> Tensor:
    def call() -> Tensor:
        with mode:
            return score_mod(*arguments)

    if not torch.compiler.is_compiling():
        return call()
    # Under activation checkpointing the compiler takes entering a mode for a lasting side effect.
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(call)


def record(score_mod: ScoreMod, *example: Tensor) -> tuple[tuple[Any, ...], list[Tensor]]:
    """What `score_mod` does to one score, for `register`, and the other tensors that it uses."""
    recorder = _Recorder()
    inputs = [recorder.define(x) for x in example]
    result = call_under(recorder, score_mod, *example)
    if not isinstance(result, Tensor) or result.numel() != 1:
        raise ZooError("score_mod must return a tensor with one number for each score.")
    name, used = recorder.name(result), list(recorder.used.values())
    if any(x.shape[:4] == ONE_SCORE for x in used):  # made from the arguments, unrecorded
        raise ZooError(
            "score_mod must use PyTorch's own operations. Under torch.compile, write x.abs() "
            "and not abs(x)."
        )
    return (inputs + list(recorder.used), recorder.operations, name), used


def register(inputs: list[str], operations: list[Any], result: str) -> tuple[str, Recording]:
    """A recording, and its key in `recordings`."""
    repeatable = [Operation(_out_of_place(function), *rest) for function, *rest in operations]
    recording = Recording(inputs, repeatable, result)
    key = hashlib.sha256(repr(recording).encode()).hexdigest()
    return key, recordings.setdefault(key, recording)


def _out_of_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """`score += bias` works in place, and a replay must spare its inputs."""
    name = function.__name__
    if name in _NOT_REPEATABLE:
        raise ZooError(
            f"score_mod cannot use {name}: it is traced once, for all scores. "
            "Use tensor operations, such as torch.where in place of `if`."
        )
    in_place = name.endswith("_") and not name.endswith("__")
    return getattr(Tensor, name.removesuffix("_")) if in_place else function


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.used: dict[str, Tensor] = {}
        self.operations: list[tuple[Any, ...]] = []

    def define(self, x: Tensor) -> str:
        self.tensors.append(x)
        return f"%{len(self.tensors) - 1}"

    def name(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return _pinned(x)
        for number in reversed(range(len(self.tensors))):
            if self.tensors[number] is x:
                return f"%{number}"
        name = self.define(x)
        self.used[name] = x
        return name

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        tensors = _tensors(result)
        if tensors or function.__name__ in _NOT_REPEATABLE:
            arguments = tree_map(self.name, (tuple(args), kwargs or {}))
            elementwise = all(x.shape == ONE_SCORE for x in tensors)
            self.operations.append(
                (function, arguments, [self.define(x) for x in tensors], elementwise)
            )
        return result


def _pinned(x: Any) -> Any:
    """The compiler may hold a number as a symbol, but a recording is for one value."""
    if torch.compiler.is_compiling() and isinstance(x, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(x)
    return x


def _tensors(result: object) -> list[Tensor]:
    return [x for x in tree_leaves(result) if isinstance(x, Tensor)]
