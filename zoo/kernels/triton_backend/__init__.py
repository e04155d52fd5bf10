"""The `triton` back end: dense, windowed and routed attention, forward, backward and decoding.

Read `tiles.py` and `sweep.py` for the helpers that every kernel uses, and then `forward.py`.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from zoo.kernels.build_tools import missing_for_triton
from zoo.kernels.call import Call, Operands
from zoo.kernels.operators import attention_operator, ranking_operator
from zoo.kernels.score_mods.operator import score_mod_operator
from zoo.kernels.triton_backend import backward, choice, decoding, forward, gathering
from zoo.kernels.triton_backend.launch import capability, forcing, padded_width, shared_memory
from zoo.kernels.triton_backend.tiles import INTERPRETED
from zoo.kernels.triton_backend.tilings import LONGEST_SHORTLIST, SMALLEST

__all__ = ["attend", "decline", "decode", "top_blocks", "tunings"]

_attend = attention_operator("triton_attention", forward.forward, backward.backward)
_attend_gathered = score_mod_operator("triton_gathered", gathering.forward, gathering.backward)
top_blocks = ranking_operator("triton_top_blocks", choice.top_blocks)
decode = decoding.decode

_FILLS_ANY_CARD = 2**20  # a batch so large that no row's keys are split


def attend(x: Operands) -> tuple[Tensor, Tensor]:
    return _attend(x) if x.named is None else _attend_gathered(x)


def tunings(call: Call) -> list[AbstractContextManager[None]]:
    """Contexts that make a small call launch, between them, every kernel that a large one could."""
    if call.decoding:  # its keys are split between programs, or they are not
        return [forcing(batch, tiling=0) for batch in (1, _FILLS_ANY_CARD)]
    if call.gathered:
        return [forcing(batch=1, tiling=0)]
    batches = backward.batch_for_each_split(call) if call.trains and not call.ranking else [1]
    tilings = range(1 if INTERPRETED else LONGEST_SHORTLIST)
    return [forcing(batch, tiling) for batch in batches for tiling in tilings]


def decline(call: Call) -> str | None:
    if call.score_mod:
        return "its kernels cannot run a score_mod"
    if call.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"it computes in bfloat16, float16 and float32, not in {call.dtype}"
    if INTERPRETED:
        wrong = call.dtype == torch.bfloat16
        return "Triton's interpreter computes bfloat16 wrongly" if wrong else None
    if call.device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
    if missing := missing_for_triton():
        return f"it needs {missing}, which is not installed"
    if (generation := capability(call.device)) < 80:
        return f"it needs an Ampere GPU (sm_80) or newer, not sm_{generation}"
    if _trains_routed(call) and torch.are_deterministic_algorithms_enabled():
        return "its routed backward pass adds in no fixed order, and determinism was asked for"
    if call.gathered and not call.decoding and torch.are_deterministic_algorithms_enabled():
        return "it adds gathered keys' gradients in no fixed order, and determinism was asked for"
    needed = least_shared_memory(call)
    available = shared_memory(call.device)
    if needed > available:
        return (
            f"{call.k_dim + call.shared_dim}-wide keys and {call.v_dim}-wide values need "
            f"{needed // 1024} KiB of shared memory, and this GPU has {available // 1024}"
        )
    return None


def least_shared_memory(call: Call) -> int:
    """Bytes that the smallest tiling needs at most: both sides' tiles, and room to transpose."""
    width = padded_width(call.k_dim, call.shared_dim, call.v_dim)
    if (call.ranking or _trains_routed(call)) and call.dtype != torch.float32:
        # Choosing blocks holds a query and a summary's three terms.
        width = max(width, 2 * padded_width(call.k_dim, call.shared_dim))
    return (SMALLEST.rows + SMALLEST.step) * width * call.dtype.itemsize + 12 * 1024


def _trains_routed(call: Call) -> bool:
    """A decoding step and a choice of blocks have no backward pass."""
    return call.routing is not None and not call.decoding and not call.ranking
