"""Find the weights that autocast always casts, so that FSDP2 can gather them in half precision."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zoo.model.architecture import Architecture
from zoo.model.dispatch import Watcher, is_cast
from zoo.model.network import Network
from zoo.model.surveying.survey import survey


def always_rounded(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> set[str]:
    """Their names in a block. Holding them in `dtype` changes nothing that the block computes."""
    few = replace(architecture.shallow(2), vocab_size=256, ffn_dim=8)
    with torch.device("cpu"):
        model = Network(few).to(device)
    named = (each for block in model.blocks for each in block.named_parameters())
    watcher = _WeightUses({id(weight.untyped_storage()): name for name, weight in named}, dtype)
    with torch.autocast(device.type, dtype, cache_enabled=False), watcher:
        survey(model, 2)
    return {name for name, rounded in watcher.uses.items() if all(rounded)}


class _WeightUses(Watcher):
    """For each weight, whether each operator that read it was a cast to `dtype`."""

    def __init__(self, names: dict[int, str], dtype: torch.dtype) -> None:
        super().__init__()
        self.names, self.dtype = names, dtype
        self.uses: dict[str, list[bool]] = defaultdict(list)

    def saw(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if operator.is_view:
            return
        rounds = is_cast(operator) and outputs[0].dtype == self.dtype
        for x in inputs:
            if name := self.names.get(id(x.untyped_storage())):
                self.uses[name].append(rounds)
