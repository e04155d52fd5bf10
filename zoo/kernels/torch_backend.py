"""The `torch` back end: attention from PyTorch's own operators, in memory linear in the length.

`attend` picks the fastest way for a call. Most start from a dense kernel: PyTorch's fused one
(`aten.py`), or matrix products on a CPU (`panels.py`). `bands.py` builds windows on that, and
`composed.py` documents and chosen blocks. Where a query reads much of its past, `masked.py` is
faster. Named keys and a `score_mod` have packages of their own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.kernels import aten, masked, panels, score_mods
from zoo.kernels.bands import Banded
from zoo.kernels.build_tools import missing_for_triton
from zoo.kernels.call import Call, Operands
from zoo.kernels.composed import Composed
from zoo.kernels.dense import Dense, DenseBackward
from zoo.kernels.gathering import passes
from zoo.kernels.operators import Forward, attention_operator
from zoo.kernels.score_mods.operator import score_mod_operator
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
_attend_gathered = score_mod_operator("torch_gathered", passes.forward, passes.backward)
_mask_blocks = attention_operator("masked_blocks", masked.blocks_forward, masked.blocks_backward)
_mask_keys = score_mod_operator("masked_keys", masked.named_forward, masked.named_backward)


def decline(call: Call) -> str | None:
    if call.gathered:  # which takes no fused kernel
        return None
    if call.device.type not in ("cpu", "cuda"):
        return f"it runs on CPUs and CUDA GPUs, not on {call.device.type}"
    if call.device.type == "cuda" and call.dtype == torch.float64:
        return "it has no fused float64 kernel on a GPU"
    panels_serve = call.device.type == "cpu" and call.dtype != torch.float64
    if not (aten.HAS_FUSED[call.device.type] or panels_serve or call.decoding):
        return "this release of PyTorch lacks the fused operator that it calls"
    flex = call.device.type == "cuda" and call.score_mod and not call.decoding
    if flex and (missing := missing_for_triton()):
        return f"it compiles a score_mod, and that needs {missing}, which is not installed"
    return None


def attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    qk_dim, v_dim = x.q.size(3), x.v.size(3)
    if x.q.is_cpu and _masking_is_faster(x):
        mask = _mask_blocks if x.named is None else _mask_keys
        x = x.padded(qk_dim, v_dim)
        return mask(x) if x.q.dtype == torch.float32 or _fast_bf16(x) else _in_float32(mask, x)
    if x.named is not None:
        return _attend_gathered(x)
    if x.score_mod is not None:
        return score_mods.attend(x)
    if x.q.is_cpu and _float32_is_faster(x):
        return _in_float32(attend, x)
    if x.q.is_cpu and (_panels_are_faster(x) or not aten.HAS_FUSED["cpu"]):
        x = x.padded(qk_dim, v_dim)
        if x.q.dtype == torch.float16:  # whose range is too small for a panel's sums
            return _in_float32(_attend_in_panels, x)
        return _attend_in_panels(x)
    if x.q.is_cpu:  # the CPU's kernel needs equal widths, and the GPU's need multiples of 8
        x = x.padded(max(qk_dim, v_dim), max(qk_dim, v_dim))
    else:
        x = x.padded(qk_dim + -qk_dim % 8, v_dim + -v_dim % 8)
    out, lse = (_attend_whole(x), None) if x.plain and not x.needs_lse else _attend_fused(x)
    return out[..., :v_dim], lse


def _in_float32(
    attend: Callable[[Operands], tuple[Tensor, Tensor | None]], x: Operands
) -> tuple[Tensor, Tensor | None]:
    wide: dict[str, Any] = {name: t.float() for name, t in x.differentiable().items()}
    out, lse = attend(x._replace(**wide))
    return out.to(x.q.dtype), lse


def _fast_bf16(x: Operands) -> bool:
    return x.q.dtype == torch.bfloat16 and aten.FAST_BF16


def _masking_is_faster(x: Operands) -> bool:
    """Whether scoring every key costs less than gathering the chosen ones.

    Costs are for one query and head, and their unit is a key that is scored in a large panel.
    """
    if x.score_mod is not None or x.q.dtype == torch.float64:
        return False
    queries, keys = x.q.size(1), x.k.size(1)
    masking = keys - min(queries, keys) // 2
    if keys < 1024 and not _fast_bf16(x):  # small float32 panels do not get oneDNN
        masking *= 2
    if x.named is not None:
        shared = x.q.size(2) >= 8 * x.k.size(2)  # so many heads gather at little cost to each
        per_key = 4 if not _fast_bf16(x) else 3 if shared else 6
        return queries >= 64 and masking + 192 <= x.named.size(2) * per_key
    if x.chosen is None or not x.chosen.size(3):
        return False
    per_block = 165 + x.block_size * 2 // 3 if _fast_bf16(x) else 80 + x.block_size * 4 // 5
    return queries >= min(keys, 64) and masking <= (x.chosen.size(3) + 1) * per_block


def _float32_is_faster(x: Operands) -> bool:
    """Half precision's fixed cost for each product is more than small ones save."""
    small = 0 < x.block_size < 64 or (0 < x.window < 256 and not _panels_are_faster(x))
    return small and x.q.dtype.itemsize < 4


def _panels_are_faster(x: Operands) -> bool:
    if _fast_bf16(x) and aten.HAS_AMX:  # the fused backward pass is slow on short runs of keys
        run = x.window or x.block_size * 4 or x.k.size(1)
        return x.may_learn and (run <= 1024 or x.q.size(3) != x.v.size(3))
    if x.q.dtype != torch.float32:
        return _fast_bf16(x)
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
