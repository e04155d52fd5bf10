"""Which layers of a hybrid keep the original's attention. After HALO, arXiv 2601.22156."""

from collections.abc import Sequence

import torch

from zoo.conversion.passes import Text, exercises
from zoo.model import Transformer
from zoo.model.loss import head_loss
from zoo.progress import progress_bar


@torch.no_grad()
def harm_by_layer(
    old: Transformer, new: Transformer, changed: Sequence[int], sample: Sequence[Text]
) -> dict[int, float]:
    """KL(original ‖ original with just that layer replaced), in nats for each token."""
    harm = dict.fromkeys(changed, 0.0)
    with progress_bar() as bar:
        task = bar.add_task("Measuring each layer", total=len(sample) * len(changed))
        for text in sample:
            contexts, teacher = old.contexts(*text), old.lesson(*text)
            for exercise in exercises(old, new, text):
                if (number := exercise.number) not in harm:
                    continue
                x = exercise.block.feed_forward(exercise.x + exercise.attempt(), contexts[number])
                for block, ctx in zip(
                    old.blocks[number + 1 :], contexts[number + 1 :], strict=True
                ):
                    x = block(x, ctx, None, ())[0]
                loss = head_loss(old.norm(x), old.head_weight, text.tokens, lesson=teacher)
                harm[number] += loss.total.item() / text.tokens.numel() / len(sample)
                bar.advance(task)
    return harm
