"""Compare the new model with the original on some text, by layer or by their logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.attention import Context, State
from zoo.model import Transformer
from zoo.model.loss import head_loss
from zoo.model.network import Block, with_states
from zoo.progress import progress_bar


class Text(NamedTuple):
    tokens: Tensor
    positions: Tensor | None


@dataclass(frozen=True)
class LayerPair:
    """The input and output of one old attention layer, and the new block that should match it."""

    number: int
    x: Tensor  # the residual stream before it
    old_output: Tensor  # what the old attention adds to that
    new_block: Block
    ctx: Context

    def new_output(self, **fields: Any) -> Tensor:
        """What the new attention adds. Keywords replace fields of its context."""
        return self.new_block.attend(self.x, replace(self.ctx, **fields))[0]

    def error(self, **fields: Any) -> Tensor:
        """The new output's mean squared error, relative to the old output's mean square."""
        new, old = self.new_output(**fields).float(), self.old_output.float()
        return F.mse_loss(new, old) / (old.square().mean() + 1e-20)


def layer_pairs(old: Transformer, new: Transformer, text: Text) -> Iterator[LayerPair]:
    """Run the original a layer at a time, and pair each layer with its replacement.

    `Network.hidden` cannot pause between layers. Here the caller trains a layer before the next one
    runs, so only one layer's activations are in memory.
    """
    x = old.embedding(text.tokens)
    old_states, new_states = dict[int, State](), dict[int, State]()
    layers = zip(old.blocks, old.contexts(*text), new.blocks, new.contexts(*text), strict=True)
    for number, (old_block, old_ctx, new_block, new_ctx) in enumerate(layers):
        old_ctx = with_states(old_ctx, old_block, number, old_states)
        with torch.no_grad():
            output, state = old_block.attend(x, old_ctx)
        if old_block.passes_state:
            old_states[number] = state
        ctx = with_states(new_ctx, new_block, number, new_states)
        yield LayerPair(number, x, output, new_block, ctx)
        with torch.no_grad():
            if new_block.passes_state:
                new_states[number] = new_block.attend(x, ctx)[1]
            x = old_block.feed_forward(x + output, old_ctx)


def divergence(old: Transformer, new: Transformer, text: Text) -> Tensor:
    """The mean KL(old ‖ new), plus the routers' losses in training. The targets are dummies."""
    return new(*text, targets=text.tokens, lesson=old.lesson(*text)).total / text.tokens.numel()


@torch.no_grad()
def harm_by_layer(
    old: Transformer, new: Transformer, changed: Sequence[int], sample: Sequence[Text]
) -> dict[int, float]:
    """The mean KL(old ‖ old with that one layer replaced). After HALO, arXiv 2601.22156."""
    harm = dict.fromkeys(changed, 0.0)
    with progress_bar() as bar:
        task = bar.add_task("Measuring each layer", total=len(sample) * len(changed))
        for text in sample:
            contexts, teacher = old.contexts(*text), old.lesson(*text)
            for pair in layer_pairs(old, new, text):
                if (number := pair.number) not in harm:
                    continue
                x = pair.new_block.feed_forward(pair.x + pair.new_output(), contexts[number])
                for later in range(number + 1, len(old.blocks)):
                    x, _, _ = old.blocks[later](x, contexts[later], None, ())
                loss = head_loss(old.norm(x), old.head_weight, text.tokens, lesson=teacher)
                harm[number] += loss.total.item() / text.tokens.numel() / len(sample)
                bar.advance(task)
    return harm
