"""The `fla` back end: fla-core's Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import brief
from zoo.kernels.aten import with_autograd
from zoo.kernels.build_tools import missing_for_triton
from zoo.kernels.delta.call import Call, Operands
from zoo.kernels.operators import define

_WIDEST_KEY = 256


def decline(call: Call) -> str | None:
    if call.device.type != "cuda":
        return "it needs a CUDA GPU"
    if call.dtype not in (torch.float16, torch.bfloat16):
        return "its products are exact enough only for float16 and bf16"
    if call.k_dim > _WIDEST_KEY:
        return f"its keys are at most {_WIDEST_KEY} wide"
    if missing := missing_for_triton():
        return f"it needs {missing}, which is not installed"
    try:
        _kernel(call.by_column)
    except Exception as error:  # a release made for another Triton can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            return "it is not installed (pip install 'attention-zoo[fla]')"
        return f"importing it raised {brief(error)}"
    return None


def scan(x: Operands) -> tuple[Tensor, Tensor]:
    # fla-core breaks a compiled graph. An operator hides it, at the price of a second forward pass.
    return _forward_op(*x) if torch.compiler.is_compiling() else _run(x)


def _kernel(by_column: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    if by_column:
        from fla.ops.kda import chunk_kda

        return chunk_kda
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule


def _run(x: Operands) -> tuple[Tensor, Tensor]:
    by_column = x.call().by_column
    tokens = {"q": x.q, "k": x.k, "v": x.v, "beta": x.beta}
    tokens["g"] = x.log_decay if by_column else x.log_decay[..., 0]

    def kernel(state: Tensor, **given: Tensor) -> tuple[Tensor, Tensor]:
        options = {"scale": x.scale, "initial_state": state.contiguous()}
        return _kernel(by_column)(**given, **options, output_final_state=True)

    if x.starts is None:
        return kernel(x.state, **tokens)
    # It takes documents as one row, each with a state. Counting them waits for the device.
    begins = F.pad(x.starts[:, 1:], (1, 0), value=True)
    edges = F.pad(begins.flatten().nonzero()[:, 0], (0, 1), value=begins.numel())
    counts = begins.sum(dim=1)
    ends = counts.cumsum(dim=0)
    states = x.state.new_zeros(len(edges) - 1, *x.state.shape[1:])
    states[ends - counts] = x.state.masked_fill(x.starts[:, 0, None, None, None], 0)
    row = {name: t.flatten(0, 1)[None] for name, t in tokens.items()}
    out, states = kernel(states, **row, cu_seqlens=edges)
    return out.reshape(x.v.shape), states[ends - 1]


def _forward(*operands: Any) -> tuple[Tensor, Tensor]:
    out, state = _run(Operands(*operands))
    return out.contiguous(), state.contiguous()


def _fake_forward(*operands: Any) -> tuple[Tensor, Tensor]:
    x = Operands(*operands)
    return x.v.new_empty(x.v.shape), x.state.new_empty(x.state.shape)


def _backward(d_out: Tensor, d_last: Tensor, *operands: Any) -> list[Tensor]:
    x = Operands(*operands)
    with with_autograd(), torch.enable_grad():
        leaves: dict[str, Any] = {
            name: t.detach().requires_grad_() for name, t in x.differentiable().items()
        }
        results = _run(x._replace(**leaves))
        grads = torch.autograd.grad(results, list(leaves.values()), (d_out, d_last))
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


def _fake_backward(d_out: Tensor, d_last: Tensor, *operands: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in Operands(*operands).differentiable().values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, d_out: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_op(d_out, d_last, *ctx.saved_tensors, ctx.scale), None, None


_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, Tensor state, Tensor? starts, "
    "float scale"
)
_forward_op = define("fla", f"({_OPERANDS}) -> (Tensor, Tensor)", _forward, _fake_forward)
_backward_op = define(
    "fla_backward",
    f"(Tensor d_out, Tensor d_last, {_OPERANDS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
_forward_op.register_autograd(_differentiate, setup_context=_save)
