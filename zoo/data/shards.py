"""Read the ids in a token shard: llm.c's, or one without a header such as nanoGPT's."""

from typing import IO

import numpy as np

from zoo.data.file import File

LLMC_HEADER = 1024
LLMC_FORMATS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
SAMPLE = 1 << 16  # bytes that tell the width of a headerless shard's ids


class Shard:
    """An open shard, whose ids are checked as they are read."""

    def __init__(self, file: File, stream: IO[bytes], vocab_size: int) -> None:
        if file.codec:
            raise file.error("decompress token shards first.")
        self._file, self._stream, self._vocab_size = file, stream, vocab_size
        head = stream.read(SAMPLE)
        magic, version, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
        if magic in {known for known, _ in LLMC_FORMATS}:
            self._offset, self._dtype = LLMC_HEADER, self._declared_type(magic, version, count)
        else:
            self._offset, self._dtype = 0, self._headerless_type(head)
        self.length, rest = divmod(file.size - self._offset, self._dtype.itemsize)
        if rest:
            problem = f"the shard is truncated within a {8 * self._dtype.itemsize}-bit token."
            raise file.error(problem, f"byte {file.size}")

    def read(self, start: int, count: int) -> np.ndarray:
        self._stream.seek(self._offset + start * self._dtype.itemsize)
        ids = np.frombuffer(self._stream.read(count * self._dtype.itemsize), self._dtype)
        if ids.max() >= self._vocab_size:
            at = int(np.argmax(ids >= self._vocab_size))
            raise self._file.error(
                f"id {ids[at]} is beyond the vocabulary of {self._vocab_size}, read as "
                f"{8 * ids.itemsize}-bit. Set data.tokenizer to the shard's own, such as "
                "openai-community/gpt2.",
                f"token {start + at + 1}",
            )
        return ids

    def _headerless_type(self, head: bytes) -> np.dtype:
        """The widest that gives ids of the vocabulary: two narrow ids make a huge wide one."""
        for dtype in map(np.dtype, ("<u8", "<u4")):
            ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
            if len(ids) > 1 and 0 < ids.max() < self._vocab_size:
                return dtype
        # The last id may be an end token that the zoo added.
        return np.dtype("<u2" if self._vocab_size - 1 <= 1 << 16 else "<u4")

    def _declared_type(self, magic: int, version: int, count: int) -> np.dtype:
        file = self._file
        if (magic, version) not in LLMC_FORMATS:
            raise file.error(f"llm.c shards of version {version} are not supported.", "header")
        dtype = np.dtype(LLMC_FORMATS[magic, version])
        if file.size != (expected := LLMC_HEADER + count * dtype.itemsize):
            state = "is truncated" if file.size < expected else "is too long"
            problem = f"the shard {state}: its header promises {count} tokens in {expected} bytes."
            raise file.error(problem, f"byte {file.size}")
        return dtype
