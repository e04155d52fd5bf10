"""Register the passes over gathered keys as operators, which autograd and torch.compile accept."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Operands, Upstream
from zoo.kernels.operators import Forward, empty_results
from zoo.kernels.score_mods.cpu import recorded
from zoo.kernels.score_mods.recording import recordings

Backward = Callable[[Operands, Upstream, Sequence[Tensor]], list[Tensor]]
"""Gives the gradients of q, k, v, any `k_shared`, and the given tensors of the `score_mod`."""


def gathering_operator(name: str, forward: Forward, backward: Backward) -> Forward:
    """Define `zoo::NAME` and `zoo::NAME_backward`, and return the differentiable `forward`.

    Their `tensors` are the differentiable operands, and then those that a `score_mod` uses.
    """

    @torch.library.custom_op(f"zoo::{name}", mutates_args=())
    def forward_op(
        tensors: list[Tensor], index: Tensor, own: int, scale: float, key: str
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(index.device.type, enabled=False):
            out, lse = forward(_operands(tensors, index, own, scale, key))
        return out.contiguous(), lse.contiguous()

    @torch.library.custom_op(f"zoo::{name}_backward", mutates_args=())
    def backward_op(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, learn: list[bool],
        tensors: list[Tensor], index: Tensor, own: int, scale: float, key: str,
    ) -> list[Tensor]:  # fmt: skip
        with (
            aten.with_autograd(),
            torch.no_grad(),
            torch.autocast(index.device.type, enabled=False),
        ):
            tensors = [t.detach() for t in tensors]
            learning = [t.requires_grad_() for t in compress(tensors[own:], learn[own:])]
            x = _operands(tensors, index, own, scale, key)
            grads = backward(x, Upstream(out, lse, d_out, d_lse), learning)
            like = compress(tensors, learn)
            return [grad.to(t.dtype).contiguous() for grad, t in zip(grads, like, strict=True)]

    def fake_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, learn: list[bool],
        tensors: list[Tensor], *_: Any,
    ) -> list[Tensor]:  # fmt: skip
        return [t.new_empty(t.shape) for t in compress(tensors, learn)]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        tensors, index, own, scale, key = inputs
        ctx.save_for_backward(*output, index, *tensors)
        ctx.settings, ctx.kept_alive = (own, scale, key), recordings.get(key)
        ctx.learn = [True] * own + [t.requires_grad for t in tensors[own:]]
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, index, *tensors = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        grads = iter(backward_op(out, lse, d_out, d_lse, ctx.learn, tensors, index, *ctx.settings))
        return [next(grads) if learns else None for learns in ctx.learn], *[None] * 4

    def attend(x: Operands) -> tuple[Tensor, Tensor]:
        # An operator's overhead would be a large part of a decoding step.
        if not x.may_learn and not torch.compiler.is_compiling():
            return forward(x)
        own = list(x.differentiable().values())
        if x.score_mod is None:
            return forward_op(own, x.named, len(own), x.scale, "")
        key, used, _kept_alive = recorded(x, token=0)
        return forward_op([*own, *used], x.named, len(own), x.scale, key)

    forward_op.register_fake(lambda tensors, *_: empty_results(tensors[0], tensors[2]))
    backward_op.register_fake(fake_backward)
    forward_op.register_autograd(differentiate, setup_context=save)
    return attend


def _operands(tensors: list[Tensor], index: Tensor, own: int, scale: float, key: str) -> Operands:
    def score_mod(*arguments: Tensor) -> Tensor:
        return recordings[key].replay(*arguments, *tensors[own:])

    q, k, v, *shared = tensors[:own]
    x = Operands(q, k, v, shared[0] if shared else None, scale=scale, named=index)
    return x._replace(score_mod=score_mod) if key else x
