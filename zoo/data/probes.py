"""Synthetic recall tasks, which show what a small cache or sparse routing forgets.

Only the answers are scored. A sequence is a pure function of its set and its number, so nothing is
stored and training never repeats one.
"""

import json
import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from zoo.data import probe_tasks
from zoo.data.batch import IGNORE, Batch
from zoo.data.splits import TRAIN, role_of
from zoo.data.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer
from zoo.data.windows import splitmix
from zoo.errors import ZooError, suggest

PREFIX = "probe:"
_SEQUENCES = {"train": 2**32, "val": 2**12, "test": 2**12}
_PASSKEY_DIGITS = 4


class _Listing(NamedTuple):
    """A task that lists entries and then asks about them.

    Attributes:
        rows: Draws the tokens and targets.
        defaults: Its sizes, by name. The first is lowered to fit a short sequence.
        tokens: From the other sizes, the tokens that are listed for each unit of the first.
        keys: From all the sizes, how many different keys a row has.
    """

    rows: Callable[..., probe_tasks.Rows]
    defaults: dict[str, int]
    tokens: Callable[..., int]
    keys: Callable[..., int] = lambda size, *_: size


_LISTINGS = {
    "recall": _Listing(probe_tasks.recall, {"PAIRS": 32}, lambda: 2),
    "overwrite": _Listing(probe_tasks.overwrite, {"KEYS": 16, "WRITES": 3}, lambda n: 2 * n),
    "compound": _Listing(
        probe_tasks.compound, {"PAIRS": 36}, lambda: 3, lambda n: 2 * probe_tasks.side_for(n)
    ),
    "hops": _Listing(probe_tasks.hops, {"CHAINS": 8, "HOPS": 2}, lambda n: 3 * n, operator.mul),
}


class Size(NamedTuple):
    tokens: int
    documents: int


@dataclass(frozen=True)
class Probe:
    """`probe:TASK[:SIZE...]`. It has the attributes of `Prepared` that the datamodule reads."""

    task: str
    sizes: tuple[int, ...]
    seq_len: int
    folder = None

    @classmethod
    def parse(cls, spec: str, seq_len: int) -> "Probe":
        task, *given = spec.removeprefix(PREFIX).removesuffix(":").split(":")
        if task not in (known := [*_LISTINGS, "passkey"]):
            raise ZooError(f"data.path: there is no probe '{task}'. {suggest(task, known)}")
        listing = _LISTINGS.get(task)
        defaults = listing.defaults if listing else {"DIGITS": _PASSKEY_DIGITS}
        if len(given) > len(defaults) or not all(x.isdecimal() and int(x) for x in given):
            raise ZooError(
                f"data.path: {spec} needs a size of 1 or more after each colon, as in "
                f"{':'.join([PREFIX + task, *defaults])}."
            )
        size, *others = *map(int, given), *list(defaults.values())[len(given) :]
        most = seq_len // 2 // listing.tokens(*others) if listing else seq_len // 8 - 1
        if listing and not given:
            size = min(size, most)
        if not 1 <= size <= most:
            advice = f"a size from 1 to {most}, or " if most > 0 else ""
            raise ZooError(f"data.path: {spec} needs {advice}a data.seq_len above {seq_len}.")
        return cls(task, (size, *others), seq_len)

    @property
    def fingerprint(self) -> str:
        return f"{PREFIX}{self.task}:{':'.join(map(str, self.sizes))} at {self.seq_len} tokens"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Bytes, unless there are too many keys for those. Then each id is a word: its number."""
        listing = _LISTINGS.get(self.task)
        ids = probe_tasks.vocabulary(listing.keys(*self.sizes) if listing else 0)
        if ids == ByteTokenizer.vocab_size:
            return ByteTokenizer()
        words = {"type": "WordLevel", "vocab": {str(n): n for n in range(ids)}, "unk_token": "0"}
        source = json.dumps({"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}})
        return JsonTokenizer(f"{ids} symbols", source, ByteTokenizer.eos_id)

    @property
    def placements(self) -> dict[str, tuple[int, float] | None]:
        """By split, the passkey's length and depth. None if they vary, and in other tasks."""
        if self.task in _LISTINGS:
            return dict.fromkeys([TRAIN, "val/val", "test/test"])
        grid = [(self.seq_len // part, depth) for part in (4, 2, 1) for depth in (0, 0.5, 1)]
        return {TRAIN: None} | {
            f"{role}/length_{length}_depth_{100 * depth:03.0f}": (length, depth)
            for role in ("val", "test")
            for length, depth in grid
        }

    @property
    def splits(self) -> dict[str, Size]:
        counts = {name: _SEQUENCES[role_of(name)] for name in self.placements}
        return {name: Size(count * self.seq_len + 1, count) for name, count in counts.items()}


@dataclass(frozen=True)
class ProbeWindows(Dataset[Batch]):
    """One set's sequences by number. Numbers past its end are filler, as with text."""

    probe: Probe
    name: str

    def __getitem__(self, numbers: np.ndarray) -> Batch:
        probe, salt = self.probe, np.uint64(zlib.crc32(self.name.encode()) << 32)
        state = splitmix(numbers.astype(np.uint64) ^ salt)

        def random(count: int) -> np.ndarray:
            nonlocal state
            state = splitmix(state)
            bits = splitmix(state[:, None] + splitmix(np.arange(count, dtype=np.uint64)))
            return (bits >> np.uint64(1)).astype(np.int64)

        if listing := _LISTINGS.get(probe.task):
            tokens, targets = listing.rows(random, probe.seq_len, self.name == TRAIN, *probe.sizes)
        else:
            (digits,), placement = probe.sizes, probe.placements[self.name]
            tokens, targets = probe_tasks.passkey(random, probe.seq_len, digits, placement)
        targets[numbers >= probe.splits[self.name].documents] = IGNORE
        answers = torch.from_numpy(targets)
        return Batch(
            tokens=torch.from_numpy(tokens), targets=answers, target_bytes=(answers >= 0).long()
        )
