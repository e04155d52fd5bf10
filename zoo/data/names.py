"""Splits that a data set declares by the names of its files and folders, as on the hub.

The hub takes any name with a split's word in it. That would hold out a novel for its title, so here
a name counts only beside the name of another split.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from zoo.data.file import KINDS, File
from zoo.data.splits import TRAIN

KEYWORDS = {
    TRAIN: {"train", "training"},
    "val/val": {"validation", "valid", "val", "dev"},
    "test/test": {"test", "testing", "eval", "evaluation"},
}
DELIMITERS = re.compile(r"[-._ 0-9]+")
SHARD_NUMBER = re.compile(r"\d+-of-\d+.*")  # a checksum may follow it


class Name(NamedTuple):
    """The name of a file or a folder, with a split's word in it."""

    split: str
    other_words: tuple[str, ...]

    def pairs_with(self, other: "Name") -> bool:
        """`wiki.train` pairs with `wiki.test`, and a bare `train` with any held-out name."""
        bare = not self.other_words or not other.other_words
        alike = bare or self.other_words == other.other_words
        return alike and (self.split == TRAIN) != (other.split == TRAIN)


def split_by_name(files: Sequence[File]) -> dict[str, list[File]]:
    """The files by split. Each training file says which held-out sets lie beside it."""
    names = [list(_names(file)) for file in files]
    by_folder = defaultdict(set)
    for folder, name in (entry for each in names for entry in each):
        by_folder[folder].add(name)
    partners = {
        (folder, name): sorted({other.split for other in beside if name.pairs_with(other)})
        for folder, beside in by_folder.items()
        for name in beside
    }
    splits: dict[str, list[File]] = {split: [] for split in KEYWORDS}
    for file, entries in zip(files, names, strict=True):
        # The outermost name decides, so that train/test.txt is for training beside a test/.
        match next(filter(partners.get, entries), None):
            case None:
                splits[TRAIN].append(file)
            case (folder, name) if name.split == TRAIN:
                splits[TRAIN].append(replace(file, named_sets=tuple(partners[folder, name])))
            case (_, name):
                splits[name.split].append(file)
    # Nobody calls a book `validation.txt`, so a file with such a name needs no partner.
    bare = {file: split for file in splits[TRAIN] if (split := _bare_split(file)) != TRAIN}
    if len(bare) < len(splits[TRAIN]):
        splits[TRAIN] = [file for file in splits[TRAIN] if file not in bare]
        for file, split in bare.items():
            splits[split].append(file)
    return {split: found for split, found in splits.items() if found or split == TRAIN}


def _bare_split(file: File) -> str:
    """The split of a file named like `test.txt`, unless a folder above it names a split too."""
    match list(_names(file)):
        case [(folder, Name(split, ()))] if folder == file.path.rpartition("/")[0]:
            return split
    return TRAIN


def _names(file: File) -> Iterator[tuple[str, Name]]:
    """Each name on the file's path, from its source down, with the folder that holds it."""
    path = file.path.rpartition(".")[0] if file.codec else file.path
    parts = (path.rpartition(".")[0] if file.suffix in KINDS else path).split("/")
    for depth in range(file.depth, len(parts)):
        words = list(filter(None, DELIMITERS.split(SHARD_NUMBER.sub("", parts[depth]))))
        if len(words) == 1:  # among other words, a capital marks a title
            words = [words[0].lower()]
        for split, keywords in KEYWORDS.items():
            if keywords.intersection(words):
                other_words = tuple(word for word in words if word not in keywords)
                yield "/".join(parts[:depth]), Name(split, other_words)
                break
