"""The output head fused with cross-entropy, a slice of tokens at a time.

The logits' gradient, softmax minus one-hot, is known as soon as the logits are. So each slice is
taken through the head and straight back, and its logits are dropped before the next one's exist.
A teacher's logits are made a slice at a time too, and its probabilities replace the one-hot.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.model.linears import linear

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**29}
_RANGE = 40  # of a row's log-sum-exp, either side of 0: about half of what bf16 can exponentiate

Score = Callable[[Tensor, Tensor], Tensor]
"""From logits and targets, a number for each row."""


class Lesson(NamedTuple):
    """A teacher's logits, as `hidden @ weight.T`. Its width and vocabulary padding may differ."""

    hidden: Tensor  # [batch, time, width]
    weight: Tensor  # [vocab, width]
    share: float  # of KL(teacher ‖ model) in the loss. The rest is cross-entropy


class HeadLoss(NamedTuple):
    total: Tensor  # differentiable, and summed over the targets
    each: Tensor  # every token's cross-entropy
    divergence: Tensor | None  # from the teacher, summed over the targets


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    compiled: bool = False,
    lesson: Lesson | None = None,
) -> HeadLoss:
    """The loss of the logits `hidden @ weight.T`. Targets of -100 are ignored."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    learning = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    score: Score = _losses
    if learning:
        score = partial(_losses_and_gradient_, _compiled() if compiled else _gradient_)
    with torch.autocast(device, enabled=False):
        total, each, divergence = _HeadLoss.apply(
            hidden.flatten(0, -2), weight, targets.flatten(), dtype, learning, score, lesson
        )
    return HeadLoss(total, each.view_as(targets), divergence)


def head_bytes(
    weight: Tensor, tokens: int, device: torch.device, dtype: torch.dtype, taught: bool
) -> int:
    """About the most that `head_loss` allocates."""
    wide = max(4, dtype.itemsize)
    logits = min(tokens, _rows_in_a_slice(len(weight), device.type, taught)) * len(weight)
    copies = 2 * dtype.itemsize + 4 * wide if taught else dtype.itemsize + 2 * wide
    cast = 0 if dtype == weight.dtype else dtype.itemsize
    gradient = 2 * wide if weight.requires_grad else 0
    return logits * copies + weight.numel() * (cast + gradient)


def _rows_in_a_slice(vocab_size: int, device: str, taught: bool) -> int:
    """The most tokens in a slice. Fewer with a teacher, which needs several float32 copies."""
    return max(128, _LOGITS_AT_ONCE.get(device, 2**24) // vocab_size // (4 if taught else 1))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        learning: bool,
        score: Score,
        lesson: Lesson | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        most = _rows_in_a_slice(len(weight), hidden.device.type, lesson is not None)
        slices = -(-len(hidden) // most)
        narrow, losses, d_hidden = weight.to(dtype), [], []
        # A few slices can be summed in bf16, inside the product.
        total = dtype if dtype == torch.bfloat16 and slices <= 8 else hidden.dtype
        head_learns = learning and weight.requires_grad
        d_weight = torch.zeros_like(weight, dtype=total) if head_learns else None
        if lesson is not None:
            score = taught = _Distillation(lesson, slices, len(weight), dtype)
        shortcut = learning and lesson is None and hidden.is_cpu and dtype == torch.bfloat16
        room = narrow.new_empty(-(-len(hidden) // slices), len(weight)) if learning else None
        for x, y in zip(hidden.to(dtype).chunk(slices), targets.chunk(slices), strict=True):
            out = None if room is None else room[: len(x)]
            logits = linear(x, narrow) if out is None else torch.mm(x, narrow.T, out=out)
            if shortcut:
                loss, scale = _unnormalised_(logits, y, x, narrow)
                d_hidden.append((logits @ narrow).mul_(scale))
                x = (x * scale).to(dtype)
            else:
                loss = score(logits, y)
                if learning:
                    d_hidden.append(logits @ narrow)
            losses.append(loss)
            if d_weight is not None:
                _add_product(d_weight, logits.T, x)
        if learning:
            ctx.save_for_backward(torch.cat(d_hidden), d_weight)
        each = torch.cat(losses)
        if lesson is None:
            ctx.mark_non_differentiable(each)
            return each.sum(), each, None
        divergence = torch.cat(taught.divergences).sum()
        ctx.mark_non_differentiable(each, divergence)
        return each.sum().lerp(divergence, lesson.share), each, divergence

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = (
            None if grad is None else grad.to(d_total.dtype, copy=True).mul_(d_total)
            for grad in ctx.saved_tensors
        )
        return d_hidden, d_weight, None, None, None, None, None


class _Distillation:
    """A `Score` for one slice after another, which overwrites the logits with their gradient.

    Only padding sets the two vocabularies apart. The teacher's distribution is over the tokens
    that both have, so a model's divergence from itself is zero.
    """

    def __init__(self, lesson: Lesson, slices: int, vocab_size: int, dtype: torch.dtype) -> None:
        self.hidden = iter(lesson.hidden.flatten(0, -2).to(dtype).chunk(slices))
        self.weight, self.share = lesson.weight[:vocab_size].to(dtype), lesson.share
        self.divergences: list[Tensor] = []

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        counted, target = targets >= 0, targets[:, None].clamp(min=0)
        wide, shared = torch.promote_types(logits.dtype, torch.float32), len(self.weight)
        log_q = logits.log_softmax(dim=1, dtype=wide)
        log_p = linear(next(self.hidden), self.weight).log_softmax(dim=1, dtype=wide)
        losses, p = -log_q.gather(1, target)[:, 0], log_p.exp()
        self.divergences.append(log_p.sub_(log_q[:, :shared]).mul_(p).sum(dim=1).where(counted, 0))
        grad = log_q.exp_().scatter_add_(1, target, p.new_full(target.shape, self.share - 1))
        grad[:, :shared].sub_(p, alpha=self.share)
        logits.copy_(grad.mul_(counted[:, None]))
        return losses.where(counted, 0)


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, targets, reduction="none")


def _losses_and_gradient_(gradient_: Score, logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. The logits are overwritten with their gradient."""
    # Not in the compiled part, where PyTorch 2.11 reads them after they are overwritten.
    wanted = logits.gather(1, targets[:, None].clamp(min=0))[:, 0]
    return (gradient_(logits, targets) - wanted).where(targets >= 0, 0)


def _gradient_(logits: Tensor, targets: Tensor) -> Tensor:
    """Overwrite the logits with their gradient, and give each row's log-sum-exp."""
    counted, target = targets[:, None] >= 0, targets[:, None].clamp(min=0)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would not
        lse = wide.logsumexp(dim=1)
        is_target = torch.arange(logits.size(1), device=logits.device) == target
        grad = (wide - lse[:, None]).exp() - is_target.int()
    else:
        log_p = wide.log_softmax(dim=1)
        lse = (wide.gather(1, target) - log_p.gather(1, target))[:, 0]
        grad = log_p.exp_().scatter_add_(1, target, log_p.new_full(target.shape, -1))
    logits.copy_(grad.mul_(counted))
    return lse


def _unnormalised_(
    logits: Tensor, targets: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and what to scale it by once the logits have become their gradient.

    A CPU pays for each pass over the logits, and bf16 has the range to do without their maximum.
    """
    counted, target = targets >= 0, (torch.arange(len(targets)), targets.clamp(min=0))
    wanted = logits[target].float()
    logits.exp_()[target] = 0
    others = logits.sum(dim=1)
    logits[target] = -others  # not p - 1, since bf16 rounds a p near 1 to 1
    lse = torch.logaddexp(others.float().log(), wanted)
    loss, scale = lse - wanted, lse.neg().exp()
    if (far := lse.abs() > _RANGE).any():
        again = x[far] @ weight.T
        loss[far] = _losses_and_gradient_(_gradient_, again, targets[far])
        logits[far], scale[far] = again, 1
    return loss.where(counted, 0), scale.where(counted, 0)[:, None]


@cache
def _compiled() -> Score:
    return torch.compile(_gradient_, dynamic=False)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        total += torch.mm(a, b, out_dtype=torch.float32)
    else:  # a float16 sum over many tokens can overflow, and no loss scale would cure that
        total += a.float() @ b.float() if a.dtype == torch.float16 else a @ b
