"""What torch.compile runs once, as it traces. Importing this takes a second, for the compiler."""

from typing import Any

import torch

from zoo.kernels.delta.call import Call
from zoo.kernels.delta.selection import choose
from zoo.kernels.selection import Kernel


@torch.compiler.assume_constant_result
def choose_once(kernel: Kernel, *fields: Any) -> str:
    """`choose` for one call, from its fields: only plain constants can be passed here."""
    return choose(kernel, Call(*fields)).name
