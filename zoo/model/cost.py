"""What a model costs, measured by running it on tensors that hold no data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from zoo.errors import ZooError
from zoo.kernels import Call, Routing
from zoo.model import parallel
from zoo.model.architecture import Architecture, count_parameters
from zoo.model.survey import survey
from zoo.model.transformer import Transformer

T = TypeVar("T")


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
    """

    parameters: int
    table_parameters: int
    attention_parameters: int
    cache_per_token: int
    flops_per_token: float
    dense_flops_per_token: float
    attended_share: float
    calls: frozenset[Call]


def measure(architecture: Architecture, seq_len: int = 2048) -> Cost:
    """The costs, without allocating any weights unless the variant has to look at its data."""
    return _without_weights(architecture.resolved(seq_len), lambda model: _measure(model, seq_len))


def cache_per_device(architecture: Architecture, ranks: int) -> int | None:
    """Numbers per token on one tensor-parallel rank, or None if it cannot be split this way."""

    def first_ranks(model: Transformer) -> int | None:
        try:
            if ranks > 1:
                parallel.shard(model, 0, ranks)
        except ZooError:
            return None
        return sum(layer.numbers_per_token for layer in survey(model))

    return _without_weights(architecture, first_ranks)


def _without_weights(architecture: Architecture, examine: Callable[[Transformer], T]) -> T:
    try:
        with torch.device("meta"):
            model = Transformer(architecture)
        return examine(model)
    except (NotImplementedError, RuntimeError):  # a fault of any other kind recurs below
        return examine(Transformer(architecture))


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


def _measure(model: Transformer, seq_len: int) -> Cost:
    shape = model.architecture
    with FlopCounterMode(display=False) as counter:
        layers = survey(model, seq_len)
    calls = [call for layer in layers for call in layer.calls]

    tables = sum(count_parameters(block)[1] for block in model.blocks)
    outside = model.head_weight.numel() + sum(count_parameters(b.ffn)[0] for b in model.blocks)
    products = 3 * (counter.get_total_flops() / seq_len + 2 * outside)
    dense_calls = [call._replace(routing=None) for call in calls]
    read = [keys_read(seq_len, shape.routing_in(layer)) for layer in range(shape.n_layers)]
    return Cost(
        parameters=sum(count_parameters(model)) - tables,
        table_parameters=tables,
        attention_parameters=sum(count_parameters(block.attention)[0] for block in model.blocks),
        cache_per_token=sum(layer.numbers_per_token for layer in layers),
        flops_per_token=products + sum(attention_flops(call, seq_len) for call in calls),
        dense_flops_per_token=products + sum(attention_flops(c, seq_len) for c in dense_calls),
        attended_share=sum(read) / len(read) / keys_read(seq_len, None),
        calls=frozenset(calls),
    )
