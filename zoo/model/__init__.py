"""The transformer that every variant shares. It knows the contract, and never a variant."""

from zoo.model.architecture import Architecture, RoutingPolicy
from zoo.model.cache import Cache
from zoo.model.parallel import tensor_parallel
from zoo.model.transformer import Transformer

__all__ = ["Architecture", "Cache", "RoutingPolicy", "Transformer", "tensor_parallel"]
