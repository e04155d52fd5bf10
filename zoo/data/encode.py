"""Stream a corpus through a tokenizer into token files, resuming where an earlier try stopped."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from zoo.data import store
from zoo.data.file import File
from zoo.data.formats import Block
from zoo.data.splits import Splitter
from zoo.data.tokenizer import Tokenizer, UnbrokenText
from zoo.progress import progress_bar

log = logging.getLogger(__name__)

JOURNAL = "journal.json"
BATCH = min(os.cpu_count() or 1, 32) << 19  # characters handed to the tokenizer at once
CHUNK_COST = 64  # in characters, so that a batch of tiny documents takes no more memory
COMMIT_EVERY = 1 << 28  # characters between the points from which preparation can resume

Chunk = tuple[str, Block, int]  # a split, its next text or ids, and leading tokens to drop
Position = tuple[int, int]  # a file's index, and how many of its chunks are done


class Work(NamedTuple):
    """One batch for the tokenizer."""

    chunks: list[Chunk]
    size: int  # in characters
    end: Position
    done: int  # about how many bytes of the last file are read


def encode_corpus(folder: Path, splitter: Splitter, tokenizer: Tokenizer) -> None:
    """Write one token file per split. A journal records how much of each is safely on disk."""
    paths = [store.token_file(folder, index) for index in range(len(splitter.names))]
    start = _rewind(folder / JOURNAL, paths)
    offsets = [0, *accumulate(file.size for _, file in splitter.files)]
    with ExitStack() as stack, progress_bar() as progress:
        outputs = [stack.enter_context(path.open("ab")) for path in paths]
        task = progress.add_task("Tokenising", total=offsets[-1])
        unsaved = 0
        for batch, encoded in _encoded(_batches(splitter, tokenizer, *start), tokenizer):
            for name, ids in encoded.items():
                outputs[splitter.names.index(name)].write(ids.data)
            file_index, _ = batch.end
            done = offsets[file_index] + batch.done
            progress.update(task, completed=done)
            unsaved += batch.size
            if unsaved >= COMMIT_EVERY:
                _commit(folder / JOURNAL, batch.end, outputs)
                log.info("Tokenised %.0f%%", 100 * done / offsets[-1])
                unsaved = 0
        _commit(folder / JOURNAL, batch.end, outputs)


def _commit(journal: Path, end: Position, outputs: Sequence[IO[bytes]]) -> None:
    for output in outputs:
        output.flush()
        os.fsync(output.fileno())
    store.write_json(journal, [end, [output.tell() for output in outputs]])


def _rewind(journal: Path, paths: Sequence[Path]) -> Position:
    """Cut the token files back to the last commit, and return where to go on from."""
    fresh = (0, 0), [0] * len(paths)
    start, sizes = store.read_json(journal) if journal.exists() else fresh
    for path in paths:
        path.touch()
    if any(path.stat().st_size < size for path, size in zip(paths, sizes, strict=True)):
        start, sizes = fresh  # something else has deleted from them
    for path, size in zip(paths, sizes, strict=True):
        os.truncate(path, size)
    return start


def _encoded(
    batches: Iterator[Work], tokenizer: Tokenizer
) -> Iterator[tuple[Work, dict[str, np.ndarray]]]:
    """Each batch with its ids by split. Reading and writing go on while the tokenizer works."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for batch in batches:
            pending.append((batch, pool.submit(_encode, batch.chunks, tokenizer)))
            if len(pending) > 2:
                oldest, result = pending.pop(0)
                yield oldest, result.result()
        for oldest, result in pending:
            yield oldest, result.result()


def _encode(chunks: list[Chunk], tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    encoded = iter(tokenizer.encode_batch([text for _, text, _ in chunks if isinstance(text, str)]))
    arrays: dict[str, list[np.ndarray]] = {}
    for split, content, drop in chunks:
        ids = next(encoded) if isinstance(content, str) else content
        arrays.setdefault(split, []).append(ids[drop:] if drop else ids)
    dtype = store.id_type(tokenizer)
    return {
        split: np.concatenate(ids, dtype=dtype, casting="unsafe") for split, ids in arrays.items()
    }


def _batches(
    splitter: Splitter, tokenizer: Tokenizer, first_file: int, first_chunk: int
) -> Iterator[Work]:
    chunks, size = [], 0
    for index, (split, file) in islice(enumerate(splitter.files), first_file, None):
        done = 0
        for count, chunk in enumerate(_chunks(splitter, tokenizer, split, file), 1):
            _, content, _ = chunk
            done += len(content)
            if index == first_file and count <= first_chunk:
                continue
            chunks.append(chunk)
            size += len(content) + CHUNK_COST
            if size >= BATCH:
                yield Work(chunks, size, (index, count), min(done, file.size))
                chunks, size = [], 0
    yield Work(chunks, size, (len(splitter.files), 0), 0)


def _chunks(splitter: Splitter, tokenizer: Tokenizer, source: str, file: File) -> Iterator[Chunk]:
    end = np.array([tokenizer.eos_id])
    is_text = file.kind != "tokens"
    try:
        for split, blocks in splitter.parts(source, file):
            if is_text:
                if tokenizer.bos_id is not None:
                    yield split, np.array([tokenizer.bos_id]), 0
                for text, drop in tokenizer.chunks(blocks):
                    yield split, text, drop
                yield split, end, 0
            else:  # a shard brings its own end tokens
                yield from ((split, ids, 0) for ids in blocks)
    except UnbrokenText as error:
        raise file.error(str(error)) from error
