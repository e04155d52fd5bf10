"""The `torch` back end: PyTorch's own operators, kept off any path that is quadratic in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.kernels import aten, panels, score_mods
from zoo.kernels.bands import Banded
from zoo.kernels.build_tools import missing_for_triton
from zoo.kernels.call import Call, Operands
from zoo.kernels.composed import Composed
from zoo.kernels.dense import Dense, DenseBackward
from zoo.kernels.gathering import passes
from zoo.kernels.gathering.operator import gathering_operator
from zoo.kernels.operators import Forward, attention_operator
from zoo.kernels.torch_decode import decode
from zoo.kernels.torch_top_blocks import top_blocks

__all__ = ["attend", "decline", "decode", "top_blocks"]

_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def _operator(name: str, dense: Dense, dense_backward: DenseBackward) -> Forward:
    """Attention with any documents, window, chosen blocks and past keys, from one dense kernel."""
    banded, composed = Banded(dense, dense_backward), Composed(dense, dense_backward)
    return attention_operator(
        name,
        lambda x: (banded if x.window else composed).forward(x),
        lambda x, upstream: (banded if x.window else composed).backward(x, upstream),
    )


_attend_fused = _operator("torch_attention", aten.dense, aten.dense_backward)
_attend_in_panels = _operator("panel_attention", panels.dense, panels.dense_backward)
_attend_gathered = gathering_operator("torch_gathered", passes.forward, passes.backward)


def decline(call: Call) -> str | None:
    if call.gathered:  # which takes no fused kernel
        return None
    if call.device.type not in ("cpu", "cuda"):
        return f"it runs on CPUs and CUDA GPUs, not on {call.device.type}"
    if call.device.type == "cuda" and call.dtype == torch.float64:
        return "it has no fused float64 kernel on a GPU"
    flex = call.device.type == "cuda" and call.score_mod and not call.decoding
    if flex and (missing := missing_for_triton()):
        return f"it compiles a score_mod, and that needs {missing}, which is not installed"
    return None


def attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    if x.named is not None:
        return _attend_gathered(x)
    if x.score_mod is not None:
        return score_mods.attend(x)
    if x.q.is_cpu and _masking_is_faster(x):
        x = _routing_as_columns(x)
    qk_dim, v_dim = x.q.size(3), x.v.size(3)
    if x.q.is_cpu and _float32_is_faster(x):
        wide: dict[str, Any] = {name: t.float() for name, t in x.differentiable().items()}
        out, lse = attend(x._replace(**wide))
        return out.to(x.q.dtype), lse
    if x.q.is_cpu and _panels_are_faster(x):
        return _attend_in_panels(x.padded(qk_dim, v_dim))
    if x.q.is_cpu:  # the CPU's kernel needs equal widths, and the GPU's need multiples of 8
        x = x.padded(max(qk_dim, v_dim), max(qk_dim, v_dim))
    else:
        x = x.padded(qk_dim + -qk_dim % 8, v_dim + -v_dim % 8)
    out, lse = (_attend_whole(x), None) if x.plain and not x.needs_lse else _attend_fused(x)
    return out[..., :v_dim], lse


def _masking_is_faster(x: Operands) -> bool:
    """In a short sequence, gathering the chosen blocks costs more than scoring all of them."""
    if x.chosen is None or not x.chosen.size(3) or not x._replace(chosen=None).plain:
        return False
    per_block = 256 if x.q.dtype == torch.bfloat16 and aten.ONEDNN_LEADS else 64
    longest = min(1024, 128 * x.block_size, per_block * (x.chosen.size(3) + 1))
    return x.k.size(1) <= longest and x.q.dtype != torch.float16


def _routing_as_columns(x: Operands) -> Operands:
    """Plain attention with the same result, through one more column for each block.

    A key has 1 in its block's column. A query has 0 in those of the blocks that it reads, and
    elsewhere a number so low that their keys get no weight at all.
    """
    assert x.chosen is not None
    (batch, length, heads, _), size = x.q.shape, x.block_size
    # No division of the tokens' indices, for which Inductor drops the last, partial block.
    token, starts = torch.arange(length)[:, None, None], torch.arange(0, length, size)
    marks = (token >= starts) & (token < starts + size)
    barred = x.q.new_full((batch, length, heads, len(starts) + 1), -1e30 / x.scale)
    barred = barred.scatter(-1, x.chosen.long() // size + 1, 0)[..., 1:]  # -1 has a spare column
    barred = barred.masked_fill(marks, 0)
    marks = marks.to(x.k.dtype)
    k = torch.cat([x.joined_keys(), marks.expand(batch, -1, x.k.size(2), -1)], dim=-1)
    q = torch.cat([x.q, barred], dim=-1)
    return x._replace(q=q, k=k, k_shared=None, chosen=None, block_size=0)


def _float32_is_faster(x: Operands) -> bool:
    """Half precision's fixed cost for each product is more than small ones save."""
    small = 0 < x.block_size < 64 or (0 < x.window < 256 and not _panels_are_faster(x))
    return small and x.q.dtype.itemsize < 4


def _panels_are_faster(x: Operands) -> bool:
    if x.q.dtype == torch.bfloat16:
        return aten.ONEDNN_LEADS
    if x.q.dtype != torch.float32:
        return False
    if x.window:
        return aten.ONEDNN_LEADS and x.window >= 512
    if aten.ONEDNN_LEADS and x.k.size(1) >= 1024:
        return x.positions is None and (x.chosen is None or x.block_size >= 512)
    # With MKL they win only where the fused kernel computes most of the masked half.
    return x.chosen is None and 256 <= x.k.size(1) < 768


def _attend_whole(x: Operands) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
    if q.is_cuda and not _flash_serves(q, v):  # the kernel that remains has no grouped heads
        k, v = aten.ungrouped(k, q), aten.ungrouped(v, q)
    with sdpa_kernel(_FUSED):
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=x.scale, enable_gqa=k.size(1) < q.size(1)
        )
    return out.transpose(1, 2)


def _flash_serves(q: Tensor, v: Tensor) -> bool:
    recent = torch.cuda.get_device_properties(q.device).major >= 8
    return recent and q.dtype != torch.float32 and q.size(3) == v.size(3) <= 256
