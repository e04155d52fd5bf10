"""A depthwise convolution along time by oneDNN, for the CPUs where that beats shifted sums.

It is an operator because Inductor would transpose the backward pass's tensors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from zoo.kernels.aten import ONEDNN_LEADS

_FEW_TOKENS = 64  # below which setting it up takes longer than the sums
_HEIGHT, _WIDTH = 2, 3


def serves(x: Tensor) -> bool:
    """Whether to `convolve` this `[batch, time, width]`."""
    fast = ONEDNN_LEADS and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
    return fast and x.dim() == 3 and x.size(1) >= _FEW_TOKENS


@torch.library.custom_op("zoo::depthwise", mutates_args=())
def convolve(x: Tensor, filters: Tensor) -> Tensor:
    """`[batch, time - taps + 1, width]`, by `[width, taps]` filters with the oldest tap first."""
    with torch.autocast("cpu", enabled=False):
        out = F.conv2d(_image(x, _WIDTH), filters[:, None, None], groups=len(filters))
    return out.squeeze(_HEIGHT).mT.contiguous()


@convolve.register_fake
def _(x: Tensor, filters: Tensor) -> Tensor:
    return x.new_empty(len(x), x.size(1) - filters.size(1) + 1, x.size(2))


@torch.library.custom_op("zoo::depthwise_backward", mutates_args=())
def _backward(x: Tensor, filters: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    # Each gradient is fastest with time on another axis of the image: the filters' by 20 times.
    d_x = conv2d_input(
        _image(x, _WIDTH).shape,
        filters[:, None, None].to(memory_format=torch.channels_last),
        _image(d_out, _WIDTH),
        groups=len(filters),
    )
    d_filters = conv2d_weight(
        _image(x, _HEIGHT),
        filters[:, None, :, None].shape,
        _image(d_out, _HEIGHT),
        groups=len(filters),
    )
    return d_x.squeeze(_HEIGHT).mT.contiguous(), d_filters.flatten(1).contiguous()


@_backward.register_fake
def _(x: Tensor, filters: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), filters.new_empty(filters.shape)


def _image(x: Tensor, time_axis: int) -> Tensor:
    """`[batch, width, time, 1]` or `[batch, width, 1, time]`, with the channels last in memory."""
    return x.contiguous().unsqueeze(2 if time_axis == _HEIGHT else 1).permute(0, 3, 1, 2)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


convolve.register_autograd(lambda ctx, d: _backward(*ctx.saved_tensors, d), setup_context=_save)
