"""The contract that a variant fulfils, and the registry that finds variants by name.

In the variants' equations, `x` is the layer's normed input of width `d`, there are `H` query heads
of width `h`, and `[a | b]` joins columns.
"""

from zoo.attention.context import Context, State
from zoo.attention.contract import Attention, Site
from zoo.attention.keys import Factored, Keys
from zoo.attention.norm import RMSNorm
from zoo.attention.registry import build, names, variant
from zoo.attention.rope import Rope

__all__ = [
    "Attention",
    "Context",
    "Factored",
    "Keys",
    "RMSNorm",
    "Rope",
    "Site",
    "State",
    "build",
    "names",
    "variant",
]
