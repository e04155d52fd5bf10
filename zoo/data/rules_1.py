"""`data.split_rules: 1`: how release 0.2.0 found, read and split a corpus.

Its runs resume only on the very same tokens, so none of this may change, faults included.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path, PurePosixPath

import numpy as np

from zoo.data import formats, shards, sources, splits
from zoo.data.file import File, Kind
from zoo.data.formats import Block, Document
from zoo.data.splits import DRAWS, TRAIN, Part, Shares
from zoo.errors import ZooError

IN_FOLDERS = re.compile(r".+\.(txt|text|md|rst|jsonl|ndjson|json|parquet|bin)(\.(gz|bz2|zst))?")
SPLIT_WORDS = {"val/val": {"val", "valid", "validation", "dev"}, "test/test": {"test"}}
FEW = 100  # with fewer documents, each gives its end
DOMINANT = 0.1  # so does a file with more of the corpus than this
ENOUGH = 20  # expected documents in the smallest split, below which they are counted out
MAX_SURVEY = 1_000_000


class _File(File):
    @property
    def kind(self) -> Kind:
        return "text" if super().kind == "csv" else super().kind


def find(paths: Sequence[str], setting: str, ignore: Path) -> list[File]:
    files: dict[str, File] = {}
    for path in paths:
        if path == sources.STDLIB:
            found = list(sources.stdlib(setting))
        elif not (found := _corpus(sources.Source(path, setting, ignore))):
            raise ZooError(f"{setting}: {path} has no files that data.split_rules 1 reads.")
        files |= {str(file): _File(**vars(file)) for file in found}
    return [files[name] for name in sorted(files)]


def _corpus(source: sources.Source) -> list[File]:
    matches = [m for m in source.matches if not (source.is_glob and sources.hidden(m["name"]))]
    named, inside = source.files(matches)
    names = (PurePosixPath(file.path.lower()) for file in inside)
    kept = [
        file
        for file, name in zip(inside, names, strict=True)
        if IN_FOLDERS.fullmatch(name.name) and name.stem != "readme"
    ]
    return named + ([file for file in kept if file.kind == "tokens"] or kept)


def split_by_name(files: Sequence[File]) -> dict[str, list[File]]:
    root = os.path.commonpath([PurePosixPath("/", file.path).parent for file in files])
    words = [
        set(re.findall("[a-z]+", str(PurePosixPath("/", file.path).relative_to(root)).lower()))
        for file in files
    ]
    if not any(TRAIN in found for found in words):
        return {TRAIN: list(files)}
    named: dict[str, list[File]] = {}
    for file, found in zip(files, words, strict=True):
        held_out = (split for split, names in SPLIT_WORDS.items() if found & names)
        named.setdefault(TRAIN if TRAIN in found else next(held_out, TRAIN), []).append(file)
    return named | {TRAIN: [replace(file, named_sets=tuple(named)) for file in named[TRAIN]]}


class _Shard(shards.Shard):
    def _headerless_type(self, head: bytes) -> np.dtype:
        return np.dtype("<u2")


class DocumentReader(formats.DocumentReader):
    shard_type = _Shard

    def _key(self, block: Block) -> int:
        return formats.checksum(block)

    def _as_in_a_file(self, text: str) -> str:
        return text

    def _shard_documents(self, file: File) -> Iterator[Document]:
        return self._whole(partial(self._token_blocks, file, 0, None))


class Splitter(splits.Splitter):
    def __init__(
        self, reader: formats.DocumentReader, sources: Mapping[str, Sequence[File]], shares: Shares
    ) -> None:
        super().__init__(reader, sources, shares)
        self._train_bytes = sum(file.size for file in sources[TRAIN])
        self._limits = self._draw_limits() if shares else {}

    def _route(self, document: Document, shares: Shares, file: File) -> Iterable[Part]:
        dominates = file.size > DOMINANT * self._train_bytes and file.kind in ("text", "tokens")
        if self._limits is None or (dominates and shares):
            return splits.cut(document, splits.length_of(document), shares)
        below = (name for name, limit in self._limits.items() if document.key % DRAWS < limit)
        return [(next(below, TRAIN), document.blocks)]

    def _draw_limits(self) -> dict[str, float] | None:
        """A document goes to the first split whose limit is above its checksum; None if few."""
        enough = min(max(ENOUGH / min(self.shares.values()), FEW), MAX_SURVEY)
        files = (file for split, file in self.files if split == TRAIN)
        seen = set()
        for document in (document for file in files for document in self.reader.documents(file)):
            if document.key not in self._held_out:
                seen.add(document.key % DRAWS)
            if len(seen) >= enough:
                ends = accumulate(self.shares.values())
                return {name: end * DRAWS for name, end in zip(self.shares, ends, strict=True)}
        if len(seen) < FEW:
            return None
        draws = sorted(seen)
        counts = accumulate(max(1, round(share * len(draws))) for share in self.shares.values())
        return {
            name: draws[min(n, len(draws) - 1)] for name, n in zip(self.shares, counts, strict=True)
        }
