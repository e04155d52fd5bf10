"""Register a back end's passes as PyTorch operators, which autograd and torch.compile accept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.call import Operands, Ranking, Upstream

Forward = Callable[[Operands], tuple[Tensor, Tensor]]
"""Gives the output `[B, T, H, v_dim]` and the scaled scores' natural log-sum-exp `[B, T, H]`."""

Backward = Callable[[Operands, Upstream], list[Tensor]]
"""Gives the gradients of q, k, v and any `k_shared`."""

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor? k_shared, Tensor? positions, Tensor? chosen, "
    "int block_size, float scale, int window"
)
_UPSTREAM = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
_RANKING = "Tensor q, Tensor summaries, Tensor starts, Tensor positions, int size, int picks"


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Room for an output and its log-sum-exp."""
    lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*q.shape[:3], v.size(3)), lse


def attention_operator(name: str, forward: Forward, backward: Backward) -> Forward:
    """Define `zoo::NAME` and `zoo::NAME_backward`, and return the differentiable `forward`."""

    # Outputs are made contiguous because compiled graphs trust the strides of the fakes.
    def run_forward(*operands: Any) -> tuple[Tensor, Tensor]:
        out, lse = forward(Operands(*operands))
        return out.contiguous(), lse.contiguous()

    def run_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *operands: Any
    ) -> list[Tensor]:
        grads = backward(Operands(*operands), Upstream(out, lse, d_out, d_lse))
        return [grad.contiguous() for grad in grads]

    def fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return empty_results(q, v)

    def fake_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *operands: Any
    ) -> list[Tensor]:
        return [t.new_empty(t.shape) for t in Operands(*operands).differentiable().values()]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, block_size, scale, window = inputs
        ctx.save_for_backward(*output, *tensors)
        ctx.numbers = block_size, scale, window
        ctx.set_materialize_grads(False)  # an unused log-sum-exp then costs nothing

    def differentiate(
        ctx: Any, d_out: Tensor | None, d_lse: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        operands = *tensors, *ctx.numbers
        grads = backward_op(out, lse, d_out, d_lse, *operands)
        return *grads, *[None] * (len(operands) - len(grads))

    def attend(x: Operands) -> tuple[Tensor, Tensor]:
        assert x.score_mod is None, "an operator cannot take a function"
        tensors = x.q, x.k, x.v, x.k_shared, x.positions, x.chosen
        return forward_op(*tensors, x.block_size, x.scale, x.window)

    forward_op = define(name, f"({_OPERANDS}) -> (Tensor, Tensor)", run_forward, fake_forward)
    backward_op = define(
        f"{name}_backward", f"({_UPSTREAM}, {_OPERANDS}) -> Tensor[]", run_backward, fake_backward
    )
    forward_op.register_autograd(differentiate, setup_context=save)
    return attend


def ranking_operator(
    name: str, top_blocks: Callable[[Ranking], Tensor]
) -> Callable[[Ranking], Tensor]:
    """Define `zoo::NAME`, and return a back end's `top_blocks`."""

    def run(*fields: Any) -> Tensor:
        return top_blocks(Ranking(*fields)).contiguous()

    def fake(*fields: Any) -> Tensor:
        x = Ranking(*fields)
        return x.q.new_empty(*x.q.shape[:3], x.picks, dtype=torch.int32)

    op = define(name, f"({_RANKING}) -> Tensor", run, fake)
    return lambda x: op(*x)


def define(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> torch.library.CustomOpDef:
    op = torch.library.custom_op(f"zoo::{name}", real, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op
