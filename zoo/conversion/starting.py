"""Initialise the new model from the original, in closed form and before any fitting."""

import torch
from torch import Tensor

from zoo.attention import Original
from zoo.conversion.passes import LayerPair
from zoo.model import Transformer
from zoo.model.layer import Layer
from zoo.model.network import Block

_IDLE_SINK = -20.0  # a logit that takes almost no weight
_OF_THE_DESIGN = "attention", "router", "attention_conv", "ffn_conv"  # parts of a block


def share_unchanged(old: Transformer, new: Transformer, changed: list[int]) -> None:
    """Give the new model the original's own tensors wherever nothing changes, to save memory."""
    own = tuple(f"blocks.{n}.{part}." for n in changed for part in _OF_THE_DESIGN)
    kept = {name: weight for name, weight in old.state_dict().items() if not name.startswith(own)}
    new.load_state_dict(kept, strict=False, assign=True)


@torch.no_grad()
def start(old: Transformer, new: Transformer, pair: LayerPair) -> None:
    """Copy the weights that fit, and let the variant derive the rest from the old layer."""
    old_block, block = old.blocks[pair.number], new.blocks[pair.number]
    before, after = old.layers[pair.number], new.layers[pair.number]
    _copy_what_fits(old_block, block, before, after)
    x = old_block.attention_norm(pair.x)
    original = Original(old_block.attention, x, before.rotary, block.attention.site, after.rotary)
    rebuilt = _parameterisation(before) != _parameterisation(after)
    if rebuilt:
        block.attention.start_from(original)
    if after.site.output_gate and not before.site.output_gate:
        block.attention.output_gate.weight.zero_()  # the gate is then 1/2 everywhere
        block.attention.output.weight.mul_(2)
    if after.site.sink and not before.site.sink:
        _start_sink(block.attention.sink, original, after.site.window, pair)
    if rebuilt:
        _shrink_if_worse_than_zero(block.attention.output.weight, pair)


def _parameterisation(layer: Layer) -> tuple[object, ...]:
    """The settings that give the weights their meaning. A window or a router is not among them."""
    site = layer.site
    return layer.attention, layer.attention_args, site.n_heads, site.head_dim, site.rope


def _copy_what_fits(old_block: Block, block: Block, before: Layer, after: Layer) -> None:
    for conv in filter(None, (block.attention_conv, block.ffn_conv)):
        for tap in conv.taps:
            tap.zero_()
    same_router = after.has_router_of(before)
    theirs = old_block.state_dict()
    for name, weight in block.state_dict().items():
        fits = name in theirs and theirs[name].shape == weight.shape
        if fits and (same_router or not name.startswith("router.")):
            weight.copy_(theirs[name])


def _start_sink(sink: Tensor, original: Original, window: int | None, pair: LayerPair) -> None:
    """Try an idle sink, and sinks near the weight that the window drops. Keep the best."""
    starts = [torch.full_like(sink, _IDLE_SINK)]
    if window and (dropped := original.log_weight_beyond(window)) is not None:
        starts += [dropped - less for less in (0, 1, 2)]

    def error(start: Tensor) -> float:
        sink.copy_(start)
        return pair.error().item()

    sink.copy_(min(starts, key=error))


def _shrink_if_worse_than_zero(output: Tensor, pair: LayerPair) -> None:
    """If zero is nearer to the old output than the new one is, shrink it to half the old norm."""
    given = pair.new_output(routing=None, router=None)
    if (given - pair.old_output).norm() > pair.old_output.norm():
        output.mul_(min(1, float(pair.old_output.norm() / given.norm()) / 2))
