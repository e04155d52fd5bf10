"""Build the model that stored weights belong to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from zoo.kernels import Kernel
from zoo.model import Transformer
from zoo.model.weights import load_weights
from zoo.storage.saved import Saved


def build(
    saved: Saved,
    kernel: Kernel = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Transformer:
    with _SkipRandomInit():
        model = Transformer(saved.architecture, saved.seed, kernel)
    if dict(model.named_buffers()).keys() - model.state_dict().keys():
        # A plugin's unsaved buffer may be random, and so depend on all that was drawn before it.
        model = Transformer(saved.architecture, saved.seed, kernel)
    load_weights(model.to(device, dtype), saved.weights())
    model.routed &= saved.routed
    return model.eval()


class _SkipRandomInit(TorchFunctionMode):
    """Skips the parameters' random initialisation, which is most of the time of building a model.

    The meta device would do so too, but would also lose any table that a plugin computes.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        draws = nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_
        if func in draws and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **kwargs)
