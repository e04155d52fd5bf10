"""Find out whether an attention design is better, and at what cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo import started as started  # notes the time

if TYPE_CHECKING:
    from zoo import attention, kernels, testing
    from zoo.attention import Attention, Context, RMSNorm, Router, Site, State, by_head, undivided
    from zoo.attention.registry import register
    from zoo.data.datamodule import TextData
    from zoo.errors import ZooError
    from zoo.interop import load
    from zoo.lightning.fsdp import FSDP2
    from zoo.lightning.module import LanguageModel
    from zoo.model import Architecture, Cache, Transformer, tensor_parallel
    from zoo.studies.running import sweep
    from zoo.studies.standings import compare
    from zoo.training.convert import convert
    from zoo.training.launch import fit

__all__ = [
    "FSDP2",
    "Architecture",
    "Attention",
    "Cache",
    "Context",
    "LanguageModel",
    "RMSNorm",
    "Router",
    "Site",
    "State",
    "TextData",
    "Transformer",
    "ZooError",
    "attention",
    "by_head",
    "compare",
    "convert",
    "fit",
    "kernels",
    "load",
    "register",
    "sweep",
    "tensor_parallel",
    "testing",
    "undivided",
]

_HOMES = {
    "zoo.attention": ("Attention", "Context", "RMSNorm", "Router", "Site", "State"),
    "zoo.attention.division": ("by_head", "undivided"),
    "zoo.attention.registry": ("register",),
    "zoo.data.datamodule": ("TextData",),
    "zoo.errors": ("ZooError",),
    "zoo.interop": ("load",),
    "zoo.lightning.fsdp": ("FSDP2",),
    "zoo.lightning.module": ("LanguageModel",),
    "zoo.model": ("Architecture", "Cache", "Transformer", "tensor_parallel"),
    "zoo.studies.running": ("sweep",),
    "zoo.studies.standings": ("compare",),
    "zoo.training.convert": ("convert",),
    "zoo.training.launch": ("fit",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `zoo --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'zoo' has no attribute '{name}'")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    return import_module(f"zoo.{name}")
