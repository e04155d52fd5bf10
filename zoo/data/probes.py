"""Synthetic recall tasks, which show what a small cache or sparse routing forgets.

Only the answers are scored. A sequence is a pure function of its set and its number, so nothing is
stored and training never repeats one.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from zoo.data.batch import IGNORE, Batch
from zoo.data.splits import TRAIN
from zoo.data.tokenizer import ByteTokenizer
from zoo.data.windows import mix
from zoo.errors import ZooError, suggest

PREFIX = "probe:"
_SEQUENCES = {"train": 2**32, "val": 2**12, "test": 2**12}
_SYMBOLS = 127  # keys count from 1 and values from 128, and 0 fills the rest
_MARK, _DIGITS, _LETTERS = ord("#"), ord("0"), ord("a")

Random = Callable[[int], np.ndarray]
"""Gives each row that many new non-negative integers."""


class Size(NamedTuple):
    tokens: int
    documents: int


@dataclass(frozen=True)
class Probe:
    """`probe:recall[:PAIRS]` or `probe:passkey[:DIGITS]`, in the shape of prepared data."""

    task: str
    size: int
    seq_len: int
    tokenizer = ByteTokenizer()
    folder = None

    @classmethod
    def parse(cls, spec: str, seq_len: int) -> "Probe":
        task, _, given = spec.removeprefix(PREFIX).partition(":")
        most = {"recall": min(seq_len // 4, _SYMBOLS), "passkey": seq_len // 8 - 1}
        if task not in most:
            raise ZooError(f"data.path: there is no probe '{task}'. {suggest(task, most)}")
        default = {"recall": min(most[task], 32), "passkey": 4}[task]
        size = int(given) if given.isdecimal() else 0 if given else default
        if not 1 <= size <= most[task]:
            raise ZooError(
                f"data.path: {spec} needs a size from 1 to {max(most[task], 1)}, "
                f"or a data.seq_len above {seq_len}."
            )
        return cls(task, size, seq_len)

    @property
    def fingerprint(self) -> str:
        return f"{PREFIX}{self.task}:{self.size} at {self.seq_len} tokens"

    @property
    def placements(self) -> dict[str, tuple[int, float] | None]:
        """Each set's length and depth, or None where they vary or do not apply."""
        if self.task == "recall":
            return dict.fromkeys([TRAIN, "val/val", "test/test"])
        grid = [(self.seq_len // part, depth) for part in (4, 2, 1) for depth in (0, 0.5, 1)]
        return {TRAIN: None} | {
            f"{role}/length_{length}_depth_{100 * depth:03.0f}": (length, depth)
            for role in ("val", "test")
            for length, depth in grid
        }

    @property
    def splits(self) -> dict[str, Size]:
        counts = {name: _SEQUENCES[name.partition("/")[0]] for name in self.placements}
        return {name: Size(count * self.seq_len + 1, count) for name, count in counts.items()}


@dataclass(frozen=True)
class ProbeWindows(Dataset[Batch]):
    """One set's sequences by number. Numbers past its end are filler, as with text."""

    probe: Probe
    name: str

    def __getitem__(self, numbers: np.ndarray) -> Batch:
        probe, state = (
            self.probe,
            mix(numbers.astype(np.uint64) ^ np.uint64(zlib.crc32(self.name.encode()) << 32)),
        )

        def random(count: int) -> np.ndarray:
            nonlocal state
            state = mix(state)
            return (
                mix(state[:, None] + mix(np.arange(count, dtype=np.uint64))) >> np.uint64(1)
            ).astype(np.int64)

        if probe.task == "recall":
            tokens, targets = _recall(random, probe.seq_len, probe.size, self.name == TRAIN)
        else:
            tokens, targets = _passkey(
                random, probe.seq_len, probe.size, probe.placements[self.name]
            )
        targets[numbers >= probe.splits[self.name].documents] = IGNORE
        answers = torch.from_numpy(targets)
        return Batch(
            tokens=torch.from_numpy(tokens), targets=answers, target_bytes=(answers >= 0).long()
        )


def _recall(random: Random, length: int, pairs: int, easier: bool) -> tuple[np.ndarray, np.ndarray]:
    """Multi-query associative recall, after Arora et al. (arXiv 2312.04927).

    The first half opens with key, value, key, value... Every token of the second half is one of
    those keys, and its target is that key's value. With `easier`, rows have any number of pairs up
    to `pairs`: without short rows, training stays at guessing for many times as long.
    """
    symbols = min(max(32, 2 * pairs), _SYMBOLS)
    keys = 1 + random(symbols).argsort(axis=1)[:, :pairs]
    values = 1 + _SYMBOLS + random(pairs) % symbols
    count = 1 + random(1) % pairs if easier else pairs
    listed = np.stack([keys, values], axis=2) * (np.arange(pairs) < count)[..., None]
    tokens, targets = np.zeros((len(keys), length), np.int64), np.full((len(keys), length), IGNORE)
    tokens[:, : 2 * pairs] = listed.reshape(len(keys), -1)
    asked = random(length - length // 2) % count
    tokens[:, length // 2 :] = np.take_along_axis(keys, asked, axis=1)
    targets[:, length // 2 :] = np.take_along_axis(values, asked, axis=1)
    return tokens, targets


def _passkey(
    random: Random, length: int, digits: int, placement: tuple[int, float] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Random letters hide `#` and some digits, which a second `#` asks for at the end."""
    text = _LETTERS + random(length + 1) % 26
    key = np.insert(_DIGITS + random(digits) % 10, 0, _MARK, axis=1)
    if placement is None:
        end = length // 4 + random(1) % (length - length // 4 + 1)
        hidden = random(1) % (end - 2 * digits)
    else:
        end = np.full((len(text), 1), placement[0])
        hidden = (placement[1] * (end - 2 * digits - 1)).astype(np.int64)
    span, targets = np.arange(digits + 1), np.full((len(text), length), IGNORE)
    np.put_along_axis(text, hidden + span, key, axis=1)
    np.put_along_axis(text, end - digits + span, key, axis=1)
    np.put_along_axis(targets, end - digits + span[:-1], key[:, 1:], axis=1)
    return text[:, :-1].copy(), targets
