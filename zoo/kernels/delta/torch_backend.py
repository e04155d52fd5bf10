"""The `torch` back end: the rule by chunks, as one operator, so that no graph unrolls its loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from zoo.kernels.delta import chunks
from zoo.kernels.delta.call import Operands
from zoo.kernels.delta.chunks import Chunks, Saved


def scan(x: Operands) -> tuple[Tensor, Tensor]:
    x, (batch, length, heads, _), size = x.with_all_heads(), x.v.shape, _chunk_size(x)

    def cut(tokens: Tensor) -> Tensor:
        """`[N, B, H, C, width]`. Tokens of zeros neither decay the state nor write to it."""
        if length % size:
            tokens = F.pad(tokens, (0, 0, 0, 0, 0, -length % size))
        return tokens.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    # This makes its gradient dense: PyTorch traces wrong strides for softplus given any other.
    log_decay = x.log_decay.flatten().view(x.log_decay.shape)
    if x.starts is not None:
        log_decay = log_decay.masked_fill(x.starts[..., None, None], -math.inf)
    readers = torch.stack([cut(x.q * x.scale), cut(x.k)], dim=3)
    writers = readers[:, :, :, 1] * cut(x.beta[..., None]).to(x.k.dtype).contiguous()
    rows = (t.contiguous().flatten(1, 2) for t in (readers, writers, cut(x.v), cut(log_decay)))
    out, state, *_ = _forward([*rows, x.state.flatten(0, 1).contiguous()], length)
    out = out.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return out[:, :length], state.unflatten(0, (batch, heads))


def _chunk_size(x: Operands) -> int:
    """Longer chunks do more work in fewer steps. A power of 2."""
    return 32 if x.q.is_cpu else 64


@torch.library.custom_op("zoo::delta_rule", mutates_args=())
def _forward(x: list[Tensor], length: int) -> list[Tensor]:
    out, state, saved = chunks.forward(Chunks(*x))
    return [out, state, *saved]


@_forward.register_fake
def _(x: list[Tensor], length: int) -> list[Tensor]:
    out, state, saved = chunks.empty_results(Chunks(*x))
    return [out, state, *saved]


@register_flop_formula(torch.ops.zoo.delta_rule, get_raw=True)
def _flops(x: list[Tensor], length: int, **_: Any) -> int:
    """The rule's own three products with the state, whichever way it is cut into chunks."""
    return 3 * 2 * length * Chunks(*x).state.numel()


@torch.library.custom_op("zoo::delta_rule_backward", mutates_args=())
def _backward(x: list[Tensor], saved: list[Tensor], d_out: Tensor, d_last: Tensor) -> list[Tensor]:
    grads = chunks.backward(Chunks(*x), Saved(*saved), d_out.contiguous(), d_last)
    return [grad.contiguous() for grad in grads]  # compiled graphs trust the strides of the fakes


@_backward.register_fake
def _(x: list[Tensor], saved: list[Tensor], d_out: Tensor, d_last: Tensor) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in x]


def _save(ctx: Any, inputs: tuple[list[Tensor], int], output: list[Tensor]) -> None:
    _, _, *saved = output
    ctx.mark_non_differentiable(*saved)
    ctx.save_for_backward(*inputs[0], *saved)
    ctx.set_materialize_grads(False)  # or what is saved gets gradients of zeros


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[list[Tensor], None]:
    tensors, count = list(ctx.saved_tensors), len(Chunks._fields)
    x, (d_out, d_last, *_) = Chunks(*tensors[:count]), grads
    d_out = torch.zeros_like(x.values) if d_out is None else d_out
    d_last = torch.zeros_like(x.state) if d_last is None else d_last
    with torch.autocast("cuda" if x.values.is_cuda else "cpu", enabled=False):
        return _backward(list(x), tensors[count:], d_out, d_last), None


_forward.register_autograd(_differentiate, setup_context=_save)
