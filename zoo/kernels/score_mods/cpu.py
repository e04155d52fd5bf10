"""The passes of `tiled.py` as operators, so that autograd and torch.compile see only tensors."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Operands
from zoo.kernels.operators import empty_results
from zoo.kernels.score_mods import tiled
from zoo.kernels.score_mods.recording import ONE_SCORE, record, recordings, register


def attend(x: Operands) -> tuple[Tensor, Tensor]:
    key, used, _kept_alive = recorded(x, token=x.past)
    tensors = [x.q, x.joined_keys(), x.v, *used]
    return _forward(tensors, x.positions, x.chosen, x.block_size, x.scale, x.window, key)


def recorded(x: Operands, token: int) -> tuple[str, list[Tensor], object]:
    """The key to a `score_mod` recorded at one token, its tensors, and what keeps the key alive."""
    assert x.score_mod is not None
    score = x.q.new_zeros(ONE_SCORE, dtype=torch.promote_types(x.q.dtype, torch.float32))
    indices = [torch.full_like(score, i, dtype=torch.long) for i in (0, 0, token, token)]
    operations, used = record(x.score_mod, score, *indices)
    if torch.compiler.is_compiling():
        from zoo.kernels.tracing import register_once

        return register_once(*operations), used, None
    key, recording = register(*operations)
    return key, used, recording


@torch.library.custom_op("zoo::modified_attention", mutates_args=())
def _forward(
    tensors: list[Tensor], positions: Tensor | None, chosen: Tensor | None,
    block_size: int, scale: float, window: int, key: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q, k, v, *used = tensors
    x = Operands(q, k, v, None, positions, chosen, block_size, scale, window)
    with torch.autocast("cpu", enabled=False):
        out, lse = tiled.forward(x, recordings[key], used)
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("zoo::modified_attention_backward", mutates_args=())
def _backward(
    d_out: Tensor, d_lse: Tensor | None, learn: list[bool],
    tensors: list[Tensor], positions: Tensor | None, chosen: Tensor | None,
    block_size: int, scale: float, window: int, key: str,
) -> list[Tensor]:  # fmt: skip
    """The gradients of those `tensors` that `learn`, as the first three always do."""
    with aten.with_autograd(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        q, k, v, *used = (t.detach() for t in tensors)
        x = Operands(q, k, v, None, positions, chosen, block_size, scale, window)
        used = [t.requires_grad_(learns) for t, learns in zip(used, learn[3:], strict=True)]
        grads = tiled.backward(x, recordings[key], used, d_out, d_lse)
        like = compress(tensors, learn)
        return [grad.to(t.dtype).contiguous() for grad, t in zip(grads, like, strict=True)]


@_forward.register_fake
def _(tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return empty_results(tensors[0], tensors[2])


@_backward.register_fake
def _(
    d_out: Tensor, d_lse: Tensor | None, learn: list[bool], tensors: list[Tensor], *_: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in compress(tensors, learn)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, positions, chosen, *ctx.settings = inputs
    ctx.save_for_backward(positions, chosen, *tensors)
    ctx.learn = [True] * 3 + [t.requires_grad for t in tensors[3:]]
    ctx.kept_alive = recordings[ctx.settings[-1]]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    positions, chosen, *tensors = ctx.saved_tensors
    d_out = empty_results(tensors[0], tensors[2])[0].zero_() if d_out is None else d_out
    grads = iter(_backward(d_out, d_lse, ctx.learn, tensors, positions, chosen, *ctx.settings))
    return [next(grads) if learns else None for learns in ctx.learn], *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
