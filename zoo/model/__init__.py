"""The transformer that every variant shares. It knows the contract, and never a variant.

Read `architecture.py` for its settings, `network.py` for the blocks and the forward pass, and
`transformer.py` for the class that users hold.
"""

from zoo.model.architecture import Architecture
from zoo.model.decoding.cache import Cache
from zoo.model.layer import RoutingPolicy
from zoo.model.transformer import Transformer, tensor_parallel

__all__ = ["Architecture", "Cache", "RoutingPolicy", "Transformer", "tensor_parallel"]
