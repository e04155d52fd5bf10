"""Watch or alter the operators that a model runs, through PyTorch's private dispatch helpers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_PRODUCTS = {
    *(F.linear, F.conv1d, F.conv2d, F.scaled_dot_product_attention),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
    *(Tensor.matmul, Tensor.mm, Tensor.bmm),
}


class Watcher(TorchDispatchMode):
    """Inside a `with` block, calls `saw` after each operator."""

    def saw(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.saw(func, _tensors((args, kwargs)), _tensors(result))
        return result


def is_cast(operator: Any) -> bool:
    return operator is torch.ops.aten._to_copy.default


class MetaAutocast(TorchFunctionMode):
    """Autocast for the meta device, which has none. Only products matter to memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            args, kwargs = tree_map_only(Tensor, self._narrow, (args, kwargs))
        return func(*args, **kwargs or {})

    def _narrow(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if x.dtype == torch.float32 else x


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
