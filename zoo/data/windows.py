"""Cut a split into windows of `seq_len` tokens, and choose which ones each batch holds."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from zoo.data.batch import IGNORE, Batch
from zoo.data.store import Split
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError

ROUNDS = 8
STEPS_AT_ONCE = 64  # shuffling costs about the same for one step as for many


class Windows(Dataset[Batch]):
    """Window `w` is tokens `w * seq_len` to `(w + 1) * seq_len`; an array of them is a batch."""

    def __init__(
        self, split: Split, tokenizer: Tokenizer, seq_len: int, mask_documents: bool
    ) -> None:
        self.split, self.eos_id = split, tokenizer.eos_id
        self.seq_len, self.mask_documents = seq_len, mask_documents

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps the file itself: pickling the map would copy it.
        return {name: value for name, value in vars(self).items() if name != "_ids"}

    @cached_property
    def _ids(self) -> np.ndarray:
        return self.split.open()

    def __getitem__(self, windows: np.ndarray) -> Batch:
        columns = np.arange(self.seq_len + 1)
        at = windows[:, None] * self.seq_len + columns
        ids = self._ids.take(at, mode="clip")
        tokens, targets = ids[:, :-1].astype(np.int64), ids[:, 1:].astype(np.int64)
        targets[at[:, 1:] >= self.split.tokens] = IGNORE
        batch = Batch(tokens=torch.from_numpy(tokens), targets=torch.from_numpy(targets))
        if self.mask_documents:
            starts = np.zeros_like(tokens)
            starts[:, 1:] = (tokens[:, :-1] == self.eos_id) * columns[1:-1]
            batch["positions"] = torch.from_numpy(columns[:-1] - np.maximum.accumulate(starts, 1))
        return batch


class HeldOutWindows(Windows):
    """Windows that also give each target's document, and how many bytes of text it stands for."""

    def __init__(
        self, split: Split, tokenizer: Tokenizer, seq_len: int, mask_documents: bool
    ) -> None:
        super().__init__(split, tokenizer, seq_len, mask_documents)
        self.token_bytes, self.prefix_bytes = tokenizer.token_bytes, tokenizer.prefix_bytes
        self._keys: dict[int, int] = {}
        self.start_id = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id

    def __getitem__(self, windows: np.ndarray) -> Batch:
        batch = super().__getitem__(windows)
        tokens, targets = batch["tokens"].numpy(), batch["targets"].numpy()
        sizes = self.token_bytes[targets.clip(0)] - self.prefix_bytes * (tokens == self.start_id)
        batch["target_bytes"] = torch.from_numpy(sizes.clip(0) * (targets != IGNORE))
        at = windows[:, None] * self.seq_len + np.arange(self.seq_len)
        numbers, places = np.unique(self._ends.searchsorted(at, side="right"), return_inverse=True)
        keys = np.array([self._key(number) for number in numbers.tolist()])
        batch["documents"] = torch.from_numpy(keys[places].reshape(at.shape))
        return batch

    def _key(self, number: int) -> int:
        """A checksum of that document, so that its copies count as one document."""
        if number not in self._keys:
            first = self._ends[number - 1] + 1 if number else 0
            end = self._ends[number] if number < len(self._ends) else None
            self._keys[number] = zlib.crc32(self._ids[first:end].data)
        return self._keys[number]

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.flatnonzero(self._ids == self.eos_id)

    def inside_documents(self) -> np.ndarray:
        """The whole windows in which no document ends."""
        whole = (self.split.tokens - 1) // self.seq_len
        rows = self._ids[: whole * self.seq_len].reshape(whole, self.seq_len)
        inside = np.flatnonzero([self.eos_id not in row for row in rows])
        if not len(inside):
            raise ZooError(
                f"data.eval_within: no held-out sequence of {self.seq_len} tokens lies inside one "
                "document. Give longer documents as data.val and data.test, or lower data.seq_len."
            )
        return inside


def held_out_batches(
    tokens: int,
    seq_len: int,
    max_tokens: int,
    rows: int,
    rank: int = 0,
    ranks: int = 1,
    among: np.ndarray | None = None,
) -> list[np.ndarray]:
    """This rank's batches of evenly spaced windows. All ranks get as many, of the same shapes.

    `among` limits the choice to those windows.
    """
    total = math.ceil((tokens - 1) / seq_len)
    among = np.arange(total) if among is None else among
    kept = min(len(among), max(1, max_tokens // seq_len))
    windows = among[(2 * np.arange(kept) + 1) * len(among) // (2 * kept)]
    filler = np.full(-kept % ranks, total)  # past the end, so wholly ignored
    batches = np.split(np.concatenate([windows, filler]), range(rows * ranks, kept, rows * ranks))
    return [batch.reshape(ranks, -1)[rank] for batch in batches]


@dataclass(frozen=True)
class TrainingOrder:
    """One rank's windows. They follow from the step alone, so there is no state to save."""

    windows: int
    seed: int
    batch_size: int
    accumulated: int  # batches in a step
    rank: int
    ranks: int

    def batches(self, first_step: int, places: range) -> Iterator[np.ndarray]:
        """The windows of the batches whose indices in the epoch are `places`.

        Lightning steps after every `accumulated`th batch, and after the last. Such a batch holds
        all that its step still lacks, so a step is whole even if it is cut short or resumed.
        """
        steps, lacking = self._steps(first_step), list[np.ndarray]()
        for place in places:
            lacking = lacking or list(next(steps))
            ends_step = (place + 1) % self.accumulated == 0 or place == places[-1]
            taken = len(lacking) if ends_step else 1
            yield np.concatenate(lacking[:taken])
            del lacking[:taken]

    def _steps(self, first: int) -> Iterator[np.ndarray]:
        size = self.accumulated * self.batch_size
        own = np.arange(size).reshape(self.accumulated, self.ranks, -1)[:, self.rank]
        for step in count(first, STEPS_AT_ONCE):
            samples = np.arange(step, step + STEPS_AT_ONCE)[:, None, None] * size + own
            yield from shuffle(samples, self.windows, self.seed)


def shuffle(samples: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The window for each sample index: every `size` samples are a new permutation of them.

    A Feistel network permutes the integers of some even number of bits. Applying it again to
    results that are too large restricts it to those below `size`. No table is needed.
    """
    passes, values = np.divmod(samples.astype(np.uint64), np.uint64(size))
    keys = splitmix(splitmix(np.full_like(passes, seed % 2**64)) + passes)
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64(2 ** int(half) - 1)
    todo = np.ones(values.shape, bool)
    while todo.any():
        left, right, key = values[todo] >> half, values[todo] & mask, keys[todo]
        for _ in range(ROUNDS):
            key = splitmix(key)
            left, right = right, left ^ (splitmix(right ^ key) & mask)
        values[todo] = left << half | right
        todo = values >= size
    return values.astype(np.int64)


def splitmix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step: each bit of the result depends on every bit of x."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
