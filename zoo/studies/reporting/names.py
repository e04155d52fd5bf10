"""Make users' names safe in paths, spreadsheets and Markdown, and large numbers short."""

import re
import zlib
from typing import Any


def as_folder(name: str) -> str:
    """One part of a path. Different names stay different, on any file system."""
    plain = re.sub(r"[^\w=+.,-]+", "-", name.replace(", ", ",")).strip("-.")[:80]
    if plain and plain.replace(",", ", ") == name.lower():
        return plain
    return f"{plain or 'unnamed'}-{zlib.crc32(name.encode()) % 2**24:06x}"


def as_cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+@-]", value)
    return f"'{value}" if formula else value


def as_markdown(text: str) -> str:
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};", text)


def short(number: float) -> str:
    """Three digits, with K, M, B or T."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if abs(number) >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"
