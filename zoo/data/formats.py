"""Read the documents of one file, in any format, a block at a time."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np

from zoo.data import records
from zoo.data.file import File
from zoo.data.opening import not_text, open_bytes, open_text
from zoo.data.shards import Shard

BLOCK = 1 << 18  # characters or tokens

Block = Any  # a str, or an array of the ids in a token shard


class Document(NamedTuple):
    """A text file, a record, or a shard's tokens up to an end token. Never empty."""

    key: int  # the length and CRC-32 of the first block, so the same for every copy; 0 if blank
    blocks: Iterable[Block]  # can be iterated more than once
    end: tuple[Block, ...] = ()  # the end token, if it is the last of a shard's blocks


@dataclass(frozen=True)
class DocumentReader:
    """Gives the same documents, with the same keys, for a text in any format."""

    text_field: str
    vocab_size: int
    eos_id: int

    shard_type: ClassVar[type[Shard]] = Shard

    def documents(self, file: File) -> Iterator[Document]:
        if file.kind == "text":
            return self._whole(partial(_text_blocks, file))
        if file.kind == "tokens":
            return self._shard_documents(file)
        return self._records(file)

    def _key(self, block: Block) -> int:
        """Ignores outer blanks: editors add a last newline, and tables often strip it."""
        return checksum(block.strip()[: BLOCK // 2])

    def _as_in_a_file(self, text: str) -> str:
        """A record's text as a text file would be read: no byte-order mark, and LF line ends."""
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text.removeprefix("\ufeff")

    def _whole(self, read: Callable[[], Iterator[Block]]) -> Iterator[Document]:
        """A file as one document, which is kept in memory only if it is a single block."""
        if head := list(islice(read(), 2)):
            yield Document(self._key(head[0]), head if len(head) == 1 else _Reread(read))

    def _records(self, file: File) -> Iterator[Document]:
        for unit, number, text in records.values(file, self.text_field):
            if not isinstance(text, str):
                problem = f"the field '{self.text_field}' (data.text_field) is {text!r:.40}"
                raise file.error(f"{problem}, not text.", f"{unit} {number}")
            text = self._as_in_a_file(text)
            blocks = [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]
            try:
                keys = [self._key(block) for block in blocks]
            except UnicodeEncodeError as error:
                problem = f"{error.object[error.start]!a} is half of a character."
                raise file.error(problem, f"{unit} {number}") from error
            if blocks:
                yield Document(keys[0], blocks)

    def _shard_documents(self, file: File) -> Iterator[Document]:
        end, start = (np.array([self.eos_id]),), 0
        dtype = np.min_scalar_type(self.vocab_size - 1)  # so that no key depends on a file's width
        with self._open_shard(file) as shard:
            while start < shard.length:
                ids, first = shard.read(start, BLOCK).astype(dtype, copy=False), 0
                for last in np.flatnonzero(ids == self.eos_id).tolist():
                    yield Document(checksum(ids[first:last]), (ids[first : last + 1],), end)
                    first = last + 1
                if not first:  # a document longer than a block, or one without an end token
                    stop = self._document_end(shard, start + len(ids))
                    blocks = _Reread(partial(self._token_blocks, file, start, stop))
                    yield Document(checksum(ids), blocks, end if stop else ())
                    first = (stop or shard.length) - start
                start += first

    def _document_end(self, shard: Shard, start: int) -> int | None:
        for at in range(start, shard.length, BLOCK):
            if len(ends := np.flatnonzero(shard.read(at, BLOCK) == self.eos_id)):
                return at + int(ends[0]) + 1
        return None

    def _token_blocks(self, file: File, start: int, stop: int | None) -> Iterator[np.ndarray]:
        with self._open_shard(file) as shard:
            stop = stop or shard.length
            for at in range(start, stop, BLOCK):
                yield shard.read(at, min(BLOCK, stop - at))

    @contextmanager
    def _open_shard(self, file: File) -> Iterator[Shard]:
        with open_bytes(file) as stream:
            yield self.shard_type(file, stream, self.vocab_size)


def checksum(block: Block) -> int:
    return len(block) << 32 | zlib.crc32(block.encode() if isinstance(block, str) else block)


@dataclass(frozen=True)
class _Reread:
    """The blocks of a long document, read from its file again for each iteration."""

    read: Callable[[], Iterator[Block]]

    def __iter__(self) -> Iterator[Block]:
        return self.read()


def _text_blocks(file: File) -> Iterator[str]:
    with open_text(file) as text:
        block = text.read(BLOCK)
        if block.count("\0", 0, 64) > 1:  # UTF-16 and archives can pass for UTF-8
            raise not_text(file, "it starts with several NULs, so it is not UTF-8 text", "line 1")
        while block:
            yield block
            block = text.read(BLOCK)
