"""Causal softmax attention behind one front door. Kernels know tensors, never variants."""

from zoo.kernels.call import Call, Routing
from zoo.kernels.front import attention
from zoo.kernels.selection import KERNELS, Choice, Kernel, choose

__all__ = ["KERNELS", "Call", "Choice", "Kernel", "Routing", "attention", "choose"]
