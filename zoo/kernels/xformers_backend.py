"""The `xformers` back end: its dense kernels, with documents and routing composed on top."""

import ctypes
import importlib
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.errors import brief
from zoo.kernels.call import Call, Operands, Step, Upstream
from zoo.kernels.composed import Composed
from zoo.kernels.dense import Mask, with_lse_gradient
from zoo.kernels.operators import attention_operator
from zoo.kernels.torch_top_blocks import top_blocks

__all__ = ["attend", "decline", "decode", "top_blocks"]

_INSTALL = "pip install 'attention-zoo[xformers]'"
_WIDEST_FLASH = 256


def decline(call: Call) -> str | None:
    if call.device.type != "cuda":
        return "it needs a CUDA GPU"
    if call.ranking:  # which is the `torch` back end's
        return None
    if call.gathered:
        return "it cannot gather single keys"
    if call.score_mod:
        return "its kernels cannot run a score_mod"
    if call.window is not None:
        return "this back end has no sliding window"
    if call.dtype == torch.float64:
        return "it has no float64 kernel"
    try:
        ops = _ops()
    except Exception as error:  # a wheel built for another PyTorch can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "xformers":
            return f"it is not installed ({_INSTALL})"
        return f"importing it raised {brief(error)}"
    if not hasattr(ops, "memory_efficient_attention_forward_requires_grad"):
        return f"this release has no attention operators, which 0.0.35 has ({_INSTALL})"

    widths = _widths(call.k_dim + call.shared_dim, call.v_dim, call.dtype)
    q, v = (torch.empty(1, 1, 1, width, dtype=call.dtype, device=call.device) for width in widths)
    fmha = ops.fmha
    inputs = fmha.Inputs(q, q, v, ops.LowerTriangularMask(), scale=1.0)
    for name in ("FwOp",) if call.decoding else ("FwOp", "BwOp"):
        flash, general = getattr(fmha.flash, name), getattr(fmha.cutlass, name)
        if not flash.supports(inputs) and (reasons := general.not_supported_reasons(inputs)):
            return f"its operators refuse the call: {'; '.join(reasons)}"
    return None


def attend(x: Operands) -> tuple[Tensor, Tensor]:
    v_dim = x.v.size(3)
    out, lse = _attend(x.padded(*_widths(x.q.size(3), v_dim, x.q.dtype)))
    return out[..., :v_dim], lse


def decode(x: Step) -> tuple[Tensor, Tensor]:
    """One dense call for each row, or for each head under routing. This waits for the device."""
    (batch, heads, _), v_dim = x.q.shape, x.v.size(3)
    out = x.q.new_zeros(batch, heads, v_dim)
    lse = x.q.new_full((batch, heads), -torch.inf, dtype=torch.float32)
    for row, readers, keys, kv_head in _readings(x):
        k, v = (cache[row, keys, kv_head][None] for cache in (x.k, x.v))
        if not k.size(1):
            continue
        if x.k_mix is not None and x.v_mix is not None:  # xformers needs whole keys and values
            k, v = x.k_mix[row, keys] @ k, x.v_mix[row, keys] @ v
        shared = None if x.k_shared is None else x.k_shared[row, keys][None]
        # The heads that share a key are its queries, so that no key is repeated.
        q = x.q[row, readers].unflatten(0, (k.size(2), -1)).transpose(0, 1)[None]
        piece = Operands(q, k, v, shared)
        piece = piece.padded(*_widths(q.size(3), v_dim, q.dtype))
        result, result_lse = _dense(piece.q, piece.k, piece.v, False, x.scale)
        out[row, readers] = result[0, ..., :v_dim].transpose(0, 1).flatten(0, 1)
        lse[row, readers] = result_lse[0].T.flatten()
    return out, lse


def _readings(x: Step) -> Iterator[tuple[int, slice, slice | list[int], slice]]:
    """Rows, each with query heads that read the same keys, those keys, and their key heads."""
    group = x.q.size(1) // x.k.size(2)
    spans = [(0, x.k.size(1))] * len(x.q) if x.span is None else x.span.tolist()
    for row, (first, end) in enumerate(spans):
        if x.chosen is None:
            yield row, slice(None), slice(first, end), slice(None)
            continue
        for head, starts in enumerate(x.chosen[row].tolist()):
            keys = [start + i for start in starts if start >= 0 for i in range(x.block_size)]
            kv_head = slice(head // group, head // group + 1)
            yield row, slice(head, head + 1), [*keys, *range(first, end)], kv_head


def _widths(qk_dim: int, v_dim: int, dtype: torch.dtype) -> tuple[int, int]:
    """Multiples of 8, and equal where that lets the flash operator run instead of the slow one."""
    qk_dim, v_dim = qk_dim + -qk_dim % 8, v_dim + -v_dim % 8
    wider = max(qk_dim, v_dim)
    return (wider, wider) if dtype != torch.float32 and wider <= _WIDEST_FLASH else (qk_dim, v_dim)


def _dense(q: Tensor, k: Tensor, v: Tensor, causal: Mask, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = _ops().memory_efficient_attention_forward_requires_grad(
        *_inputs(q, k, v, causal), scale=scale
    )
    return out, lse[..., : q.size(1)].transpose(1, 2)  # the general operator pads it


@with_lse_gradient
def _dense_backward(
    q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, causal: Mask, scale: float
) -> list[Tensor]:
    out, lse, d_out, _ = upstream
    dq, dk, dv = _ops().memory_efficient_attention_backward(
        d_out, out, lse.transpose(1, 2).contiguous(), *_inputs(q, k, v, causal), scale=scale
    )
    if k.size(2) < q.size(2):
        dk, dv = (grad.unflatten(2, (k.size(2), -1)).sum(dim=3) for grad in (dk, dv))
    return [dq, dk, dv]


def _inputs(q: Tensor, k: Tensor, v: Tensor, causal: Mask) -> tuple[Tensor, Tensor, Tensor, Any]:
    if (group := q.size(2) // k.size(2)) > 1:  # xformers' grouped layout has no backward pass
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    return q, k, v, _ops().LowerTriangularMask() if causal else None


@cache
def _ops() -> Any:
    _load_cuda_12_runtime()
    return importlib.import_module("xformers.ops")


def _load_cuda_12_runtime() -> None:
    """xformers links to libcudart.so.12, which a PyTorch built for CUDA 13 does not load."""
    for wheel in metadata.distributions(name="nvidia-cuda-runtime-cu12"):
        library = Path(str(wheel.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))
        if library.exists():
            ctypes.CDLL(str(library))  # privately, so that PyTorch keeps its own runtime
            return


_composed = Composed(_dense, _dense_backward)
_attend = attention_operator("xformers_attention", _composed.forward, _composed.backward)
