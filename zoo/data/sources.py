"""Which files a path, folder, glob or URL stands for."""

import logging
import os
import posixpath
import re
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import has_magic
from itertools import takewhile
from pathlib import Path, PurePosixPath

import fsspec

from zoo.data.file import KINDS, File, Info
from zoo.data.names import split_by_name
from zoo.data.splits import TRAIN
from zoo.errors import ZooError

log = logging.getLogger(__name__)

# What describes a corpus, and what the datasets library keeps beside one.
NOT_CORPUS = re.compile(
    r"readme\.\w+|(state|dataset_(infos?|dict))\.json|cache-\w+\.arrow", re.IGNORECASE
)
RUN_FOLDER = re.compile(r".*/((logs|checkpoints)/.+|lightning_logs)/version_\d+")
OUTPUTS = (  # a folder with all the files of one line is the zoo's own
    {"run.json", "config.yaml"},
    {"report.json", "runs.csv"},
    {"bench.json", "bench.png"},
    {"config.json", "model.safetensors"},
    {"zoo-data.json"},
)
STDLIB = "stdlib"
NOT_STDLIB = re.compile(
    r"(site|dist)-packages|tests?|idle_test|encodings|pydoc_data|_sysconfigdata.*|__pycache__"
)


class MissingSource(ZooError):
    """A path that does not exist, or cannot be reached from here."""


class Source:
    """One path or glob. Folders and wildcards skip hidden files and the zoo's own output."""

    def __init__(self, path: str, setting: str, ignore: Path) -> None:
        self.path, self.setting, self._ignore = path, setting, posixpath.normpath(ignore)
        try:
            self.fs, root = fsspec.url_to_fs(absolute(path))
            # A name such as "notes [draft].txt" is a glob only if no file has it.
            self.is_glob = has_magic(root) and not self.fs.exists(root)
            names = self.fs.glob(root) if self.is_glob else [root]
            self.matches: list[Info] = [self.fs.info(name) for name in names]
        except FileNotFoundError as error:
            raise MissingSource(f"{setting}: {path} does not exist.") from error
        except Exception as error:  # each file system has its own
            raise MissingSource(f"{setting}: cannot reach {path}: {error}") from error
        if not self.matches:
            raise MissingSource(f"{setting}: no file matches {path}.")
        self._parts = PurePosixPath(root).parts
        if self.is_glob:
            self._folder = PurePosixPath(*takewhile(lambda part: not has_magic(part), self._parts))
        else:
            self._folder = PurePosixPath(self.matches[0]["name"])
            if self.matches[0]["type"] == "file":
                self._folder = self._folder.parent
        self._zoo_output: dict[str, bool] = {}  # by folder

    def visible_matches(self) -> list[Info]:
        with self._listing():
            return [info for info in self.matches if not self.is_glob or self._visible(info)]

    def files(self, matches: Sequence[Info]) -> tuple[list[File], list[File]]:
        """The files among the matches, and those inside the folders among them."""
        named, inside, depth = [], [], str(self._folder).count("/")
        for info in matches:
            if info["type"] == "file":
                named.append(File.at(self.fs, info, self.setting, depth))
                continue
            with self._listing():
                inside += [File.at(self.fs, f, self.setting, depth) for f in self._walk(info)]
        return named, inside

    @contextmanager
    def _listing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ZooError(f"{self.setting}: cannot list {self.path}: {error}") from error

    def _visible(self, info: Info) -> bool:
        path = PurePosixPath(info["name"])
        found = [path, *path.parents][: len(path.parts) - len(self._folder.parts)]
        if any(hidden(str(each)) and each.name not in self._parts for each in found):
            return False
        folders = found[1:] if info["type"] == "file" else found
        return not any(self._is_zoo_output(str(folder)) for folder in folders)

    def _walk(self, folder: Info) -> Iterator[Info]:
        """Every visible file below the folder. Unlike `fs.find`, this follows links to folders."""
        for info in self.fs.ls(folder["name"], detail=True):
            if hidden(info["name"]):
                continue
            if info.get("islink"):
                info = self.fs.info(info["name"])
            if info["type"] != "directory":
                yield info
            elif not self._is_zoo_output(info["name"]):
                yield from self._walk(info)

    def _is_zoo_output(self, folder: str) -> bool:
        if posixpath.normpath(folder) == self._ignore or RUN_FOLDER.fullmatch(folder):
            return True
        if folder not in self._zoo_output:
            names = set(map(posixpath.basename, self.fs.ls(folder, detail=False)))
            is_study = "study.json" in names and "/logs/" in folder  # a corpus may have one too
            self._zoo_output[folder] = is_study or any(output <= names for output in OUTPUTS)
        return self._zoo_output[folder]


def absolute(path: str) -> str:
    """A name for the source that does not depend on the working folder."""
    return path if path == STDLIB or "://" in path else str(Path(path).expanduser().absolute())


def hidden(path: str) -> bool:
    return posixpath.basename(path).startswith(".")


def find(paths: Sequence[str], setting: str, ignore: Path) -> list[File]:
    """The files that the paths stand for, each once, apart from those under `ignore`."""
    files: dict[str, File] = {}
    for path in paths:
        found = stdlib(setting) if path == STDLIB else _corpus(Source(path, setting, ignore))
        files |= {str(file): file for file in found}
    return [files[name] for name in sorted(files)]


def _corpus(source: Source) -> list[File]:
    named, inside = source.files(source.visible_matches())
    inside = [file for file in inside if not NOT_CORPUS.fullmatch(posixpath.basename(file.path))]
    files = named + [file for file in inside if file.suffix in KINDS]
    matched = {file.path for file in named}
    others = {f.suffix or "no extension" for f in inside if f.path not in matched} - KINDS.keys()
    unread = ", ".join(sorted(others))
    if not files:
        raise ZooError(
            f"{source.setting}: {source.path} has no {', '.join(KINDS)} files"
            f"{f', only files with {unread}' if unread else ''}. "
            "To read other files as text, name them with a glob such as '**/*.py'."
        )
    if unread:
        log.info("Leaving out the files with %s in %s.", unread, source.path)
    return _text_or_shards(files, source)


def _text_or_shards(files: list[File], source: Source) -> list[File]:
    """One kind or the other: the shards may have been made from the text, held-out part and all."""
    shards = [file for file in files if file.kind == "tokens"]
    texts = [file for file in files if file.kind != "tokens"]
    if not shards or not texts:
        return files
    # nanoGPT and llm.c write a training and a validation shard beside their input.
    splits = split_by_name(shards)
    homes = {posixpath.dirname(file.path) for file in splits[TRAIN] if file.named_sets}
    if stray := next((f for f in texts if posixpath.dirname(f.path) not in homes), None):
        raise ZooError(
            f"{source.setting}: {source.path} holds both token shards, such as {shards[0]}, and "
            f"text, such as {stray}. Choose with a glob: '*.bin' or '*{stray.suffix}'."
        )
    log.info("Reading the token shards in %s, and not the text beside them.", source.path)
    return shards


def stdlib(setting: str) -> Iterator[File]:
    fs, root = fsspec.filesystem("file"), sysconfig.get_path("stdlib")
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not NOT_STDLIB.fullmatch(name)]
        for name in names:
            if name.endswith(".py") and not NOT_STDLIB.fullmatch(name):
                yield File.at(fs, fs.info(f"{folder}/{name}"), setting, root.count("/"))
