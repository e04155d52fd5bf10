"""The new model's first weights: those that fit, and each variant's own start from the rest."""

import torch
from torch import Tensor

from zoo.attention import Original
from zoo.conversion.passes import Exercise
from zoo.model import Transformer
from zoo.model.layer import Layer
from zoo.model.network import Block

_IDLE_SINK = -20.0
_OF_THE_DESIGN = "attention", "router", "attention_conv", "ffn_conv"  # parts of a block


def share_unchanged(old: Transformer, new: Transformer, changed: list[int]) -> None:
    """No weight that stays is held twice."""
    own = tuple(f"blocks.{n}.{part}." for n in changed for part in _OF_THE_DESIGN)
    kept = {name: weight for name, weight in old.state_dict().items() if not name.startswith(own)}
    new.load_state_dict(kept, strict=False, assign=True)


@torch.no_grad()
def start(old: Transformer, new: Transformer, exercise: Exercise) -> None:
    was, block = old.blocks[exercise.number], new.blocks[exercise.number]
    before, after = old.layers[exercise.number], new.layers[exercise.number]
    _copy_what_fits(was, block, before, after)
    x = was.attention_norm(exercise.x)
    original = Original(was.attention, x, before.rotary, block.attention.site, after.rotary)
    rebuilt = _mathematics(before) != _mathematics(after)
    if rebuilt:
        block.attention.start_from(original)
    if after.site.output_gate and not before.site.output_gate:
        block.attention.output_gate.weight.zero_()  # which halves the heads
        block.attention.output.weight.mul_(2)
    if after.site.sink and not before.site.sink:
        _start_sink(block.attention.sink, original, after.site.window, exercise)
    if rebuilt:
        _no_worse_than_silence(block.attention.output.weight, exercise)


def _mathematics(layer: Layer) -> tuple[object, ...]:
    """What gives its weights their meaning. A window or a router only limits what they read."""
    site = layer.site
    return layer.attention, layer.attention_args, site.n_heads, site.head_dim, site.rope


def _copy_what_fits(was: Block, block: Block, before: Layer, after: Layer) -> None:
    for conv in filter(None, (block.attention_conv, block.ffn_conv)):
        for tap in conv.taps:
            tap.zero_()
    same_router = after.has_router_of(before)
    theirs = was.state_dict()
    for name, weight in block.state_dict().items():
        fits = name in theirs and theirs[name].shape == weight.shape
        if fits and (same_router or not name.startswith("router.")):
            weight.copy_(theirs[name])


def _start_sink(sink: Tensor, original: Original, window: int | None, exercise: Exercise) -> None:
    """It stands in for as much of what a window drops as suits the layer, and else is idle."""
    starts = [torch.full_like(sink, _IDLE_SINK)]
    if window and (dropped := original.log_weight_beyond(window)) is not None:
        starts += [dropped - less for less in (0, 1, 2)]

    def error(start: Tensor) -> float:
        sink.copy_(start)
        return exercise.error().item()

    sink.copy_(min(starts, key=error))


def _no_worse_than_silence(output: Tensor, exercise: Exercise) -> None:
    """A start that is further from the wanted output than zero is gets half of that one's size."""
    given = exercise.attempt(routing=None, router=None)
    if (given - exercise.wanted).norm() > exercise.wanted.norm():
        output.mul_(min(1, float(exercise.wanted.norm() / given.norm()) / 2))
