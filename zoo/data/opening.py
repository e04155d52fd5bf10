"""Open a file as bytes or text, decompressed. Any failure becomes an error that names the file."""

import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from zoo.data.file import KINDS, File
from zoo.errors import ZooError

_STEP = 1 << 18  # characters


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    try:
        with file.fs.open(file.path, "rb") as stream:
            if file.codec == "xz":
                stream = lzma.LZMAFile(stream)  # noqa: SIM115
            elif file.codec:
                import pyarrow

                stream = pyarrow.CompressedInputStream(stream, file.codec)
            yield stream
    except ZooError:
        raise
    except UnicodeDecodeError as error:
        place = None if file.kind in ("parquet", "arrow") else f"line {_first_bad_line(file)}"
        raise not_text(file, "the text is not UTF-8", place) from error
    except (OSError, ValueError, EOFError, lzma.LZMAError) as error:  # pyarrow's derive from these
        raise file.error(f"cannot be read: {error}") from error


@contextmanager
def open_text(file: File, errors: str = "strict") -> Iterator[IO[str]]:
    with open_bytes(file) as stream:
        yield io.TextIOWrapper(stream, "utf-8-sig", errors)


def not_text(file: File, problem: str, place: str | None) -> ZooError:
    if file.suffix in KINDS or not file.suffix:
        return file.error(f"{problem}. Save it as UTF-8.", place)
    return file.error(
        f"the zoo has no reader for {file.suffix} files, and as plain text this one fails: "
        f"{problem}. Unpack it, or convert it to one of {', '.join(KINDS)}.",
        place,
    )


def _first_bad_line(file: File) -> int:
    line = 1
    with open_text(file, errors="surrogateescape") as text:
        while block := text.read(_STEP):
            if bad := re.search("[\udc80-\udcff]", block):
                return line + block.count("\n", 0, bad.start())
            line += block.count("\n")
    return line
