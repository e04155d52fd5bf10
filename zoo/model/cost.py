"""What a model costs, measured by running it on tensors that hold no data."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from zoo.attention import Context, State
from zoo.attention.registry import package
from zoo.errors import ZooError
from zoo.kernels import Call, Routing
from zoo.kernels.front import describe
from zoo.model.architecture import Architecture, count_parameters
from zoo.model.transformer import Transformer


@dataclass(frozen=True)
class Cost:
    """A model's costs at one training length.

    Attributes:
        parameters: All but the attention layers' embedding tables.
        table_parameters: Those tables.
        attention_parameters: The part of `parameters` that is in attention layers.
        cache_per_token: Numbers that each token leaves behind, over all layers.
        flops_per_token: Of a training step's matrix products, counting only the keys that a query
            really reads, with the backward pass as twice the forward.
        dense_flops_per_token: The same with full attention in every layer.
        attended_share: The share of causal pairs that the queries read.
        calls: What the layers ask of the kernels, on no particular device.
        scores_itself: Whether some layer never calls `ctx.attend`.
    """

    parameters: int
    table_parameters: int
    attention_parameters: int
    cache_per_token: int
    flops_per_token: float
    dense_flops_per_token: float
    attended_share: float
    calls: frozenset[Call]
    scores_itself: bool


def measure(architecture: Architecture, seq_len: int = 2048) -> Cost:
    """The costs, without allocating any weights unless the variant has to look at its data."""
    architecture = architecture.resolved(seq_len)
    try:
        return _measure(architecture, seq_len, "meta")
    except (NotImplementedError, RuntimeError):  # a fault of any other kind recurs below
        return _measure(architecture, seq_len, "cpu")


def keys_read(seq_len: int, routing: Routing | None) -> float:
    """The mean number of keys that a query reads in one document of this length."""
    position = torch.arange(seq_len, dtype=torch.float64)
    if routing is not None:
        earlier = (position // routing.block_size).clamp(max=routing.top_k - 1)
        position = position % routing.block_size + earlier * routing.block_size
    return position.mean().item() + 1


def attention_flops(call: Call, seq_len: int) -> float:
    """Per query token, for routing and both passes."""
    qk_dim = call.k_dim + call.shared_dim
    flops = 6 * (qk_dim + call.v_dim) * keys_read(seq_len, call.routing)
    if call.routing is not None and call.routing.top_k > 1:
        flops += (
            2 * qk_dim * (torch.arange(seq_len) // call.routing.block_size).float().mean().item()
        )
    return call.heads * flops


def _measure(shape: Architecture, seq_len: int, device: str) -> Cost:
    with torch.device(device):
        model = Transformer(shape)
    calls: list[Call] = []

    def observe(
        q: Tensor, k: Tensor, v: Tensor, *, routing: Routing | None, **given: Any
    ) -> Tensor:
        calls.append(describe(q, k, v, given["k_shared"], None, routing))
        return q.new_zeros(*q.shape[:3], v.size(3))

    tokens = torch.zeros(1, seq_len, dtype=torch.long, device=device)
    x = torch.zeros(1, seq_len, shape.d_model, device=device)
    previous: State = {}
    cache, scores_itself = 0, False
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for block, ctx in zip(model.blocks, model.contexts(tokens), strict=True):
            given = previous if block.attention.reads_previous and previous else None
            ctx, before = replace(ctx, attention=observe, previous=given), len(calls)
            state = _checked_state(shape, block.attention, x, ctx)
            scores_itself |= len(calls) == before
            own = [t for t in state.values() if not any(t is old for old in previous.values())]
            cache, previous = cache + sum(t[0, 0].numel() for t in own), state

    tables = sum(count_parameters(block)[1] for block in model.blocks)
    outside = model.head_weight.numel() + sum(count_parameters(b.ffn)[0] for b in model.blocks)
    products = 3 * (counter.get_total_flops() / seq_len + 2 * outside)
    dense_calls = [call._replace(routing=None) for call in calls]
    read = [keys_read(seq_len, shape.routing_in(layer)) for layer in range(shape.n_layers)]
    return Cost(
        parameters=sum(count_parameters(model)) - tables,
        table_parameters=tables,
        attention_parameters=sum(count_parameters(block.attention)[0] for block in model.blocks),
        cache_per_token=cache,
        flops_per_token=products + sum(attention_flops(call, seq_len) for call in calls),
        dense_flops_per_token=products + sum(attention_flops(c, seq_len) for c in dense_calls),
        attended_share=sum(read) / len(read) / keys_read(seq_len, None),
        calls=frozenset(calls),
        scores_itself=scores_itself,
    )


def _checked_state(shape: Architecture, layer: Any, x: Tensor, ctx: Context) -> State:
    _, state = layer(x, ctx)
    if not isinstance(state, dict) or any(
        not isinstance(t, Tensor) or t.shape[:2] != x.shape[:2] for t in state.values()
    ):
        raise ZooError(
            f"attention '{shape.attention}' (from the package {package(shape.attention)}) breaks "
            "the contract: the state must be a dict of [batch, time, ...] tensors."
        )
    return state
