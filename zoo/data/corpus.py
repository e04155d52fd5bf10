"""The settings that decide a corpus's tokens and splits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zoo.data.bpe import bpe_size
from zoo.data.sources import File, find, named_splits
from zoo.data.splits import TRAIN
from zoo.errors import ZooError

log = logging.getLogger(__name__)

HELD_OUT = ("val", "test")

Paths = str | Sequence[str]
Files = Mapping[str, list[File]]  # by split


@dataclass(frozen=True)
class Corpus:
    """The part of `TextData`'s arguments that preparation depends on."""

    paths: Mapping[str, list[str]]  # by split: `train`, and `val/NAME` or `test/NAME` if given
    tokenizer: str = "bytes"
    text_field: str = "text"
    val_share: float = 0.04
    test_share: float = 0.01

    def __post_init__(self) -> None:
        for split, paths in self.paths.items():
            if not paths or not all(paths):
                raise ZooError(
                    f"{setting_of(split)} is not set. Give a file, a folder or a glob, "
                    "or 'stdlib' for the embedded corpus."
                )
        for name, share in (("val_share", self.val_share), ("test_share", self.test_share)):
            if not 0 <= share < 1:
                raise ZooError(f"data.{name} must be at least 0 and below 1, not {share}.")
        if self.val_share + self.test_share >= 1:
            raise ZooError("data.val_share and data.test_share leave nothing to train on.")
        bpe_size(self.tokenizer)

    def files(self, ignore: Path) -> Files:
        """The files of `train`, and of every held-out set that has its own."""
        files = {name: find(paths, setting_of(name), ignore) for name, paths in self.paths.items()}
        for role, named in named_splits(files[TRAIN]).items():
            if role == TRAIN:
                files[TRAIN] = named
            elif not sets_of(role, self.paths):
                log.info("Files named like %s are the %s set.", named[0], role)
                files[f"{role}/{role}"] = named
        return files

    def shares(self, files: Files) -> dict[str, float]:
        """The held-out sets to take from the training files, because they have no files."""
        shares = zip(HELD_OUT, (self.val_share, self.test_share), strict=True)
        return {f"{role}/{role}": n for role, n in shares if n and not sets_of(role, files)}


def paths_by_split(
    train: Paths | None, **held_out: Paths | Mapping[str, Paths] | None
) -> dict[str, list[str]]:
    paths = {TRAIN: train or []}
    for role, given in held_out.items():
        if given is not None:
            sets = given if isinstance(given, Mapping) else {role: given}
            paths |= {f"{role}/{name}": value for name, value in sets.items()}
    return {split: [p] if isinstance(p, str) else list(p) for split, p in paths.items()}


def sets_of(role: str, splits: Mapping[str, object]) -> list[str]:
    """The names of the validation or test sets among the splits."""
    return [split.partition("/")[2] for split in splits if split.startswith(f"{role}/")]


def setting_of(split: str) -> str:
    role, _, name = split.partition("/")
    return "data.path" if split == TRAIN else f"data.{role}" + f".{name}" * (name != role)
