"""A depthwise convolution along time by oneDNN, for the CPUs where that beats shifted sums.

It is an operator because Inductor would transpose the backward pass's tensors.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from zoo.kernels.aten import FAST_BF16

_FEW_TOKENS = 64  # below which setting it up takes longer than the sums


def serves(x: Tensor) -> bool:
    """Whether to `convolve` this `[batch, time, width]`."""
    fast = FAST_BF16 and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
    return fast and x.dim() == 3 and x.size(1) >= _FEW_TOKENS


@torch.library.custom_op("zoo::depthwise", mutates_args=())
def convolve(x: Tensor, filters: Tensor) -> Tensor:
    """`[batch, time - taps + 1, width]`, by `[width, taps]` filters with the oldest tap first."""
    with torch.autocast("cpu", enabled=False):
        return _tokens(F.conv2d(_image(x), filters[:, None, None], groups=len(filters)))


@convolve.register_fake
def _(x: Tensor, filters: Tensor) -> Tensor:
    return x.new_empty(len(x), x.size(1) - filters.size(1) + 1, x.size(2))


@torch.library.custom_op("zoo::depthwise_backward", mutates_args=())
def _backward(x: Tensor, filters: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    width, taps = filters.shape
    # It learns the layout from the filters, and would otherwise transpose.
    weight = filters[:, None, None].to(memory_format=torch.channels_last)
    d_x = conv2d_input(_image(x).shape, weight, _image(d_out), groups=width)
    # oneDNN has a fast gradient only for filters of 2 or 3 taps. With the batch as one row, such a
    # group's inputs are a slice that needs no copy.
    row = x.reshape(1, -1, width)
    d_row = F.pad(d_out, (0, 0, 0, taps - 1)).view_as(row)[:, : row.size(1) - taps + 1]
    d_filters = []
    for group in torch.arange(taps).tensor_split(math.ceil(taps / 3)):
        first, count = int(group[0]), len(group)
        inputs = _image(row.narrow(1, first, d_row.size(1) + count - 1))
        d_filters.append(conv2d_weight(inputs, (width, 1, 1, count), _image(d_row), groups=width))
    return _tokens(d_x), torch.cat(d_filters, dim=-1).flatten(1).contiguous()


@_backward.register_fake
def _(x: Tensor, filters: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), filters.new_empty(filters.shape)


def _image(x: Tensor) -> Tensor:
    """`[batch, width, 1, time]`, with the channels last in memory."""
    return x.contiguous()[:, None].permute(0, 3, 1, 2)


def _tokens(image: Tensor) -> Tensor:
    return image[:, :, 0].mT.contiguous()


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


convolve.register_autograd(lambda ctx, d: _backward(*ctx.saved_tensors, d), setup_context=_save)
