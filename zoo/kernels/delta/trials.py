"""Compare a back end of the delta rule with the reference, on random tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.delta import fla_backend, reference, torch_backend
from zoo.kernels.delta.call import Call, Operands
from zoo.kernels.trials import excess_error


def sample(call: Call, batch: int, length: int, seed: int = 0) -> Operands:
    """Random operands, whose decays forget within a token, or only after hundreds."""
    generator = torch.Generator(call.device).manual_seed(seed)
    wide = torch.promote_types(call.dtype, torch.float32)

    def normal(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator, device=call.device, dtype=wide)

    q, k = (F.normalize(normal(length, call.key_heads, call.k_dim), dim=-1) for _ in range(2))
    v, columns = normal(length, call.heads, call.v_dim), call.k_dim if call.by_column else 1
    rates = 2 * normal(1, call.heads, columns) + normal(length, call.heads, columns) - 3
    return Operands(
        *(q.to(call.dtype), k.to(call.dtype), v.to(call.dtype)),
        log_decay=-rates.exp(),
        beta=normal(length, call.heads).sigmoid(),
        state=normal(call.heads, call.k_dim, call.v_dim),
        starts=normal(length) > 2.2 if call.documents else None,  # one token in 70
        scale=0.7,
    )


def both_passes(
    scan: Callable[[Operands], tuple[Tensor, Tensor]], x: Operands, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The results and their gradients by name, computed in `dtype` if one is given."""
    leaves: dict[str, Any] = {
        key: t.detach().to(dtype or t.dtype).requires_grad_()
        for key, t in x.differentiable().items()
    }
    out, state = scan(x._replace(**leaves))
    generator = torch.Generator(out.device).manual_seed(0)
    upstream = [
        torch.randn(t.shape, generator=generator, device=t.device).to(x.v.dtype).to(t.dtype)
        for t in (out, state)
    ]
    grads = torch.autograd.grad((out, state), list(leaves.values()), upstream)
    results = {"output": out.detach(), "last state": state.detach()}
    return results | {f"gradient of {key}": g for key, g in zip(leaves, grads, strict=True)}


def check_fla(call: Call) -> str | None:
    """How `fla` differs from the recurrence in float64, or None if it does not.

    It may err a few times as much as `torch`, whose products also take the call's dtype.
    """
    x = sample(call, 2, 150)  # with all the heads: fla compiles and tunes for their number
    ours, plain = both_passes(fla_backend.scan, x), both_passes(torch_backend.scan, x)
    for what, truth in both_passes(reference.scan, x, torch.float64).items():
        if fault := excess_error(what, ours[what], plain[what], truth, call.dtype):
            return fault
    return None
