"""Record the operations of a `score_mod`, to repeat them on each tile in both passes.

Calling the function itself in the backward pass would read its variables too late, after a loop may
have moved them on. Nor would autograd know which tensors it uses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.errors import ZooError
from zoo.kernels.call import ScoreMod

_NOT_REPEATABLE = {
    *(Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
    *(Tensor.item, Tensor.tolist, Tensor.__setitem__),
}


@dataclass(frozen=True, eq=False)
class Name:
    """Stands for a tensor."""

    shape: torch.Size  # when it was recorded


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[Name]


class Recording(NamedTuple):
    inputs: list[Name]  # the five arguments, and then the tensors that the function closed over
    operations: list[Operation]
    result: Name

    def replay(self, *inputs: Tensor) -> Tensor:
        values = dict(zip(self.inputs, inputs, strict=True))
        for function, arguments, names in self.operations:
            args, kwargs = tree_map_only(Name, values.__getitem__, arguments)
            values.update(zip(names, _tensors(function(*args, **kwargs)), strict=True))
        return values[self.result]


def record(score_mod: ScoreMod, *example: Tensor) -> tuple[Recording, list[Tensor]]:
    """What `score_mod` does to one score and its indices, and the other tensors that it uses."""
    recorder = _Recorder()
    arguments = [recorder.define(x) for x in example]
    with torch.no_grad(), recorder:
        result = score_mod(*example)
    if not isinstance(result, Tensor) or result.numel() != 1:
        raise ZooError("score_mod must return a tensor with one number for each score.")
    name = recorder.name(result)
    recording = Recording([*arguments, *recorder.used], recorder.operations, name)
    return recording, list(recorder.used.values())


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[Tensor, Name] = {}  # tensors hash by identity
        self.used: dict[Name, Tensor] = {}
        self.operations: list[Operation] = []

    def define(self, x: Tensor) -> Name:
        self.names[x] = Name(x.shape)
        return self.names[x]

    def name(self, x: Tensor) -> Name:
        if x not in self.names:
            self.used[self.define(x)] = x
        return self.names[x]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        arguments = tree_map_only(Tensor, self.name, (tuple(args), kwargs or {}))
        if function in _NOT_REPEATABLE:
            raise ZooError(
                f"score_mod cannot use {function.__name__}: it is traced once, for all scores. "
                "Use tensor operations, such as torch.where in place of `if`."
            )
        result = function(*args, **kwargs or {})
        if _works_in_place(function):  # as `score += bias` does; a replay must spare its inputs
            function = getattr(Tensor, function.__name__.removesuffix("_"))
        if tensors := _tensors(result):
            results = [self.define(x) for x in tensors]
            self.operations.append(Operation(function, arguments, results))
        return result


def _works_in_place(function: Callable[..., Any]) -> bool:
    return function.__name__.endswith("_") and not function.__name__.endswith("__")


def _tensors(result: object) -> list[Tensor]:
    return [x for x in tree_leaves(result) if isinstance(x, Tensor)]
