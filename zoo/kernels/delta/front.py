"""The delta rule's public function: validate a call, pick its back end, and run it."""

import operator

import torch
from torch import Tensor

from zoo.kernels.delta import fla_backend, reference, torch_backend
from zoo.kernels.delta.call import Call, Operands, check
from zoo.kernels.delta.selection import choose
from zoo.kernels.selection import Kernel

_SCANS = {"fla": fla_backend.scan, "torch": torch_backend.scan, "reference": reference.scan}


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float,
    state: Tensor | None = None,
    starts: Tensor | None = None,
    kernel: Kernel = "auto",
) -> tuple[Tensor, Tensor]:
    """At each token, `S ← αS`, then `S ← S + β k (v − Sᵀk)ᵀ`, and the output is `scale · Sᵀq`.

    Args:
        q: `[batch, time, key_heads, width]`. A key head serves consecutive value heads.
        k: The same. The rule is stable while `β |k|²` is at most 2.
        v: `[batch, time, heads, v_width]`.
        log_decay: `log α`, at most 0: `[batch, time, heads]`, or with a last axis of 1, or of
            `width` for a decay of each row of `S`.
        beta: `[batch, time, heads]`.
        scale: What the outputs are multiplied by.
        state: `[batch, heads, width, v_width]`: `S` before the first token. Default: zero.
        starts: `[batch or 1, time]`, true at a document's first token, before which `S` is zeroed.
        kernel: `auto`, `fla`, `torch` or `reference`. Any other setting of `attention`'s is
            taken too: the first name of a list decides, and a softmax kernel's means `auto`.

    Returns:
        `[batch, time, heads, v_width]`, and `S` after the last token, in float32 or wider.
    """
    device = q.device.type
    if not q.is_meta and torch.is_autocast_enabled(device):  # the meta device has no autocast
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
        with torch.autocast(device, enabled=False):
            return delta_rule(
                q, k, v, log_decay, beta, scale=scale, state=state, starts=starts, kernel=kernel
            )
    check(q, k, v, log_decay, beta, state, starts)
    wide = torch.promote_types(q.dtype, torch.float32)
    if state is None:
        state = q.new_zeros(len(q), v.size(2), k.size(3), v.size(3), dtype=wide)
    if starts is not None:
        starts = starts.expand(len(q), -1)
    if log_decay.dim() == 3:
        log_decay = log_decay[..., None]
    x = Operands(q, k, v, log_decay.to(wide), beta.to(wide), state.to(wide), starts, scale)
    if q.size(1) == 0:
        return v.clone(), x.state
    # A decoding step has nothing to chunk, and must never stop for a back end's check.
    name = "reference" if q.size(1) == 1 else _backend_for(kernel, x.call())
    return _SCANS[name](x)


def _backend_for(kernel: Kernel, call: Call) -> str:
    if not torch.compiler.is_compiling():
        return choose(kernel, call).name
    from zoo.kernels.tracing import choose_delta_once

    # The compiler may hold these as symbols, and the choice needs their values.
    sizes = [operator.index(n) for n in (call.heads, call.key_heads, call.k_dim, call.v_dim)]
    by_column = True if call.by_column else False  # noqa: SIM210 (`bool` would keep the symbol)
    return choose_delta_once(kernel, call.device, call.dtype, *sizes, by_column, call.documents)
