"""Run the original on some text, and a new layer beside each of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.attention import Context, State
from zoo.model import Transformer
from zoo.model.network import Block, read_by


class Text(NamedTuple):
    tokens: Tensor
    positions: Tensor | None


@dataclass(frozen=True)
class Exercise:
    """One layer of the original at work, and the new block that should do the same."""

    number: int
    x: Tensor  # the residual stream before it
    wanted: Tensor  # what its attention adds to that
    block: Block
    ctx: Context

    def attempt(self, **fields: Any) -> Tensor:
        """What the new attention adds. Keywords replace fields of its context."""
        return self.block.attend(self.x, replace(self.ctx, **fields))[0]

    def error(self, **fields: Any) -> Tensor:
        """The attempt's squared error, as a share of the square of what is wanted."""
        wanted = self.wanted.float()
        return F.mse_loss(self.attempt(**fields).float(), wanted) / (wanted.square().mean() + 1e-20)


def exercises(old: Transformer, new: Transformer, text: Text) -> Iterator[Exercise]:
    """One layer's activations exist at a time. Each new layer gets the original's input."""
    x = old.embedding(text.tokens)
    old_states, new_states = dict[int, State](), dict[int, State]()
    layers = zip(old.blocks, old.contexts(*text), new.blocks, new.contexts(*text), strict=True)
    for number, (was, old_ctx, block, new_ctx) in enumerate(layers):
        with torch.no_grad():
            wanted, state = was.attend(x, _reading(was, number, old_ctx, old_states))
        if was.passes_state:
            old_states[number] = state
        ctx = _reading(block, number, new_ctx, new_states)
        yield Exercise(number, x, wanted, block, ctx)
        with torch.no_grad():
            if block.passes_state:
                new_states[number] = block.attend(x, ctx)[1]
            x = was.feed_forward(x + wanted, old_ctx)


def divergence(old: Transformer, new: Transformer, text: Text) -> Tensor:
    """KL(old ‖ new) for each token, and in training the routers' losses. No target matters."""
    return new(*text, targets=text.tokens, lesson=old.lesson(*text)).total / text.tokens.numel()


def _reading(block: Block, number: int, ctx: Context, states: dict[int, State]) -> Context:
    previous, earlier = read_by(block, number, states)
    return replace(ctx, previous=previous, earlier=earlier)
