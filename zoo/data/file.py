"""One file of a corpus, on any file system, and the format that its name promises."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

from zoo.errors import ZooError

Info = Mapping[str, Any]  # what fsspec knows of a file or a folder
Kind = Literal["text", "jsonl", "csv", "parquet", "arrow", "tokens"]
KINDS: dict[str, Kind] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
}
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".lz4": "lz4"}


@dataclass(frozen=True)
class File:
    fs: Any = field(compare=False)
    path: str
    size: int
    stamp: str  # changes whenever the content may have
    remote_digest: str | None  # the hub's hash of the content, which saves a download
    setting: str  # the one that named this file, for messages
    depth: int = 0  # how many parts of its path lie above its source, and so cannot name a split
    named_sets: tuple[str, ...] = ()  # the held-out splits that files beside this one supply

    @classmethod
    def at(cls, fs: Any, info: Info, setting: str, depth: int = 0) -> "File":
        stamp = str([info.get(key) for key in ("size", "mtime", "created", "blob_id", "ETag")])
        return cls(fs, info["name"], info["size"], stamp, info.get("blob_id"), setting, depth)

    def __str__(self) -> str:
        return self.fs.unstrip_protocol(self.path).removeprefix("file://")

    @property
    def codec(self) -> str | None:
        return CODECS.get(PurePosixPath(self.path).suffix.lower())

    @property
    def suffix(self) -> str:
        """The extension that tells the format, under any compression."""
        path = PurePosixPath(self.path.lower())
        return (path.with_suffix("") if self.codec else path).suffix

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.suffix, "text")

    def changed(self) -> bool:
        if not self.fs.exists(self.path):
            return True
        return File.at(self.fs, self.fs.info(self.path), self.setting).stamp != self.stamp

    def error(self, problem: str, place: str | None = None) -> ZooError:
        where = f"{self}, {place}" if place else str(self)
        return ZooError(f"{self.setting}: {where}: {problem}")
