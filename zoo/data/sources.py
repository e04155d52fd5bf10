"""Which files a path, folder, glob or URL stands for."""

import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import fsspec

from zoo.errors import ZooError

log = logging.getLogger(__name__)

Kind = Literal["text", "jsonl", "parquet", "tokens"]
KINDS: dict[str, Kind] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".bin": "tokens",
}
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
SPLIT_WORDS = {"val": {"val", "valid", "validation", "dev"}, "test": {"test"}}
STDLIB = "stdlib"
NOT_STDLIB = re.compile(
    r"(site|dist)-packages|tests?|idle_test|encodings|pydoc_data|_sysconfigdata.*|__pycache__"
)


class MissingSource(ZooError):
    """A path that does not exist, or cannot be reached from here."""


@dataclass(frozen=True)
class File:
    fs: Any = field(compare=False)
    path: str
    size: int
    stamp: str  # changes whenever the content may have
    remote_digest: str | None  # the hub publishes one, which saves a download
    setting: str  # the one that named this file, for messages

    @classmethod
    def at(cls, fs: Any, info: Mapping[str, Any], setting: str) -> "File":
        stamp = [info.get(key) for key in ("size", "mtime", "created", "blob_id", "ETag")]
        return cls(fs, info["name"], info["size"], str(stamp), info.get("blob_id"), setting)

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
        exists = self.fs.exists(self.path)
        return not exists or File.at(self.fs, self.fs.info(self.path), self.setting) != self

    def error(self, problem: str, place: str | None = None) -> ZooError:
        return ZooError(f"{self.setting}: {self}{f', {place}' if place else ''}: {problem}")


def absolute(path: str) -> str:
    """A name for the source that does not depend on the working folder."""
    return path if path == STDLIB or "://" in path else str(Path(path).expanduser().absolute())


def find(paths: Sequence[str], setting: str, ignore: Path) -> list[File]:
    """The files that the paths stand for, each once, apart from those under `ignore`."""
    files: dict[str, File] = {}
    for path in paths:
        found = _stdlib(setting) if path == STDLIB else _expand(path, setting, ignore.as_posix())
        files |= {str(file): file for file in found}
    return [files[name] for name in sorted(files)]


def named_splits(files: Sequence[File]) -> dict[str, list[File]]:
    """Beside a `train.bin`, a `val.bin` is held out: sort files by the split in their names."""
    root = os.path.commonpath([PurePosixPath("/", file.path).parent for file in files])
    words = [
        set(re.findall("[a-z]+", str(PurePosixPath("/", file.path).relative_to(root)).lower()))
        for file in files
    ]
    if not any("train" in found for found in words):
        return {"train": list(files)}
    splits: dict[str, list[File]] = {}
    for file, found in zip(files, words, strict=True):
        held_out = (split for split, names in SPLIT_WORDS.items() if found & names)
        splits.setdefault("train" if "train" in found else next(held_out, "train"), []).append(file)
    return splits


def _expand(path: str, setting: str, ignore: str) -> list[File]:
    try:
        fs, root = fsspec.url_to_fs(absolute(path))
        # A name such as "notes [draft].txt" is a glob only if no file has it.
        is_glob = has_magic(root) and not fs.exists(root)
        matches = [fs.info(match) for match in (fs.glob(root) if is_glob else [root])]
    except FileNotFoundError as error:
        raise MissingSource(f"{setting}: {path} does not exist.") from error
    except Exception as error:  # each file system has its own
        raise MissingSource(f"{setting}: cannot reach {path}: {error}") from error
    if not matches:
        raise MissingSource(f"{setting}: no file matches {path}.")
    named, inside = [], []
    try:
        for info in matches:
            if is_glob and _hidden(info):
                continue
            if info["type"] == "file":
                named.append(File.at(fs, info, setting))
            else:
                inside += [File.at(fs, found, setting) for found in _walk(fs, info["name"], ignore)]
    except OSError as error:
        raise ZooError(f"{setting}: cannot list {path}: {error}") from error
    if files := named + _corpus(inside):
        return files
    raise ZooError(
        f"{setting}: {path} has no {', '.join(KINDS)} files. "
        "To read other files as text, name them with a glob such as '**/*.py'."
    )


def _walk(fs: Any, folder: str, ignore: str) -> Iterator[Mapping[str, Any]]:
    """Every visible file below the folder. Unlike `fs.find`, this follows links to folders."""
    for info in fs.ls(folder, detail=True):
        if _hidden(info) or info["name"] == ignore:
            continue
        if info.get("islink"):
            info = fs.info(info["name"])
        if info["type"] == "directory":
            yield from _walk(fs, info["name"], ignore)
        else:
            yield info


def _hidden(info: Mapping[str, Any]) -> bool:
    return PurePosixPath(info["name"]).name.startswith(".")


def _corpus(files: list[File]) -> list[File]:
    """The files of a folder that are its corpus."""
    kept = [
        file
        for file in files
        if file.suffix in KINDS and PurePosixPath(file.path).stem.lower() != "readme"
    ]
    # Text beside token shards is what they were made from, held-out part included.
    kept = [file for file in kept if file.kind == "tokens"] or kept
    if kept and (left_out := {str(file) for file in files} - {str(file) for file in kept}):
        log.info("Leaving out %d of the folder's files, such as %s", len(left_out), min(left_out))
    return kept


def _stdlib(setting: str) -> Iterator[File]:
    fs = fsspec.filesystem("file")
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if not NOT_STDLIB.fullmatch(name)]
        for name in names:
            if name.endswith(".py") and not NOT_STDLIB.fullmatch(name):
                yield File.at(fs, fs.info(f"{folder}/{name}"), setting)
