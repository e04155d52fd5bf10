"""Decide which text trains and which is held out, from each document alone.

A long document gives its end to the held-out sets. The end of a short one would be too short to
tell attention designs apart, so it goes whole to one split, which its checksum picks.

A split is named `train`, or `ROLE/NAME` where the role is `val` or `test`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter

from zoo.data.file import File
from zoo.data.formats import Block, Document, DocumentReader

TRAIN = "train"
LONG = 8192  # characters, or a shard's tokens
DRAWS = 1 << 32  # a document's key modulo this is its CRC-32, which serves as a random draw

Part = tuple[str, Iterable[Block]]  # a split, and a document or the piece of one that goes there
Shares = dict[str, float]  # by split


def role_of(split: str) -> str:
    return split.partition("/")[0]


class Splitter:
    """Routes the documents of a corpus to splits.

    Args:
        sources: The files of `train`, and of each held-out set that has its own.
        shares: The splits to take out of `train`, with their sizes.
    """

    def __init__(
        self, reader: DocumentReader, sources: Mapping[str, Sequence[File]], shares: Shares
    ) -> None:
        self.reader, self.shares = reader, shares
        self.names = list(dict.fromkeys([*sources, *shares]))
        # Ordered by content, so that renaming files changes nothing. Reading the start of every
        # file also finds a wrong field or a truncated shard before hours of work.
        self.files = [
            (split, file)
            for split, files in sources.items()
            for file in sorted(files, key=self._first_key)
        ]
        self._held_out = {
            document.key
            for split, file in self.files
            if split != TRAIN
            for document in reader.documents(file)
            if document.key
        }
        self._one_document = self._is_one_document(sources[TRAIN])
        self._given_elsewhere = self._survey_uneven_shares(sources[TRAIN])

    def parts(self, split: str, file: File) -> Iterator[Part]:
        """The file's text, by split. Each part must be used up before the next is taken."""
        own = self._shares_of(file)
        for document in self.reader.documents(file):
            if split != TRAIN:
                yield split, document.blocks
            elif document.key not in self._held_out:
                yield from self._route(document, own, file)

    def _route(self, document: Document, shares: Shares, file: File) -> Iterable[Part]:
        if more := self._given_elsewhere.get(document.key):
            shares = {name: n for name, n in self.shares.items() if name in more or name in shares}
        if shares and ((length := length_of(document)) >= LONG or self._one_document):
            return cut(document, length, shares)
        return [(_drawn(document, shares), document.blocks)]

    def _first_key(self, file: File) -> int:
        return next((document.key for document in self.reader.documents(file)), 0)

    def _is_one_document(self, files: Sequence[File]) -> bool:
        """A lone document gives its end however short it is: nothing else could be held out."""
        keys = (d.key for file in files for d in self.reader.documents(file) if d.key)
        first = next(keys, None)
        return all(key == first for key in keys)

    def _shares_of(self, file: File) -> Shares:
        return {name: share for name, share in self.shares.items() if name not in file.named_sets}

    def _survey_uneven_shares(self, files: Sequence[File]) -> dict[int, set[str]]:
        """By key, the held-out sets that a document gives to, where only some files give to them.

        A file with a named set beside it gives no share. A copy there must still be split alike.
        """
        uneven = {name for file in files for name in file.named_sets if name in self.shares}
        given: dict[int, set[str]] = {}
        for file in files:
            if names := uneven.difference(file.named_sets):
                for document in self.reader.documents(file):
                    if length_of(document) >= LONG or _drawn(document, self.shares) != TRAIN:
                        given.setdefault(document.key, set()).update(names)
        return given


def length_of(document: Document) -> int:
    return sum(map(len, document.blocks)) - len(document.end)


def cut(document: Document, length: int, shares: Shares) -> Iterator[Part]:
    """The document, with its end divided among the held-out splits."""
    sizes = list(shares.values())
    ends = [int(length * (1 - sum(sizes[i:]))) for i in range(len(sizes) + 1)]
    spans = list(zip([TRAIN, *shares], [0, *ends], ends, strict=False))

    def pieces() -> Iterator[tuple[str, Block]]:
        offset = 0
        for block in document.blocks:
            for name, start, end in spans:
                if len(piece := block[max(start - offset, 0) : max(end - offset, 0)]):
                    yield name, piece
            offset += len(block)

    for name, group in groupby(pieces(), itemgetter(0)):
        yield name, chain(map(itemgetter(1), group), document.end)


def _drawn(document: Document, shares: Shares) -> str:
    """The split of a short document. Its checksum is a point from 0 to 1; the shares lie near 1."""
    from_end = 1 - document.key % DRAWS / DRAWS
    for name, share in reversed(shares.items()):
        if (from_end := from_end - share) <= 0:
            return name
    return TRAIN
