"""Which files a path, folder, glob or URL stands for."""

import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
    fs: Any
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
        return File.at(self.fs, self.fs.info(self.path), self.setting).stamp != self.stamp

    def error(self, problem: str, place: str | None = None) -> ZooError:
        return ZooError(f"{self.setting}: {self}{f', {place}' if place else ''}: {problem}")


def absolute(path: str) -> str:
    """A name for the source that does not depend on the working folder."""
    return path if path == STDLIB or "://" in path else str(Path(path).expanduser().absolute())


def find(paths: Sequence[str], setting: str, ignore: Path) -> list[File]:
    """The files that the paths stand for, each once, apart from those under `ignore`."""
    files: dict[str, File] = {}
    for path in paths:
        found = _stdlib(setting) if path == STDLIB else _expand(path, setting, f"{ignore}/")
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
        if fs.isfile(root):
            return [File.at(fs, fs.info(root), setting)]
        is_folder = fs.isdir(root)
        if not is_folder and not has_magic(root):
            fs.info(root)  # raises the reason
        matches = [root] if is_folder else fs.glob(root)
        named = [fs.info(match) for match in matches]
        inside = [
            found
            for info in named
            if info["type"] == "directory"
            for found in _walk(fs, info["name"])
        ]
    except Exception as error:  # each file system has its own
        reason = "does not exist." if isinstance(error, FileNotFoundError) else f"failed: {error}"
        raise MissingSource(f"{setting}: {path} {reason}") from error
    if not matches:
        raise MissingSource(f"{setting}: no file matches {path}.")
    files = [
        File.at(fs, info, setting) for info in named if info["type"] == "file" and not _hidden(info)
    ]
    files += _corpus([File.at(fs, i, setting) for i in inside if not i["name"].startswith(ignore)])
    if not files:
        raise ZooError(
            f"{setting}: {path} has no {', '.join(KINDS)} files. "
            "To read other files as text, name them with a glob such as '**/*.py'."
        )
    return files


def _walk(fs: Any, folder: str) -> Iterator[Mapping[str, Any]]:
    """Every visible file below the folder. Unlike `fs.find`, this follows links to folders."""
    for info in fs.ls(folder, detail=True):
        if _hidden(info):
            continue
        if info.get("islink"):
            info = fs.info(info["name"])
        if info["type"] == "directory":
            yield from _walk(fs, info["name"])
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
