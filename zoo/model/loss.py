"""The output head fused with cross-entropy, a slice of tokens at a time.

The logits' gradient, softmax minus one-hot, is known as soon as the logits are. So each slice is
taken through the head and straight back, and its logits are dropped before the next one's exist.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**29}


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """The differentiable sum of the losses, and each token's. Negative targets cost nothing."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    learning = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    score = _compiled_score() if compiled and learning else _score
    with torch.autocast(device, enabled=False):
        total, each = _HeadLoss.apply(
            hidden.flatten(0, -2), weight, targets.flatten(), dtype, learning, score
        )
    return total, each.view_as(targets)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        learning: bool,
        score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        most = max(128, _LOGITS_AT_ONCE.get(hidden.device.type, 2**24) // len(weight))
        slices = -(-len(hidden) // most)
        narrow, losses, d_hidden, d_weight = weight.to(dtype), [], [], None
        for x, y in zip(hidden.to(dtype).chunk(slices), targets.chunk(slices), strict=True):
            loss, d_logits = score(x @ narrow.T, y)
            losses.append(loss)
            if learning:
                d_hidden.append(d_logits @ narrow)
                share = _wide_product(d_logits.T, x)
                d_weight = share.to(loss.dtype) if d_weight is None else d_weight.add_(share)
        if learning:
            ctx.save_for_backward(torch.cat(d_hidden), d_weight)
        each = torch.cat(losses)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden.to(d_total.dtype) * d_total, d_weight * d_total, None, None, None, None


def _score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient with respect to the logits."""
    counted, target = targets[:, None] >= 0, targets[:, None].clamp(min=0)
    log_p = logits.log_softmax(dim=1, dtype=torch.promote_types(logits.dtype, torch.float32))
    loss = -log_p.gather(1, target).where(counted, 0)[:, 0]
    if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would not
        d_logits = (
            log_p.exp() - (torch.arange(logits.size(1), device=logits.device) == target).int()
        )
    else:
        d_logits = log_p.exp_().scatter_add_(1, target, log_p.new_full(target.shape, -1))
    return loss, d_logits.mul_(counted).to(logits.dtype)


@cache
def _compiled_score() -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(_score, dynamic=False)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A sum over thousands of tokens can overflow float16, and no loss scale would cure that."""
    if a.dtype == torch.float16:
        return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()
    return a @ b
