"""Linear layers for inference on a CPU, where PyTorch's default product is slow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import aten

_FEW_ROWS = 8
_LEAST_WORK, _LEAST_THIN_WORK = 2**20, 2**16  # products, below which the default is as fast


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by whichever product is fastest for this shape on this processor."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _served(x, weight):
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    thin, work = x.numel() <= _FEW_ROWS * inputs, x.numel() * outputs
    wide = x.dtype == torch.float32
    if wide and not thin and work >= _LEAST_WORK and aten.ONEDNN_LEADS:
        return aten.onednn_linear(x, weight, bias)
    if not thin or work < _LEAST_THIN_WORK or (wide and aten.MKL_AT_HOME):
        return F.linear(x, weight, bias)
    # The default would copy the weights as it goes, and in float32 read them on one thread.
    rows = x.reshape(-1, inputs).T
    slices = math.gcd(outputs, 2 * torch.get_num_threads())
    if not wide:
        out = weight @ rows.squeeze(1)
    elif aten.ONEDNN_LEADS:
        out = torch.bmm(weight.view(slices, -1, inputs), rows.expand(slices, -1, -1))
    else:  # on AMD's processors without AVX-512, this order reads two fifths faster
        out = torch.bmm(rows.T.expand(slices, -1, -1), weight.view(slices, -1, inputs).mT).mT
    out = out.reshape(outputs, -1).T.contiguous().view(*x.shape[:-1], outputs)
    return out if bias is None else out.add_(bias)


def _served(x: Tensor, weight: Tensor) -> bool:
    return (
        x.dtype == weight.dtype
        and (x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and aten.HAS_AMX))
        and x.is_cpu
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
    )


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def adopt(module: nn.Module) -> None:
    """Make each `nn.Linear` a `Linear`: a plugin's too, or it would seem slower than a built-in."""
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = Linear
