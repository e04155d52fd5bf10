"""Register passes that may run a `score_mod` as operators, for autograd and torch.compile.

An operator cannot take a function. So it takes the key to the function's recording, and a list of
`tensors`: first the `own` differentiable operands, and then those that the function uses.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Operands, Upstream
from zoo.kernels.operators import Forward, define, empty_results
from zoo.kernels.score_mods.recording import ONE_SCORE, Replay, record, recordings, register

Backward = Callable[[Operands, Upstream, Sequence[Tensor]], list[Tensor]]
"""Gives the gradients of q, k, v, any `k_shared`, and the given tensors of the `score_mod`."""

_OPERANDS = (
    "Tensor[] tensors, Tensor? positions, Tensor? chosen, Tensor? named, "
    "int own, int block_size, float scale, int window, str key"
)
_UPSTREAM = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool[] learn"


def score_mod_operator(name: str, forward: Forward, backward: Backward) -> Forward:
    """As `attention_operator`, for calls that may have a `score_mod` or `named` keys."""

    def run_forward(tensors: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
        with torch.autocast(tensors[0].device.type, enabled=False):
            out, lse = forward(_operands(tensors, *rest))
        return out.contiguous(), lse.contiguous()

    def run_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, learn: list[bool],
        tensors: list[Tensor], *rest: Any,
    ) -> list[Tensor]:  # fmt: skip
        with aten.with_autograd(), torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            tensors = [t.detach() for t in tensors]
            x, wanted = _operands(tensors, *rest), list(compress(tensors, learn))
            learning = [t.requires_grad_() for t in wanted[len(x.differentiable()) :]]
            grads = backward(x, Upstream(out, lse, d_out, d_lse), learning)
            return [grad.to(t.dtype).contiguous() for grad, t in zip(grads, wanted, strict=True)]

    def fake_forward(tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
        return empty_results(q=tensors[0], v=tensors[2])

    def fake_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, learn: list[bool],
        tensors: list[Tensor], *_: Any,
    ) -> list[Tensor]:  # fmt: skip
        return [t.new_empty(t.shape) for t in compress(tensors, learn)]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        tensors, positions, chosen, named, own, block_size, scale, window, key = inputs
        ctx.save_for_backward(*output, positions, chosen, named, *tensors)
        ctx.settings, ctx.kept_alive = (own, block_size, scale, window, key), recordings.get(key)
        ctx.learn = [True] * own + [t.requires_grad for t in tensors[own:]]
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, positions, chosen, named, *tensors = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        rest = positions, chosen, named, *ctx.settings
        grads = iter(backward_op(out, lse, d_out, d_lse, ctx.learn, tensors, *rest))
        return [next(grads) if learns else None for learns in ctx.learn], *[None] * len(rest)

    def attend(x: Operands) -> tuple[Tensor, Tensor]:
        # An operator's overhead would be a large part of a decoding step over named keys.
        if x.named is not None and not x.may_learn and not torch.compiler.is_compiling():
            return forward(x)
        own, (key, used, _kept_alive) = list(x.differentiable().values()), _recorded(x)
        settings = len(own), x.block_size, x.scale, x.window, key
        return forward_op([*own, *used], x.positions, x.chosen, x.named, *settings)

    forward_op = define(name, f"({_OPERANDS}) -> (Tensor, Tensor)", run_forward, fake_forward)
    backward_op = define(
        f"{name}_backward", f"({_UPSTREAM}, {_OPERANDS}) -> Tensor[]", run_backward, fake_backward
    )
    forward_op.register_autograd(differentiate, setup_context=save)
    return attend


def _recorded(x: Operands) -> tuple[str, list[Tensor], object]:
    """The key to any `score_mod`'s recording, the tensors that it uses, and what keeps it alive."""
    if x.score_mod is None:
        return "", [], None
    token = x.past if x.named is None else 0  # a valid index, for both the query and the key
    score = x.q.new_zeros(ONE_SCORE, dtype=torch.promote_types(x.q.dtype, torch.float32))
    indices = [torch.full_like(score, i, dtype=torch.long) for i in (0, 0, token, token)]
    operations, used = record(x.score_mod, score, *indices)
    if torch.compiler.is_compiling():
        from zoo.kernels.tracing import register_once

        return register_once(*operations), used, None
    key, recording = register(*operations)
    return key, used, recording


def _operands(
    tensors: list[Tensor], positions: Tensor | None, chosen: Tensor | None, named: Tensor | None,
    own: int, block_size: int, scale: float, window: int, key: str,
) -> Operands:  # fmt: skip
    q, k, v, *shared = tensors[:own]
    k_shared = shared[0] if shared else None
    score_mod = Replay(recordings[key], tensors[own:]) if key else None
    return Operands(
        q, k, v, k_shared, positions, chosen, block_size, scale, window, score_mod, named=named
    )
