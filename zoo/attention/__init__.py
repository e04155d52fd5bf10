"""Attention variants and routers: their base classes, the built-in ones, and their registry.

Read `contract.py` for the base class, `grouped.py` for the simplest variant, and then `context.py`
for what a layer can call. `router.py` and `moba.py` are the same pair for routers.

In the variants' equations, `x` is the layer's normed input of width `d`, there are `H` query heads
of width `h`, and `[a | b]` joins columns.
"""

from zoo.attention.compressed import CSA, HCA
from zoo.attention.context import Context
from zoo.attention.contract import Attention, any_order, linear, split_heads
from zoo.attention.conv import ShortConv
from zoo.attention.division import by_head, undivided
from zoo.attention.dsa import DSA
from zoo.attention.eg_mla import EGMLA
from zoo.attention.gdn import GDN
from zoo.attention.grouped import GQA, MHA, MQA
from zoo.attention.gta import GTA
from zoo.attention.indexing import Index
from zoo.attention.kda import KDA
from zoo.attention.keys import Factored, Keys, Read, Tokens, whole
from zoo.attention.latent import GLA2, GLA4, MLA, MLRA2, MLRA4
from zoo.attention.mfa import MFA
from zoo.attention.moba import BlockMeans, MoBA
from zoo.attention.msa import MSA
from zoo.attention.norm import RMSNorm
from zoo.attention.original import Heads, Original, steadied
from zoo.attention.registry import build, names, variant
from zoo.attention.rope import Rope
from zoo.attention.router import Router, RouterSite
from zoo.attention.sharding import CannotShard, keep_inputs, keep_outputs, part, serving, share
from zoo.attention.site import Site
from zoo.attention.sizes import key_heads, multiple_of_8, option, rotary_width
from zoo.attention.strategy import State
from zoo.attention.tpa import TPA

__all__ = [
    "CSA",
    "DSA",
    "EGMLA",
    "GDN",
    "GLA2",
    "GLA4",
    "GQA",
    "GTA",
    "HCA",
    "KDA",
    "MFA",
    "MHA",
    "MLA",
    "MLRA2",
    "MLRA4",
    "MQA",
    "MSA",
    "TPA",
    "Attention",
    "BlockMeans",
    "CannotShard",
    "Context",
    "Factored",
    "Heads",
    "Index",
    "Keys",
    "MoBA",
    "Original",
    "RMSNorm",
    "Read",
    "Rope",
    "Router",
    "RouterSite",
    "ShortConv",
    "Site",
    "State",
    "Tokens",
    "any_order",
    "build",
    "by_head",
    "keep_inputs",
    "keep_outputs",
    "key_heads",
    "linear",
    "multiple_of_8",
    "names",
    "option",
    "part",
    "rotary_width",
    "serving",
    "share",
    "split_heads",
    "steadied",
    "undivided",
    "variant",
    "whole",
]
