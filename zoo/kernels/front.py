"""The front door: check a call, pick its back end, route, attend."""

import operator

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.kernels.backends import run, run_step
from zoo.kernels.call import Call, Operands, Routing, Step
from zoo.kernels.selection import Kernel, choose


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    k_shared: Tensor | None = None,
    positions: Tensor | None = None,
    routing: Routing | None = None,
    kernel: Kernel = "auto",
) -> Tensor:
    """Causal softmax attention, in memory linear in the length.

    Args:
        q: `[batch, queries, heads, width]`. With more keys than queries, these are the last tokens.
        k: `[batch, keys, kv_heads, width]`. Consecutive query heads share a key head.
        v: `[batch, keys, kv_heads, v_width]`.
        scale: What the scores are multiplied by.
        k_shared: `[batch, keys, 1, shared_width]`: the last columns of every head's key.
            `k` then holds only the columns before them.
        positions: `[batch, keys]`, counting up from 0 in each document. No query reads another
            document.
        routing: MoBA's rule, or None to read all earlier keys.
        kernel: `auto`, a back end's name, or a list of names in order of preference.

    Returns:
        `[batch, queries, heads, v_width]`.
    """
    device = q.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        k_shared = None if k_shared is None else k_shared.to(dtype)
    call = describe(q, k, v, k_shared, positions, routing)
    if positions is not None:
        # A document cannot start before its row does, so no kernel can read out of bounds.
        positions = positions.clamp(min=0).minimum(torch.arange(k.size(1), device=q.device)).int()

    if torch.compiler.is_compiling():
        from zoo.kernels.tracing import choose_once

        # Sizes may be symbols here. Widths are pinned; the length must not be.
        sizes = [operator.index(size) for size in call[2:7]]
        rule = None if routing is None else (routing.block_size, routing.top_k)
        name = choose_once(kernel, q.device, q.dtype, sizes, call.documents, rule)
    else:
        name = choose(kernel, [call], batch=q.size(0), length=k.size(1)).name

    with torch.autocast(device, enabled=False):
        return run(name, Operands(q, k, v, k_shared, positions, None, 0, scale), routing)


def decode(x: Step, kernel: Kernel = "auto") -> tuple[Tensor, Tensor]:
    """One query per row over a cache: the output, and the log-sum-exp that merges outputs."""
    device = x.q.device.type
    if not torch.is_autocast_enabled(device):
        return run_step(choose(kernel, [x.call()]).name, x)
    dtype = torch.get_autocast_dtype(device)
    cast = (t.to(dtype) if isinstance(t, Tensor) and t.is_floating_point() else t for t in x)
    with torch.autocast(device, enabled=False):
        return decode(Step._make(cast), kernel)


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_shared: Tensor | None,
    positions: Tensor | None,
    routing: Routing | None,
) -> Call:
    """The `Call` that these tensors make, or an error if they do not fit together."""
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ZooError("q, k and v must each be [batch, time, heads, width].")
    batch, length, kv_heads, k_dim = k.shape
    shared_dim = 0 if k_shared is None else k_shared.size(-1)
    if v.shape[:3] != k.shape[:3] or q.size(0) != batch or not 0 < q.size(1) <= length:
        raise ZooError(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit: k and v need "
            "the same batch, time and heads, and q that batch and from 1 to that many tokens."
        )
    if q.size(2) % kv_heads:
        raise ZooError(f"{kv_heads} key heads do not divide {q.size(2)} query heads.")
    if k_shared is not None and k_shared.shape != (batch, length, 1, shared_dim):
        raise ZooError(
            f"k_shared must be [{batch}, {length}, 1, width], not {list(k_shared.shape)}."
        )
    if q.size(3) != k_dim + shared_dim:
        raise ZooError(f"Queries are {q.size(3)} wide, but keys are {k_dim + shared_dim}.")
    if positions is not None and positions.shape != (batch, length):
        raise ZooError(f"positions must be [{batch}, {length}], not {list(positions.shape)}.")
    if q.device.type != "meta" and any(
        x is not None and (x.dtype != q.dtype or x.device != q.device) for x in (k, v, k_shared)
    ):
        raise ZooError("Queries, keys and values must have the same dtype and device.")
    sizes = q.size(2), kv_heads, k_dim, shared_dim, v.size(3)
    return Call(q.device, q.dtype, *sizes, positions is not None, routing)
