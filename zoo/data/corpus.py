"""The settings that decide a corpus's tokens and splits."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zoo.data import rules_1
from zoo.data.bpe import bpe_size
from zoo.data.file import File
from zoo.data.formats import DocumentReader
from zoo.data.names import split_by_name
from zoo.data.sources import find
from zoo.data.splits import TRAIN, Splitter, role_of
from zoo.errors import ZooError

log = logging.getLogger(__name__)

HELD_OUT = ("val", "test")

Paths = str | Sequence[str]
Files = Mapping[str, list[File]]  # by split


class Rules(NamedTuple):
    """One version of how a corpus is found, read and split."""

    find: Callable[[Sequence[str], str, Path], list[File]]
    split_by_name: Callable[[Sequence[File]], dict[str, list[File]]]
    reader: type[DocumentReader]
    splitter: type[Splitter]


RULES = {
    1: Rules(rules_1.find, rules_1.split_by_name, rules_1.DocumentReader, rules_1.Splitter),
    2: Rules(find, split_by_name, DocumentReader, Splitter),
}


@dataclass(frozen=True)
class Corpus:
    """The part of `TextData`'s arguments that preparation depends on."""

    paths: Mapping[str, list[str]]  # by split: `train`, and `val/NAME` or `test/NAME` if given
    tokenizer: str = "bytes"
    text_field: str = "text"
    val_share: float = 0.04
    test_share: float = 0.01
    split_rules: int = 2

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
        if self.split_rules not in RULES:
            raise ZooError(f"data.split_rules must be 1 or 2, not {self.split_rules}.")
        bpe_size(self.tokenizer)

    @property
    def rules(self) -> Rules:
        return RULES[self.split_rules]

    def settings(self) -> dict[str, Any]:
        """For the manifest. Release 0.2.0 had no `split_rules`, so the value 1 is left out."""
        return {k: v for k, v in asdict(self).items() if (k, v) != ("split_rules", 1)}

    def files(self, ignore: Path) -> Files:
        """The files of `train`, and of every held-out set that has its own."""
        files = {
            split: self.rules.find(paths, setting_of(split), ignore)
            for split, paths in self.paths.items()
        }
        for split, named in self.rules.split_by_name(files[TRAIN]).items():
            if split == TRAIN:
                files[TRAIN] = named
            elif not sets_of(role := role_of(split), self.paths):
                log.info("Files named like %s are the %s set.", named[0], role)
                files[split] = named
        return files

    def shares(self, files: Files) -> dict[str, float]:
        """The share of each held-out set that must be taken out of the training files."""
        shares = {}
        for role, share in zip(HELD_OUT, (self.val_share, self.test_share), strict=True):
            split = f"{role}/{role}"
            needed = any(split not in file.named_sets for file in files[TRAIN])
            if share and needed and not sets_of(role, self.paths):
                shares[split] = share
        return shares

    def splitter(self, files: Files, vocab_size: int, eos_id: int) -> Splitter:
        reader = self.rules.reader(self.text_field, vocab_size, eos_id)
        return self.rules.splitter(reader, files, self.shares(files))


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
    """The setting that names a split's files, for messages."""
    if split == TRAIN:
        return "data.path"
    role, _, name = split.partition("/")
    return f"data.{role}" if name == role else f"data.{role}.{name}"
