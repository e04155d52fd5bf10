"""Where the zoo caches, and how it writes a file so that a crash never leaves half of it."""

import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "attention-zoo").expanduser()


@contextmanager
def atomic(path: Path, contested: bool = False) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole and on the disk.

    Unless other processes may write it too, the draft has a fixed name, so kills leave just one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without the name itself, or TensorBoard would read a partial event file.
    mark = uuid.uuid4().hex if contested else f"{zlib.crc32(path.name.encode()):08x}"
    partial = path.with_name(f".{mark}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename must reach the disk too
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
