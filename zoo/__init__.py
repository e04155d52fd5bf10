"""Find out whether an attention design is better, and at what cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo import attention, kernels, testing
    from zoo.attention import Attention, Context, RMSNorm, Site, State
    from zoo.errors import ZooError
    from zoo.interop import load
    from zoo.model import Architecture, Cache, Transformer, tensor_parallel
    from zoo.studies.standings import compare

__all__ = [
    "Architecture",
    "Attention",
    "Cache",
    "Context",
    "RMSNorm",
    "Site",
    "State",
    "Transformer",
    "ZooError",
    "attention",
    "compare",
    "kernels",
    "load",
    "tensor_parallel",
    "testing",
]

_HOMES = {
    "zoo.attention": ("Attention", "Context", "RMSNorm", "Site", "State"),
    "zoo.errors": ("ZooError",),
    "zoo.interop": ("load",),
    "zoo.model": ("Architecture", "Cache", "Transformer", "tensor_parallel"),
    "zoo.studies.standings": ("compare",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `zoo --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'zoo' has no attribute '{name}'")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    return import_module(f"zoo.{name}")
