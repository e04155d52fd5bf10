"""Decide which text trains and which is held out, from content alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from operator import itemgetter

from zoo.data.formats import Block, Document, Reader
from zoo.data.sources import File

TRAIN = "train"
FEW = 100  # with fewer documents, whole ones would be a poor sample
DOMINANT = 0.1  # a document with more of the corpus than this is too large to hold out whole
ENOUGH = 20  # expected documents in the smallest split, beyond which chance is fair enough
MAX_SURVEY = 1_000_000
DRAWS = 1 << 32

Part = tuple[str, Iterable[Block]]  # a split, and a document or the piece of one that goes there


class Splitter:
    """Routes the documents of a corpus to splits.

    Args:
        sources: The files of `train`, and of each held-out set that was given explicitly.
        shares: The splits to take out of `train`, with their sizes.
    """

    def __init__(
        self, reader: Reader, sources: Mapping[str, Sequence[File]], shares: Mapping[str, float]
    ) -> None:
        self.reader, self.shares = reader, shares
        self.names = [*sources, *shares]
        # Ordered by content, so that renaming files changes nothing. Reading the start of every
        # file also finds a wrong field or a truncated shard before hours of work.
        self.files = [
            (split, file)
            for split, files in sources.items()
            for file in sorted(files, key=self._first_key)
        ]
        self._train_bytes = sum(file.size for file in sources[TRAIN])
        self._held_out = set(self._keys(held_out=True))
        self._limits = self._draw_limits() if shares else {}

    def parts(self, split: str, file: File) -> Iterator[Part]:
        """The file's text, by split. Each part must be used up before the next is taken."""
        dominates = file.kind in ("text", "tokens") and file.size > DOMINANT * self._train_bytes
        for document in self.reader.documents(file):
            if split != TRAIN:
                yield split, document.blocks
            elif document.key in self._held_out:
                continue
            elif self._limits is None or (dominates and self.shares):
                for name, pieces in groupby(self._cut(document), itemgetter(0)):
                    yield name, map(itemgetter(1), pieces)
            else:
                draw = document.key % DRAWS
                below = (name for name, limit in self._limits.items() if draw < limit)
                yield next(below, TRAIN), document.blocks

    def _first_key(self, file: File) -> int:
        return next((document.key for document in self.reader.documents(file)), 0)

    def _keys(self, held_out: bool) -> Iterator[int]:
        for split, file in self.files:
            if (split != TRAIN) == held_out:
                yield from (document.key for document in self.reader.documents(file))

    def _draw_limits(self) -> dict[str, float] | None:
        """A document goes to the first split whose limit is above its checksum; None if few."""
        enough = min(max(ENOUGH / min(self.shares.values()), FEW), MAX_SURVEY)
        seen = set()
        for key in self._keys(held_out=False):
            if key not in self._held_out:
                seen.add(key % DRAWS)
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

    def _cut(self, document: Document) -> Iterator[tuple[str, Block]]:
        """The document's blocks, with its end divided among the held-out splits."""
        length = sum(map(len, document.blocks))
        shares = list(self.shares.values())
        ends = [int(length * (1 - sum(shares[i:]))) for i in range(len(shares) + 1)]
        spans = list(zip([TRAIN, *self.shares], [0, *ends], ends, strict=False))
        offset = 0
        for block in document.blocks:
            for name, start, end in spans:
                if len(piece := block[max(start - offset, 0) : max(end - offset, 0)]):
                    yield name, piece
            offset += len(block)
