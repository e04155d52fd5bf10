"""Read the documents of one file, in any format, a block at a time."""

import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from zoo.data.sources import File
from zoo.errors import ZooError, suggest

BLOCK = 1 << 18  # characters or tokens
MAX_LINE = 1 << 28  # characters in one line of JSON Lines, which is parsed whole
LLMC_HEADER = 1024
LLMC_FORMATS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version

Block = Any  # a str, or an array of the ids in a token shard


class Document(NamedTuple):
    """A text file, a record or a token shard. Never empty."""

    key: int  # the length and CRC-32 of the first block, so the same for every copy
    blocks: Iterable[Block]  # can be iterated more than once


@dataclass(frozen=True)
class Reader:
    text_field: str
    vocab_size: int

    def documents(self, file: File) -> Iterator[Document]:
        if file.kind == "text":
            return _whole(partial(_text_blocks, file))
        if file.kind == "tokens":
            return _whole(partial(self._token_blocks, file))
        if file.kind == "jsonl":
            return self._records(file, "line", _json_lines(file))
        return self._records(file, "row", self._parquet_rows(file))

    def _records(
        self, file: File, unit: str, records: Iterable[tuple[int, Any]]
    ) -> Iterator[Document]:
        for number, record in records:
            text = record.get(self.text_field) if isinstance(record, dict) else None
            if not isinstance(text, str):
                raise file.error(self._no_text(record), f"{unit} {number}")
            blocks = [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]
            try:
                keys = [_key(block) for block in blocks]
            except UnicodeEncodeError as error:
                problem = f"{error.object[error.start]!a} is half of a character."
                raise file.error(problem, f"{unit} {number}") from error
            if blocks:
                yield Document(keys[0], blocks)

    def _no_text(self, record: Any) -> str:
        field = self.text_field
        if not isinstance(record, dict):
            return f"expected one object per line, with the field '{field}' (data.text_field)."
        if field not in record:
            return f"there is no field '{field}' (data.text_field). {suggest(field, record)}"
        return f"the field '{field}' (data.text_field) is {record[field]!r:.40}, not text."

    def _parquet_rows(self, file: File) -> Iterator[tuple[int, Any]]:
        import pyarrow.parquet

        with _open(file) as stream:
            # With these settings, memory does not depend on the size of a row group.
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)
            if self.text_field not in table.schema_arrow.names:
                raise file.error(self._no_text(dict.fromkeys(table.schema_arrow.names)))
            batches = table.iter_batches(256, columns=[self.text_field], use_threads=False)
            texts = (text for batch in batches for text in batch.column(0).to_pylist())
            yield from enumerate(({self.text_field: text} for text in texts), 1)

    def _token_blocks(self, file: File) -> Iterator[np.ndarray]:
        if file.codec:
            raise file.error("decompress token shards first.")
        with _open(file) as stream:
            dtype, done = _shard_header(file, stream), 0
            while data := stream.read(BLOCK * dtype.itemsize):
                ids = np.frombuffer(data, dtype)
                if ids.max() >= self.vocab_size:
                    at = int(np.argmax(ids >= self.vocab_size))
                    raise file.error(
                        f"id {ids[at]} is beyond the vocabulary of {self.vocab_size}. Set "
                        "data.tokenizer to the shard's own, such as openai-community/gpt2.",
                        f"token {done + at + 1}",
                    )
                done += len(ids)
                yield ids


def _key(block: Block) -> int:
    return len(block) << 32 | zlib.crc32(block.encode() if isinstance(block, str) else block)


@dataclass(frozen=True)
class _Reread:
    read: Callable[[], Iterator[Block]]

    def __iter__(self) -> Iterator[Block]:
        return self.read()


def _whole(read: Callable[[], Iterator[Block]]) -> Iterator[Document]:
    """A file as one document, which is kept in memory only if it is a single block."""
    if head := list(islice(read(), 2)):
        yield Document(_key(head[0]), head if len(head) == 1 else _Reread(read))


@contextmanager
def _open(file: File) -> Iterator[IO[bytes]]:
    """The decompressed bytes. Whatever fails while they are read is reported against the file."""
    try:
        with file.fs.open(file.path, "rb") as stream:
            if file.codec:
                import pyarrow

                stream = pyarrow.CompressedInputStream(stream, file.codec)
            yield stream
    except ZooError:
        raise
    except UnicodeDecodeError as error:
        place = None if file.kind == "parquet" else f"line {_first_bad_line(file)}"
        raise file.error("the text is not UTF-8. Save it as UTF-8.", place) from error
    except (OSError, ValueError) as error:  # pyarrow's errors derive from these
        raise file.error(f"cannot be read: {error}") from error


def _text_blocks(file: File, errors: str = "strict") -> Iterator[str]:
    with _open(file) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors)
        block = text.read(BLOCK)
        if errors == "strict" and "\0" in block[:64]:  # UTF-16 can pass for UTF-8
            raise file.error("the text is not UTF-8. Save it as UTF-8.", "line 1")
        while block:
            yield block
            block = text.read(BLOCK)


def _first_bad_line(file: File) -> int:
    line = 1
    for block in _text_blocks(file, errors="surrogateescape"):
        bad = re.search("[\udc80-\udcff]", block)
        line += block.count("\n", 0, bad.start() if bad else None)
        if bad:
            break
    return line


def _json_lines(file: File) -> Iterator[tuple[int, Any]]:
    with _open(file) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig")
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise file.error(f"longer than {MAX_LINE:,} characters.", f"line {number}")
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = f"not one JSON object on one line ({getattr(error, 'msg', error)})."
                raise file.error(problem, f"line {number}") from error
            yield number, record


def _shard_header(file: File, stream: IO[bytes]) -> np.dtype:
    """Check a shard's size, move to its first token, and return the type of its ids."""
    head = stream.read(12).ljust(12, b"\0")
    magic, version, count = np.frombuffer(head, "<i4").tolist()
    if magic not in {known for known, _ in LLMC_FORMATS}:  # nanoGPT's has no header
        if file.size % 2:
            raise file.error("the shard is truncated within a token.", f"byte {file.size}")
        stream.seek(0)
        return np.dtype("<u2")
    if (magic, version) not in LLMC_FORMATS:
        raise file.error(f"llm.c shards of version {version} are not supported.", "header")
    dtype = np.dtype(LLMC_FORMATS[magic, version])
    if file.size != (expected := LLMC_HEADER + count * dtype.itemsize):
        state = "is truncated" if file.size < expected else "is too long"
        problem = f"the shard {state}: its header promises {count} tokens in {expected} bytes."
        raise file.error(problem, f"byte {file.size}")
    stream.seek(LLMC_HEADER)
    return dtype
