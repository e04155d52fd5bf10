"""Sampling text from a model, for a batch of prompts of any lengths."""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import ZooError, require_positive
from zoo.model.decoding.batching import by_length, for_passes
from zoo.model.decoding.cache import Cache, row_bytes
from zoo.model.decoding.joining import copy_rows
from zoo.model.decoding.stepping import Stepper
from zoo.model.network import Network
from zoo.model.surveying.abilities import honours_masks
from zoo.model.surveying.survey import survey

_BYTES_WORTH_A_STEP = 2**24  # of cache, which take as long to read as a step's small operators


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
    groups = _sharing_a_cache(model, list(map(len, rows)), max_new_tokens)
    batches = [
        _Batch(model, [rows[n] for n in group], max_new_tokens, sampling) for group in groups
    ]
    return _steps(model, batches, [n for group in groups for n in group], max_new_tokens, sampling)


def _sharing_a_cache(model: Network, lengths: list[int], new: int) -> list[list[int]]:
    """Group the prompts' numbers into batches, each with a cache and steps of its own."""
    if len(set(lengths)) > 1 and not honours_masks(model):  # it would read the padding
        return by_length(lengths, overhead=0)
    if len(set(lengths)) == 1 or model.device.type != "cpu" or model.ranks > 1:
        return [list(range(len(lengths)))]
    # A CPU's step reads the padding too, and another step would read the weights again.
    layers, weights = survey(model), sum(weight.nbytes for weight in model.parameters())
    return by_length(lengths, weights + _BYTES_WORTH_A_STEP, lambda n: row_bytes(layers, n + new))


class _Batch:
    """Prompts that share a cache."""

    def __init__(self, model: Network, rows: list[list[int]], new: int, sampling: Sampling) -> None:
        self.model, self.rows, self.chunk = model, rows, sampling.prefill_chunk
        self.cache = _cache_for(model, rows, new)
        self.step = Stepper(model, self.cache)

    def prefill(self) -> Tensor:
        """Each prompt's last logits. Very different lengths run apart, to spare the padding."""
        model, cache, lengths = self.model, self.cache, list(map(len, self.rows))
        if len(groups := for_passes(lengths, model.device)) == 1:
            last = self._fill(cache, self.rows)
        else:
            cache.advance(max(lengths))
            by_row: dict[int, Tensor] = {}
            for group in groups:
                rows = [self.rows[n] for n in group]
                part = _cache_for(model, rows, 1)
                by_row |= zip(group, self._fill(part, rows), strict=True)
                copy_rows(part, cache, group)
            last = torch.stack([by_row[n] for n in range(len(lengths))])
        cache.finish_prompt(model)
        return last

    def _fill(self, cache: Cache, rows: list[list[int]]) -> Tensor:
        padded = [[0] * pad + row for pad, row in zip(cache.padding, rows, strict=True)]
        for chunk in torch.tensor(padded, device=self.model.device).split(self.chunk, dim=1):
            last = cache.extend(self.model, chunk, last_only=True)
        return last[:, 0]


def _cache_for(model: Network, rows: list[list[int]], new: int) -> Cache:
    longest = max(map(len, rows))
    capacity = -(-(longest + new - 1) // 8) * 8  # keeps every head's tokens aligned on a GPU
    return Cache(model, len(rows), capacity, [longest - len(row) for row in rows])


@torch.inference_mode()
def _steps(
    model: Network, batches: list[_Batch], order: list[int], count: int, sampling: Sampling
) -> Iterator[list[int | None]]:
    device, tokenizer = model.device, model.tokenizer
    generator = (
        None if sampling.seed is None else torch.Generator(device).manual_seed(sampling.seed)
    )
    end_of_text = tokenizer.stop_ids if tokenizer else []
    stop = set(end_of_text if sampling.stop is None else sampling.stop)
    real = tokenizer.vocab_size if tokenizer else None  # the embedding's padding is not text
    going, sizes = [True] * len(order), [len(batch.rows) for batch in batches]
    grouped = torch.tensor(order, device=device)
    as_given = grouped.argsort()  # so that a seed's draws do not depend on the batches
    logits = [batch.prefill() for batch in batches]
    for step in range(count):
        tokens = sampling.draw(torch.cat(logits)[:, :real].index_select(0, as_given), generator)
        if model.ranks > 1:  # ranks that drew apart would sum unrelated shards
            torch.distributed.broadcast(tokens, 0)
        new = tokens.tolist()
        going = [was and token not in stop for was, token in zip(going, new, strict=True)]
        if not any(going):
            return
        yield [token if on else None for token, on in zip(new, going, strict=True)]
        if step + 1 < count:
            parts = tokens[grouped].split(sizes)
            logits = [batch.step(part) for batch, part in zip(batches, parts, strict=True)]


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
