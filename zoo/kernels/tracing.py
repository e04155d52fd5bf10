"""Functions that torch.compile calls while it traces, and whose results it keeps as constants.

The decorator imports the compiler, which takes a second. So import this only when compiling.
"""

from typing import Any

import torch

from zoo.kernels.call import Call, Routing
from zoo.kernels.delta import call as delta_call
from zoo.kernels.delta import selection as delta_selection
from zoo.kernels.score_mods.recording import Recording, register
from zoo.kernels.selection import Kernel, choose, choose_unchecked

_compiled_recordings: dict[str, Recording] = {}  # kept alive for the graphs that name them


@torch.compiler.assume_constant_result
def choose_once(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    *,
    sizes: list[int],
    rule: list[int],
    **options: Any,
) -> str:
    """`choose` for one call, from its fields: only plain constants can be passed here."""
    heads, kv_heads, k_dim, shared_dim, v_dim = sizes
    call = Call(device, dtype, heads, kv_heads, k_dim, shared_dim, v_dim, **options)
    call = call._replace(routing=Routing(*rule) if rule else None)
    if call.score_mod and device.type == "cuda":
        # Checking FlexAttention compiles it, which would wait for this compilation to end.
        return choose_unchecked(kernel, call)
    return choose(kernel, [call]).name


@torch.compiler.assume_constant_result
def choose_delta_once(kernel: Kernel, *fields: Any) -> str:
    """The same for the delta rule."""
    return delta_selection.choose(kernel, delta_call.Call(*fields)).name


@torch.compiler.assume_constant_result
def register_once(*recorded: Any) -> str:
    """The key to a recorded `score_mod`."""
    key, recording = register(*recorded)
    _compiled_recordings[key] = recording
    return key
