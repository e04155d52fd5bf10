"""What this CPU is fast at, and the private PyTorch operators that the kernels call.

Only private operators give fused attention's log-sum-exp, or oneDNN's float32 matrix product.
A release of PyTorch that lacks one costs speed: the flags below send the work another way.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.call import Upstream
from zoo.kernels.dense import Mask, with_lse_gradient

aten = torch.ops.aten
_CPU = torch.cpu.get_capabilities()


def _has_both_passes(name: str) -> bool:
    return hasattr(aten, name) and hasattr(aten, f"{name}_backward")


HAS_FUSED = {
    "cpu": _has_both_passes("_scaled_dot_product_flash_attention_for_cpu"),
    "cuda": _has_both_passes("_scaled_dot_product_efficient_attention"),
}
# Without these instructions bf16 is emulated, and far slower than float32.
FAST_BF16 = torch.backends.mkldnn.is_available() and _CPU.get("avx512_bf16", False)
# Intel's matrix units. The fused kernel has a path for them, but only in its forward pass.
HAS_AMX = FAST_BF16 and _CPU.get("amx_tile", False)
# In practice, AMD's Zen 4 and later. There oneDNN's float32 products are twice as fast as MKL's.
ONEDNN_LEADS = FAST_BF16 and not HAS_AMX and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# MKL multiplies matrices of a few rows fast only on Intel's processors.
MKL_AT_HOME = "Intel" in _CPU.get("cpu_name", "")


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    """PyTorch's fused attention as a `Dense` kernel."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # PyTorch puts heads before time
    causal, bias = mask is True, _bias(mask, q)
    if q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=bias, scale=scale
        )
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            q, ungrouped(k, q), ungrouped(v, q), bias, True, 0.0, causal, scale=scale
        )
    return out.transpose(1, 2), lse[..., : q.size(2)].transpose(1, 2)


@with_lse_gradient
def dense_backward(
    q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, mask: Mask, scale: float
) -> list[Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, d_out, _ = upstream.map(lambda x: x.transpose(1, 2))
    causal, bias = mask is True, _bias(mask, q)
    if q.is_cpu:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            d_out, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    else:
        lse = F.pad(lse, (0, -lse.size(2) % 32), value=torch.inf).contiguous()  # as forward pads it
        no_seed, wanted = torch.zeros((), dtype=torch.int64), [True, True, True, False]
        inputs = q, ungrouped(k, q), ungrouped(v, q), bias
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            d_out, *inputs, out, lse, no_seed, no_seed, 0.0, wanted, causal, scale=scale
        )
        if k.size(1) < q.size(1):
            dk, dv = (x.unflatten(1, (k.size(1), -1)).sum(dim=2) for x in (dk, dv))
    return [dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)]


def _bias(mask: Mask, q: Tensor) -> Tensor | None:
    """An additive mask for each row and head of `q`, which has heads before time."""
    if isinstance(mask, bool):
        return None
    if not q.is_cpu:  # each of its rows must start on a multiple of 16
        mask = F.pad(mask, (0, -mask.size(2) % 16))[..., : mask.size(2)]
    return mask[:, None].expand(len(q), q.size(1), -1, -1)


def ungrouped(heads: Tensor, q: Tensor) -> Tensor:
    """One key or value head for each query head, with heads before time."""
    return heads[:, :, None].expand(-1, -1, q.size(1) // heads.size(1), -1, -1).flatten(1, 2)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without gradients. The weight may be transposed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside an operator, autograd is switched off in a way that `enable_grad` does not undo."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluded(keys.AutogradFunctionality, False), excluded(keys.ADInplaceOrView, False):
        yield


def softmax_backward_(grad: Tensor, weights: Tensor) -> None:
    """Turn the gradient of a softmax over the last axis into that of its scores, in one pass."""
    if hasattr(torch, "_softmax_backward_data"):
        torch._softmax_backward_data(grad, weights, -1, grad.dtype, grad_input=grad)
    else:
        grad.sub_((grad * weights).sum(dim=-1, keepdim=True)).mul_(weights)
