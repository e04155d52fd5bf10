"""Choose a back end from inside torch.compile. Importing this takes a second, for the compiler."""

import torch

from zoo.kernels.call import Call, Routing
from zoo.kernels.selection import Kernel, choose


@torch.compiler.assume_constant_result
def choose_once(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    sizes: list[int],
    documents: bool,
    rule: tuple[int, int] | None,
) -> str:
    routing = None if rule is None else Routing(*rule)
    call = Call._make([device, dtype, *sizes, documents, routing, False, False])
    return choose(kernel, [call]).name
