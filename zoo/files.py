"""The cache folder, atomic writes and file locks."""

import errno
import fcntl
import logging
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)

_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_lock_files: set[IO[bytes]] = set()


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "attention-zoo").expanduser()


@contextmanager
def atomic(path: Path, contested: bool = False) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole and on the disk.

    The temporary file has a fixed name, so repeated kills leave only one behind. If other processes
    may write the same path, pass `contested` for a unique name.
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
    folder = os.open(path.parent, os.O_RDONLY)  # the rename must reach the disk too
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Keep other processes out of the block. The system releases the lock if this one dies.

    Yields False, and keeps nobody out, on a file system without locks. A marker file would
    outlive a killed process there, and block every later one.

    Raises:
        BlockingIOError: Another process has the lock, and `wait` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            log.warning("Going on without a lock: the file system of %s has none.", path.parent)
            alone = False
        _lock_files.add(file)
        try:
            yield alone
        finally:
            _lock_files.discard(file)


def _leave_locks_to_the_parent() -> None:
    """A forked loader process would otherwise hold them after its trainer was killed."""
    while _lock_files:
        _lock_files.pop().close()


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
