"""Register a back end's passes as PyTorch operators, which autograd and torch.compile accept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.call import Operands, Routing

Forward = Callable[[Operands], tuple[Tensor, Tensor]]
"""Gives the output `[B, T, H, v_dim]` and the scaled scores' natural log-sum-exp `[B, T, H]`."""

Backward = Callable[[Operands, Tensor, Tensor, Tensor], list[Tensor]]
"""From `(x, out, lse, d_out)`, gives the gradients of q, k, v and any `k_shared`."""

Chooser = Callable[[Operands, Routing], Tensor]

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor? k_shared, Tensor? positions, Tensor? chosen, "
    "int block_size, float scale"
)


def attention_operator(
    name: str, forward: Forward, backward: Backward
) -> Callable[[Operands], Tensor]:
    """Define `zoo::NAME` and `zoo::NAME_backward`, and return a back end's `attend`."""

    # Outputs are made contiguous because compiled graphs trust the strides of the fakes.
    def run_forward(*operands: Any) -> tuple[Tensor, Tensor]:
        out, lse = forward(Operands(*operands))
        return out.contiguous(), lse.contiguous()

    def run_backward(out: Tensor, lse: Tensor, d_out: Tensor, *operands: Any) -> list[Tensor]:
        return [grad.contiguous() for grad in backward(Operands(*operands), out, lse, d_out)]

    def fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
        return q.new_empty(*q.shape[:3], v.size(3)), lse

    def fake_backward(out: Tensor, lse: Tensor, d_out: Tensor, *operands: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in operands[:4] if x is not None]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:6])
        ctx.numbers = inputs[6:]
        ctx.mark_non_differentiable(output[1])

    def differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        grads = backward_op(out, lse, d_out, *tensors, *ctx.numbers)
        return *grads, *[None] * (len(Operands._fields) - len(grads))

    forward_op = _define(name, f"({_OPERANDS}) -> (Tensor, Tensor)", run_forward, fake_forward)
    backward_op = _define(
        f"{name}_backward",
        f"(Tensor out, Tensor lse, Tensor d_out, {_OPERANDS}) -> Tensor[]",
        run_backward,
        fake_backward,
    )
    forward_op.register_autograd(differentiate, setup_context=save)
    return lambda x: forward_op(*x)[0]


def routing_operator(name: str, choose_blocks: Chooser) -> Chooser:
    """Define `zoo::NAME`, and return a back end's `choose_blocks`. It carries no gradient."""

    def run(
        q: Tensor, k: Tensor, k_shared: Tensor | None, positions: Tensor | None, *rule: int
    ) -> Tensor:
        x = Operands(q, k, k, k_shared, positions, None, 0, 1.0)
        return choose_blocks(x, Routing(*rule)).contiguous()

    def fake(q: Tensor, *rest: Any) -> Tensor:
        return q.new_empty(*q.shape[:3], rest[-1] - 1, dtype=torch.int32)

    schema = (
        "(Tensor q, Tensor k, Tensor? k_shared, Tensor? positions, int block_size, int top_k)"
        " -> Tensor"
    )
    op = _define(name, schema, run, fake)

    def route(x: Operands, routing: Routing) -> Tensor:
        k_shared = None if x.k_shared is None else x.k_shared.detach()
        rule = routing.block_size, routing.top_k
        return op(x.q.detach(), x.k.detach(), k_shared, x.positions, *rule)

    return route


def _define(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> torch.library.CustomOpDef:
    op = torch.library.custom_op(f"zoo::{name}", real, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op
