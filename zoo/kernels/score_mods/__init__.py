"""How the `torch` back end runs a `score_mod`, in memory linear in the length."""

from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.score_mods import cpu


def attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    if x.q.is_cpu:  # where FlexAttention has no backward pass
        return cpu.attend(x)
    from zoo.kernels.score_mods import flex  # which imports the compiler

    return flex.attend(x)
