"""How the `torch` back end runs a `score_mod`, in memory linear in the length."""

import torch
from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.score_mods import checkpointed, tiled


def attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    if x.q.is_cuda:
        from zoo.kernels.score_mods import flex  # which imports the compiler

        return flex.attend(x)
    # FlexAttention has no backward pass on a CPU, and the compiler cannot trace that of `tiled`.
    return checkpointed.attend(x) if torch.compiler.is_compiling() else tiled.attend(x)
