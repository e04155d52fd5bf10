"""Causal softmax attention and the delta rule. Kernels know tensors, never variants.

Read `front.py` first, then `call.py` for the tensors' layout and `reference.py` for the
mathematics. `selection.py` picks one of the `backends.py`, which on a GPU must first pass
`checking.py`. `torch_backend.py` says which modules the `torch` back end is made of.
"""

from zoo.kernels.backends import KERNELS
from zoo.kernels.blocks import Blocks, grouped, slot_starts
from zoo.kernels.call import Call, Routing, ScoreMod
from zoo.kernels.delta import delta_rule
from zoo.kernels.front import attention, choose_blocks, mask, top_blocks
from zoo.kernels.gathering.front import attend_gathered, describe_gathered
from zoo.kernels.merging import merge, with_sink
from zoo.kernels.selection import Choice, Kernel, choose
from zoo.kernels.validation import describe

__all__ = [
    "KERNELS",
    "Blocks",
    "Call",
    "Choice",
    "Kernel",
    "Routing",
    "ScoreMod",
    "attend_gathered",
    "attention",
    "choose",
    "choose_blocks",
    "delta_rule",
    "describe",
    "describe_gathered",
    "grouped",
    "mask",
    "merge",
    "slot_starts",
    "top_blocks",
    "with_sink",
]
