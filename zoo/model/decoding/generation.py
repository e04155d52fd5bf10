"""Sampling text from a model, for a batch of prompts of any lengths."""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import ZooError, require_positive
from zoo.model.abilities import honours_masks
from zoo.model.decoding.cache import Cache
from zoo.model.decoding.stepping import Stepper
from zoo.model.network import Network


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn.

    Args:
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this much probability.
        seed: Makes the draws repeatable. Without it, they come from PyTorch's global generator.
        stop: Ids that end a row, and are not returned. By default, the tokenizer's end of text.
        prefill_chunk: Prompt tokens per forward pass, which bounds the memory that it takes.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Collection[int] | None = None
    prefill_chunk: int = 2048

    def __post_init__(self) -> None:
        require_positive(top_k=self.top_k, top_p=self.top_p, prefill_chunk=self.prefill_chunk)
        if not self.temperature >= 0 or (self.top_p or 0) > 1:
            raise ZooError("temperature must be at least 0, and top_p at most 1.")

    def draw(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(dim=-1)
        logits, ids = logits.float(), None
        if self.top_k or self.top_p:
            logits, ids = logits.topk(min(self.top_k or logits.size(1), logits.size(1)))
        chances = ((logits - logits.amax(dim=-1, keepdim=True)) / self.temperature).softmax(dim=-1)
        if self.top_p:
            chances = chances.where(chances.cumsum(dim=-1) - chances < self.top_p, 0)
        drawn = chances.multinomial(1, generator=generator)
        return (drawn if ids is None else ids.gather(1, drawn))[:, 0]


def stream(
    model: Network, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Sampling
) -> Iterator[list[int | None]]:
    """Checks the request at once. Then yields each row's next id, or None once it has stopped."""
    if max_new_tokens < 0:
        raise ZooError(f"max_new_tokens must be at least 0, not {max_new_tokens}.")
    rows = [_checked(prompt, number, model.vocab_size) for number, prompt in enumerate(prompts)]
    if not rows or not max_new_tokens:
        return iter([])
    groups, sizes = [list(range(len(rows)))], set(map(len, rows))
    if len(sizes) > 1 and not honours_masks(model):  # it would read the padding
        groups = [[n for n, row in enumerate(rows) if len(row) == size] for size in sizes]
    batches = [
        _Batch(model, [rows[n] for n in group], max_new_tokens, sampling) for group in groups
    ]
    return _steps(model, batches, [n for group in groups for n in group], max_new_tokens, sampling)


class _Batch:
    """Prompts that share a cache."""

    def __init__(self, model: Network, rows: list[list[int]], new: int, sampling: Sampling) -> None:
        longest = max(map(len, rows))
        padding = [longest - len(row) for row in rows]
        self.model, self.chunk = model, sampling.prefill_chunk
        capacity = -(-(longest + new - 1) // 8) * 8  # keeps every head's tokens aligned on a GPU
        self.cache = Cache(model, len(rows), capacity, padding)
        self.prompt = torch.tensor(
            [[0] * pad + row for pad, row in zip(padding, rows, strict=True)],
            device=model.device,
        )
        self.step = Stepper(model, self.cache)

    def prefill(self) -> Tensor:
        for chunk in self.prompt.split(self.chunk, dim=1):
            last = self.cache.extend(self.model, chunk, last_only=True)
        self.cache.finish_prompt(self.model)
        return last[:, 0]


@torch.inference_mode()
def _steps(
    model: Network, batches: list[_Batch], order: list[int], count: int, sampling: Sampling
) -> Iterator[list[int | None]]:
    device, tokenizer = model.device, model.tokenizer
    generator = (
        None if sampling.seed is None else torch.Generator(device).manual_seed(sampling.seed)
    )
    stop = set(
        sampling.stop if sampling.stop is not None else tokenizer.stop_ids if tokenizer else []
    )
    real = tokenizer.vocab_size if tokenizer else None  # the embedding's padding is not text
    going, sizes = [True] * len(order), [len(batch.prompt) for batch in batches]
    logits = [batch.prefill() for batch in batches]
    for step in range(count):
        tokens = sampling.draw(torch.cat(logits)[:, :real], generator)
        if model.ranks > 1:  # ranks that drew apart would sum unrelated shards
            torch.distributed.broadcast(tokens, 0)
        new = [token for _, token in sorted(zip(order, tokens.tolist(), strict=True))]
        going = [was and token not in stop for was, token in zip(going, new, strict=True)]
        if not any(going):
            return
        yield [token if on else None for token, on in zip(new, going, strict=True)]
        if step + 1 < count:
            logits = [
                batch.step(part) for batch, part in zip(batches, tokens.split(sizes), strict=True)
            ]


def _checked(prompt: Sequence[int], number: int, vocab_size: int) -> list[int]:
    try:
        ids = [operator.index(token) for token in prompt]
    except TypeError:
        raise ZooError("prompts must be lists of token ids, such as [[5, 8, 2]].") from None
    if not ids:
        raise ZooError(f"Prompt {number} is empty. A model needs at least one token to continue.")
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise ZooError(
                f"Prompt {number} has the id {token}, and ids run from 0 to {vocab_size - 1}."
            )
    return ids
