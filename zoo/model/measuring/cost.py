"""What a model costs, measured by running it on tensors that hold no data."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from zoo.errors import ZooError
from zoo.kernels import Call
from zoo.kernels.delta.call import Call as DeltaCall
from zoo.model import parallel
from zoo.model.architecture import Architecture, count_parameters
from zoo.model.decoding.cache import row_bytes
from zoo.model.measuring.rehearsal import rehearse
from zoo.model.network import Network
from zoo.model.surveying.facts import MEANS, ROUTERS, LayerFacts
from zoo.model.surveying.survey import survey, survey_steps
from zoo.model.weights import freeze_all_but


@dataclass(frozen=True)
class Cost:
    """A model's costs for one document of the training length.

    Attributes:
        parameters: All but the attention layers' embedding tables.
        table_parameters: Those tables.
        attention_parameters: The part of `parameters` that is in attention layers and routers.
        cache_per_token: The numbers that all layers cache, divided by the length. Mean keys and
            token ids are left out.
        sequence_cache_bytes: The whole cache's size, with the model in bf16.
        flops_per_token: A training step's matrix products, counting only the keys that a query
            reads. The backward pass counts as twice the forward, less what frozen weights spare.
            It is a mean over the run, the routers' warm-up included.
        dense_flops_per_token: The same without routing.
        attended_share: What the queries read, as a share of all causal pairs.
        calls: What each layer asks of the kernels, on no particular device.
        delta_calls: Likewise, of the delta rule's kernels.
    """

    parameters: int
    table_parameters: int
    attention_parameters: int
    cache_per_token: int
    sequence_cache_bytes: int
    flops_per_token: float
    dense_flops_per_token: float
    attended_share: float
    calls: tuple[frozenset[Call], ...]
    delta_calls: tuple[frozenset[DeltaCall], ...]


_measured: dict[tuple[object, int, str], Cost] = {}


def measure(
    architecture: Architecture, seq_len: int = 2048, trainable: Sequence[str] | None = None
) -> Cost:
    """The costs, without allocating any weights unless a variant has to look at its data."""
    architecture = architecture.resolved(seq_len)
    key = architecture.identity, seq_len, repr(trainable)
    if key not in _measured:  # a sweep asks for every run
        _measured[key] = without_weights(architecture, lambda m: _measure(m, seq_len, trainable))
    return _measured[key]


def cache_per_device(architecture: Architecture, ranks: int, seq_len: int = 2048) -> int | None:
    """`cache_per_token` on one tensor-parallel rank, or None if it cannot be split this way."""
    layers = _survey_of_a_shard(architecture, ranks)
    return None if layers is None else _numbers_per_token(layers, seq_len)


def cache_bytes_per_device(architecture: Architecture, ranks: int, seq_len: int) -> float | None:
    """The same in bytes, of the whole cache in bf16."""
    layers = _survey_of_a_shard(architecture, ranks)
    return None if layers is None else row_bytes(layers, seq_len) / seq_len


def _survey_of_a_shard(architecture: Architecture, ranks: int) -> list[LayerFacts] | None:
    def examine(model: Network) -> list[LayerFacts] | None:
        try:
            if ranks > 1:
                parallel.shard(model, 0, ranks)
        except ZooError:
            return None
        return survey(model)

    return without_weights(architecture, examine)


def without_weights[T](architecture: Architecture, examine: Callable[[Network], T]) -> T:
    """Examine the model on the meta device, or with real weights if a plugin needs data."""
    try:
        with torch.device("meta"):
            model = Network(architecture)
        return examine(model.bfloat16())
    except Exception:  # a fault of any other kind recurs below
        model = Network(architecture).to("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return examine(model.bfloat16())
    except RuntimeError:  # it may still train in float32
        return examine(model.float())


def bytes_read(facts: LayerFacts, length: int) -> int:
    """The cache that one row's decoding step reads, if all heads choose the same blocks."""
    last = torch.tensor(length - 1)
    counts = [int(each.reach.keys(last)) for each in facts.readings if not each.pooled]
    tokens = max(counts, default=min(length, facts.ring or length))
    per_token = {
        id(x): x[0, 0].nbytes * (length if name.startswith(ROUTERS) else tokens)
        for name, x in facts.state.items()
    }
    pooled = sum(x[0, 0].nbytes * (length // size) for x, size in facts.pooled.values())
    return sum(per_token.values()) + pooled + sum(x.nbytes for x in facts.fixed.values())


def _measure(model: Network, seq_len: int, trainable: Sequence[str] | None) -> Cost:
    if trainable is not None:
        freeze_all_but(model, trainable)
    positions = torch.arange(seq_len, dtype=torch.float64)
    warmups = {layer.routing.warmup or 0 for layer in model.layers if layer.routing}
    flops, calls = 0.0, [frozenset[Call]()] * len(model.layers)
    for start, end in pairwise(sorted({0, 1} | warmups)):
        model.progress = start
        of_phase, layers = _flops(model.train(), positions)
        flops += of_phase * (end - start)
        calls = [known.union(facts.calls) for known, facts in zip(calls, layers, strict=True)]
    if any(facts.losses for facts in layers) or any(warmups):  # serving has neither
        layers = survey(model.eval())
    dense = flops
    if model.routed:
        layers, model.routed = survey_steps(model, layers), False
        dense = _flops(model, positions)[0]
    tables = sum(count_parameters(block)[1] for block in model.blocks)
    mixers = (part for b in model.blocks for part in (b.attention, b.router) if part is not None)
    return Cost(
        parameters=sum(count_parameters(model)) - tables,
        table_parameters=tables,
        attention_parameters=sum(count_parameters(part)[0] for part in mixers),
        cache_per_token=_numbers_per_token(layers, seq_len),
        sequence_cache_bytes=row_bytes(layers, seq_len),
        flops_per_token=flops,
        dense_flops_per_token=dense,
        attended_share=sum(_share(facts, positions) for facts in layers) / len(layers),
        calls=tuple(calls),
        delta_calls=tuple(frozenset(facts.delta_calls) for facts in layers),
    )


def _flops(model: Network, positions: Tensor) -> tuple[float, list[LayerFacts]]:
    """The FLOPs per token, forward and backward, and the survey that counted them."""
    length = len(positions)
    layers = survey(model, max(length, 2))
    looped = sum(sum(facts.looped_flops) for facts in layers) * (length - 1)  # one step ran
    forward = (sum(facts.flops for facts in layers) + looped) / max(length, 2)
    flops = 3 * (forward + 2 * model.head_weight.numel())
    if not all(weight.requires_grad for weight in model.parameters()):
        with suppress(RuntimeError):  # a backward pass that needs data is counted in full
            flops = _flops_when_frozen(model, length) + 3 * looped / length
    work = (each for facts in layers for each in facts.work)
    return flops + sum(per_key * keys(positions).mean().item() for per_key, keys in work), layers


def _flops_when_frozen(model: Network, length: int) -> float:
    """Per token: the products that run, less the kernels' backward passes that are skipped."""
    with FlopCounterMode(display=False) as counter:
        found = rehearse(model, 1, length, model.embedding.weight.dtype)
    head = model.head_weight
    # The head's products: forward, back to its input, and back to its weight.
    passes = 3 if head.requires_grad else 2 if found.learns else 1
    return counter.get_total_flops() / length + 2 * head.numel() * passes - found.frozen_flops


def _share(facts: LayerFacts, positions: Tensor) -> float:
    """The share of causal pairs that it reads: its widest softmax, plus any pooled entries."""
    shares = [
        (each.pooled, (each.reach.keys(positions).sum() / (positions + 1).sum()).item())
        for each in facts.readings
    ]
    tokens = max((s for pooled, s in shares if not pooled), default=float(facts.scores_itself))
    return tokens + sum(share for pooled, share in shares if pooled)


def _numbers_per_token(layers: list[LayerFacts], length: int) -> int:
    numbers = sum(
        math.prod(shape)
        for facts in layers
        for name, (shape, _) in facts.shapes(length).items()
        if not name.startswith(MEANS)
    )
    return math.ceil(numbers / length)
