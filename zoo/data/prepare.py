"""The cache of prepared data: find a corpus in it, or put it there."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import chain
from pathlib import Path

from zoo.data import store
from zoo.data.bpe import bpe_size, train_bpe
from zoo.data.corpus import Corpus, Files, setting_of
from zoo.data.encode import JOURNAL, encode_corpus
from zoo.data.file import File
from zoo.data.sources import MissingSource, absolute
from zoo.data.splits import TRAIN, Splitter, role_of
from zoo.data.store import MANIFEST, Prepared
from zoo.data.tokenizer import STATE_SUFFIX, Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.files import locked, user_cache
from zoo.progress import progress_bar

log = logging.getLogger(__name__)

BPE_SAMPLE = 1 << 28  # characters of training text that a BPE learns from


def cache_folder(setting: str | None = None) -> Path:
    """The folder that `data.cache_dir` names, or the default one."""
    return Path(setting).expanduser() if setting else user_cache() / "data"


def setting_for(tokenizer: Tokenizer, cache: Path) -> str:
    """A value of `data.tokenizer` for a stored model's tokenizer, which is saved in the cache."""
    if "json" not in (state := tokenizer.state()):
        return tokenizer.name
    path = cache.absolute() / "tokenizers" / f"{store.digest(state)}{STATE_SUFFIX}"
    try:
        if not path.exists():
            store.write_json(path, state)
    except OSError as error:
        raise ZooError(f"data.cache_dir: cannot write in {cache}: {error.strerror}.") from error
    return str(path)


def prepare(corpus: Corpus, cache: Path) -> Prepared:
    """The corpus as tokens. Any number of processes may ask at once: one works, the rest wait."""
    prepared = _find_or_prepare(corpus, cache.expanduser().absolute())
    for split in prepared.left_empty:
        role = role_of(split)
        log.warning(
            f"There is no {role} set: no document fell to it, and none is long enough to cut. "
            f"Raise data.{role}_share, or give data.{role}."
        )
    return prepared


def prepare_whole(paths: list[str], tokenizer: Tokenizer, text_field: str, cache: Path) -> Prepared:
    """A corpus to score, with no share held out. Prepared data keeps the splits that it has."""
    if folder := _prepared_folder(paths):
        _require_tokenizer(prepared := Prepared(folder), tokenizer)
        return prepared
    setting = setting_for(tokenizer, cache)
    return prepare(Corpus({TRAIN: paths}, setting, text_field, val_share=0, test_share=0), cache)


def _prepared_folder(paths: Sequence[str]) -> Path | None:
    """The one path, if it is a folder of prepared data."""
    if len(paths) == 1 and (folder := Path(absolute(paths[0]))).joinpath(MANIFEST).is_file():
        return folder
    return None


def _require_tokenizer(prepared: Prepared, tokenizer: Tokenizer) -> None:
    if not tokenizer.same_as(prepared.tokenizer):
        raise ZooError(
            f"data.path: {prepared.folder} was not prepared with this model's tokenizer. "
            "`zoo prepare --model.init_from SOURCE` uses it."
        )


def _find_or_prepare(corpus: Corpus, cache: Path) -> Prepared:
    if folder := _prepared_folder(corpus.paths[TRAIN]):
        return _open_as_given(folder, corpus)
    where = {split: [absolute(path) for path in paths] for split, paths in corpus.paths.items()}
    latest = cache / "latest" / store.digest(corpus.settings() | {"paths": where})
    try:
        files = corpus.files(ignore=cache)
    except MissingSource:
        if not latest.exists() or any(_exists(path, corpus, cache) for path in where[TRAIN]):
            raise
        if not (folder := cache / store.read_json(latest)).exists():
            raise
        log.warning("data.path is out of reach. Using what was last prepared from it: %s", folder)
        return Prepared(folder)
    tokenizer = None if bpe_size(corpus.tokenizer) else load_tokenizer(corpus.tokenizer)
    try:
        contents = _contents(files, memo=cache / "digests" / store.digest(where[TRAIN]))
        folder = _find_or_build(cache, corpus, files, contents, tokenizer)
        store.write_json(latest, folder.name)
    except OSError as error:
        raise ZooError(f"data.cache_dir: cannot prepare data in {cache}: {error}") from error
    return Prepared(folder)


def _open_as_given(folder: Path, corpus: Corpus) -> Prepared:
    """Prepared data brings its own settings, so a recipe may only repeat them or leave them."""
    prepared = Prepared(folder)
    for field in fields(corpus):
        if field.name in ("paths", "split_rules"):
            continue
        asked, used = getattr(corpus, field.name), prepared.settings[field.name]
        if field.name == "tokenizer" and asked.endswith(STATE_SUFFIX):  # a stored model's
            _require_tokenizer(prepared, load_tokenizer(asked))
        elif asked not in (field.default, used):
            raise ZooError(f"data.{field.name} is {asked}, but {folder} was prepared with {used}.")
    for split, paths in corpus.paths.items():
        if split != TRAIN and paths != prepared.settings["paths"].get(split):
            raise ZooError(f"{setting_of(split)} cannot be added to the prepared data in {folder}.")
    return prepared


def _exists(path: str, corpus: Corpus, cache: Path) -> bool:
    try:
        return bool(corpus.rules.find([path], "data.path", cache))
    except MissingSource:
        return False


def _contents(files: Files, memo: Path) -> dict[File, str]:
    """Each file's hash and format. `memo` keeps a hash until the file's size or times change."""
    every_file = list(chain(*files.values()))
    with locked(memo.with_suffix(".lock")):
        known = store.read_json(memo) if memo.exists() else {}
        if new := [file for file in every_file if known.get(str(file), [""])[0] != file.stamp]:
            pool = ThreadPoolExecutor(os.cpu_count())
            try:
                with progress_bar() as progress:
                    digests = progress.track(pool.map(_hash, new), len(new), description="Hashing")
                    for file, digest in zip(new, digests, strict=True):
                        known[str(file)] = [file.stamp, digest]
            finally:
                pool.shutdown(cancel_futures=True)
                store.write_json(memo, known)
    return {file: f"{known[str(file)][1]} {file.kind} {file.codec}" for file in every_file}


def _hash(file: File) -> str:
    if file.remote_digest:
        return file.remote_digest
    try:
        with file.fs.open(file.path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise file.error(f"cannot be read: {error}") from error


def _find_or_build(
    cache: Path,
    corpus: Corpus,
    files: Files,
    contents: Mapping[File, str],
    tokenizer: Tokenizer | None,
) -> Path:
    """A folder named after the content and settings. It gets that name only once it is whole."""
    files = {split: sorted(found, key=contents.__getitem__) for split, found in files.items()}
    key = [
        store.FORMAT,
        {split: [contents[file] for file in found] for split, found in files.items()},
        corpus.shares(files),
        corpus.text_field,
        tokenizer.unnamed_state() if tokenizer else corpus.tokenizer,
    ]
    if corpus.split_rules > 1:  # so that folders from release 0.2.0 keep their names
        key += [corpus.split_rules, [file.named_sets for file in files[TRAIN]]]
    folder = cache / store.digest(key)
    if not folder.exists():
        log.info("Preparing %s in %s", ", ".join(corpus.paths[TRAIN]), folder)
        with locked(folder.with_suffix(".lock")) as alone:
            if not folder.exists():
                # Without a lock, processes must not write in each other's drafts.
                draft = folder.with_suffix(".partial" if alone else f".{uuid.uuid4().hex}.partial")
                _build(draft, corpus, files, tokenizer)
                _publish(draft, folder)
    return folder


def _publish(draft: Path, folder: Path) -> None:
    try:
        draft.rename(folder)
    except OSError:
        if not folder.exists():
            raise
        shutil.rmtree(draft)  # another process was first
    (folder / JOURNAL).unlink(missing_ok=True)


def _build(draft: Path, corpus: Corpus, files: Files, tokenizer: Tokenizer | None) -> None:
    every_file = list(chain(*files.values()))
    size = tokenizer.vocab_size if tokenizer else bpe_size(corpus.tokenizer)
    assert size is not None
    if not tokenizer and (shards := [file for file in every_file if file.kind == "tokens"]):
        raise shards[0].error(f"holds tokens, and data.tokenizer {corpus.tokenizer} needs text.")
    splitter = corpus.splitter(files, size, tokenizer.eos_id if tokenizer else size - 1)
    tokenizer = tokenizer or store.saved_tokenizer(draft) or train_bpe(_sample(splitter), size)
    try:
        store.save_tokenizer(draft, tokenizer)
        encode_corpus(draft, splitter, tokenizer)
    finally:
        if changed := next((file for file in every_file if file.changed()), None):
            shutil.rmtree(draft)
            raise changed.error("changed while it was being prepared. Try again.")
    store.seal(draft, splitter.names, tokenizer, corpus.settings())


def _sample(splitter: Splitter) -> Iterator[str]:
    """Up to BPE_SAMPLE characters of the training split, from the start of each of its files."""
    files = [file for split, file in splitter.files if split == TRAIN]
    left = BPE_SAMPLE
    for index, file in enumerate(files):
        stop = left - min(left, max(left // (len(files) - index), BPE_SAMPLE >> 8))
        parts = splitter.parts(TRAIN, file)
        for block in (block for split, blocks in parts if split == TRAIN for block in blocks):
            yield block
            left -= len(block)
            if left <= stop:
                break
        if left <= 0:
            return
