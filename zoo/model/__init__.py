"""The transformer that every variant shares. It knows the contract, and never a variant."""

from zoo.model.architecture import Architecture
from zoo.model.decoding.cache import Cache
from zoo.model.layer import RoutingPolicy
from zoo.model.transformer import Transformer, tensor_parallel

__all__ = ["Architecture", "Cache", "RoutingPolicy", "Transformer", "tensor_parallel"]
