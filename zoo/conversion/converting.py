"""Convert a model: start the new layers, fit each, choose any to keep, and fit them together."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch

from zoo.conversion import designs, fitting, starting
from zoo.conversion.passes import Text, harm_by_layer, layer_pairs
from zoo.conversion.settings import Conversion
from zoo.data.datamodule import TextData
from zoo.errors import ZooError
from zoo.model import Architecture, Transformer
from zoo.model.initialisation import seeded
from zoo.progress import progress_bar

_SAMPLE_TOKENS, _SAMPLE_TOKENS_PER_WIDTH = 8192, 8  # to start from: whichever gives more
_MEASURED_TOKENS = 2048  # for each layer's harm


class Converted(NamedTuple):
    """The new model. With `keep_layers`, also the harm that each layer's replacement did alone."""

    model: Transformer
    harm: dict[int, float]


def convert(
    old: Transformer, design: Architecture, data: TextData, how: Conversion, dtype: torch.dtype
) -> Converted:
    """The new model shares its unchanged weights with `old`. The fit autocasts to `dtype`."""
    designs.require_convertible(old.design, design, how.keep_layers)
    old.requires_grad_(False)
    new = _untrained(old, design, data.seed)
    changed = designs.changed_layers(old.design, design)
    starting.share_unchanged(old, new, changed)
    new.require_scoring(data.seq_len, data.mask_documents)
    if how.keep_layers and any(block.passes_state for block in (*old.blocks, *new.blocks)):
        raise ZooError("convert.keep_layers cannot swap single layers that share their states.")
    if not changed:
        return Converted(new, {})
    # Autocast's cache would keep a layer's weights as they were before its step.
    autocast = partial(
        torch.autocast, old.device.type, dtype, dtype == torch.bfloat16, cache_enabled=False
    )
    fit = fitting.Fit(old, _text(data, how.rows(data.seq_len), old.device), autocast)
    harm: dict[int, float] = {}
    with seeded(data.seed, "conversion", old.device):
        rates = _start(old, new, changed, data, how.peak_rate)
        steps = how.steps(data.seq_len, routers_learn=bool(fitting.of_routers(rates)))
        if how.tokens:
            fit.routers(new, rates, steps.routers)
            rates = fit.layers(new, rates, steps.layers)
        if how.keep_layers:
            sample = islice(_text(data, 1, old.device), math.ceil(_MEASURED_TOKENS / data.seq_len))
            harm = harm_by_layer(old, new, changed, list(sample))
            kept = sorted(harm, key=harm.__getitem__)[-how.keep_layers :]
            new = _hybrid(old, new, kept, data.seed)
            rates = {number: own for number, own in rates.items() if number not in kept}
        if steps.together:
            fit.together(new, rates, steps.together)
    return Converted(new, harm)


def _hybrid(old: Transformer, new: Transformer, kept: list[int], seed: int) -> Transformer:
    """The new model, with the original's layers in the places `kept`."""
    hybrid = _untrained(old, designs.keeping(old.design.warmed_up(), new.architecture, kept), seed)
    replaced = [number for number in range(len(new.blocks)) if number not in kept]
    starting.share_unchanged(old, hybrid, replaced)
    for number in replaced:
        hybrid.blocks[number].load_state_dict(new.blocks[number].state_dict(), assign=True)
    return hybrid


def _untrained(old: Transformer, design: Architecture, seed: int) -> Transformer:
    """A model of that design, with the original's device, kernel and tokenizer."""
    model = Transformer(design.warmed_up(), seed, old.kernel).to(old.device).eval()
    model.tokenizer, model.recompute = old.tokenizer, old.recompute
    return model.requires_grad_(False)


def _start(
    old: Transformer, new: Transformer, changed: list[int], data: TextData, rate: float
) -> fitting.Rates:
    """Start each new layer, and give the rates at which its weights are to be fitted."""
    tokens = max(_SAMPLE_TOKENS, _SAMPLE_TOKENS_PER_WIDTH * old.architecture.d_model)
    sample, rates = next(_text(data, math.ceil(tokens / data.seq_len), old.device)), {}
    with progress_bar() as bar:
        layers = islice(layer_pairs(old, new, sample), max(changed) + 1)
        for pair in bar.track(layers, max(changed) + 1, description="Starting the new layers"):
            if pair.number in changed:
                block = new.blocks[pair.number]
                initial = {name: weight.clone() for name, weight in block.named_parameters()}
                starting.start(old, new, pair)
                rates[pair.number] = fitting.rates_for(block, initial, rate)
    return rates


def _text(data: TextData, rows: int, device: torch.device) -> Iterator[Text]:
    """The training text, without end, in the order that the seed gives."""
    sizes: dict[str, Any] = {"batch_size": rows, "micro_batch_size": None, "num_workers": 0}
    same = TextData(**data.settings | sizes, seed=data.seed)
    same.prepared = data.prepared
    for batch in chain.from_iterable(repeat(same.train_dataloader())):
        positions = batch["positions"].to(device) if "positions" in batch else None
        yield Text(batch["tokens"].to(device), positions)
