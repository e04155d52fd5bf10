"""Float32 linear layers for inference on a CPU, where PyTorch's default product is slow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import aten

_FEW_ROWS, _FEWEST_WEIGHTS = 8, 2**16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _served(x, weight):
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    if x.numel() > _FEW_ROWS * inputs:
        return (aten.onednn_linear if aten.ONEDNN_LEADS else F.linear)(x, weight, bias)
    # The default would read the weights on one thread, and copy them as it goes.
    slices = math.gcd(outputs, 2 * torch.get_num_threads())
    rows = x.reshape(-1, inputs).T.expand(slices, -1, -1)
    out = torch.bmm(weight.view(slices, -1, inputs), rows).view(outputs, -1).T
    out = out.contiguous().view(*x.shape[:-1], outputs)
    return out if bias is None else out.add_(bias)


def _served(x: Tensor, weight: Tensor) -> bool:
    return (
        x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and x.numel() > 0
        and weight.numel() >= _FEWEST_WEIGHTS
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
    )


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def adopt(module: nn.Module) -> None:
    """Take over its plain layers: a plugin's too, or it would seem slower than a built-in."""
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = Linear
