"""Which of a block's weights autocast rounds before every use, found by watching a few layers."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo.model.architecture import Architecture
from zoo.model.network import Network
from zoo.model.subject import shallow
from zoo.model.survey import survey


def always_rounded(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> set[str]:
    """Their names in a block. Holding them in `dtype` changes nothing that the block computes."""
    few = replace(shallow(architecture, 2), vocab_size=256, ffn_dim=8)
    with torch.device("cpu"):
        model = Network(few).to(device)
    named = (each for block in model.blocks for each in block.named_parameters())
    watcher = _Watcher({id(weight.untyped_storage()): name for name, weight in named}, dtype)
    with torch.autocast(device.type, dtype, cache_enabled=False), watcher:
        survey(model, 2)
    return {name for name, rounded in watcher.uses.items() if all(rounded)}


class _Watcher(TorchDispatchMode):
    def __init__(self, names: dict[int, str], dtype: torch.dtype) -> None:
        super().__init__()
        self.names, self.dtype = names, dtype
        self.uses: dict[str, list[bool]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        rounds = func is torch.ops.aten._to_copy.default and result.dtype == self.dtype
        for x in () if func.is_view else tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and (name := self.names.get(id(x.untyped_storage()))):
                self.uses[name].append(rounds)
        return result
