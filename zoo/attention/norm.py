"""RMSNorm, for blocks and variants alike."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """RMSNorm with a learned gain, computed in float32. Each of `groups` is normed on its own."""

    def __init__(self, width: int, groups: int = 1, eps: float = 1e-6) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if self.groups == 1 and x.dtype == self.weight.dtype and not x.requires_grad:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)  # widens by itself
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.groups > 1:
            parts = wide.unflatten(-1, (self.groups, -1))
            normed = F.rms_norm(parts, parts.shape[-1:], eps=self.eps).flatten(-2) * self.weight
        elif x.is_cpu and x.requires_grad and not torch.compiler.is_compiling():
            normed = _CpuRMSNorm.apply(wide, self.weight.to(wide.dtype), self.eps)
        else:
            normed = F.rms_norm(wide, wide.shape[-1:], self.weight.to(wide.dtype), self.eps)
        return normed.to(x.dtype)


class _CpuRMSNorm(torch.autograd.Function):
    """On a CPU, PyTorch fuses LayerNorm's backward pass but not RMSNorm's, so this borrows it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / len(gain) + eps).rsqrt()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, scale = ctx.saved_tensors
        dx, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, gain.shape, torch.zeros_like(scale), scale, gain, None, [True, True, False]
        )
        with torch.autocast("cpu", enabled=False):
            centring = scale * (grad @ gain)[..., None] / len(gain)  # LayerNorm subtracts this
        return dx.add_(centring), d_gain, None
