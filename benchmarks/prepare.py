"""Time preparation against the tokenizer library alone, and measure its peak memory.

    python benchmarks/prepare.py TEXT_FOLDER --megabytes 100 1000

The folder's .txt files are repeated up to each size. Every measurement is a fresh process.
The library gets the same text already in memory, in batches, and is timed only while encoding.
The script reads the file, calls the library and writes the ids, with no cache and no splits.
The zoo is timed from the file's name to a finished cache: hashing, parsing and syncing included.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow.parquet
import tokenizers

from zoo.data.corpus import Corpus
from zoo.data.prepare import prepare
from zoo.data.tokenizer import load_tokenizer

DOCUMENT = 4096  # characters, about a web page
BATCH = 4096  # documents


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_mb: float


def batches(folder: Path, megabytes: int) -> Iterator[list[str]]:
    text = "".join(path.read_text("utf-8") for path in sorted(folder.glob("*.txt")))
    starts = islice(cycle(range(0, len(text), DOCUMENT)), megabytes * 10**6 // DOCUMENT)
    documents = (f"{i} {text[start : start + DOCUMENT]}" for i, start in enumerate(starts))
    while batch := list(islice(documents, BATCH)):
        yield batch


def write(path: Path, folder: Path, megabytes: int) -> None:
    if path.suffix == ".parquet":
        schema = pyarrow.schema([("text", pyarrow.string())])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for batch in batches(folder, megabytes):
                writer.write_table(pyarrow.table({"text": batch}))
        return
    with path.open("w", encoding="utf-8") as stream:
        for batch in batches(folder, megabytes):
            lines = (json.dumps({"text": text}) + "\n" for text in batch)
            stream.writelines(lines if path.suffix == ".jsonl" else batch)


def cost(work: Callable[[], object]) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return Cost(time.perf_counter() - wall, time.process_time() - cpu, peak)


def read(path: Path) -> Iterator[str]:
    if path.suffix == ".parquet":
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(BATCH):
            yield from batch.column("text").to_pylist()
        return
    with path.open(encoding="utf-8") as stream:
        if path.suffix == ".jsonl":
            yield from (json.loads(line)["text"] for line in stream)
        else:
            yield from iter(lambda: stream.read(DOCUMENT), "")


def batch_encoder(name: str) -> Callable[[list[str]], list[Any]]:
    tokenizer = tokenizers.Tokenizer.from_str(load_tokenizer(name).state()["json"])
    is_new = hasattr(tokenizer, "compile")
    encode = tokenizer.compile().encode_batch if is_new else tokenizer.encode_batch_fast
    return partial(encode, add_special_tokens=False)


def library(folder: Path, megabytes: int, name: str) -> Cost:
    encode = batch_encoder(name)
    costs = [cost(partial(encode, batch)) for batch in batches(folder, megabytes)]
    wall, cpu, peak = zip(*costs, strict=True)
    return Cost(sum(wall), sum(cpu), max(peak))


def script(path: Path, name: str) -> Cost:
    encode, texts = batch_encoder(name), read(path)

    def work() -> None:
        with tempfile.TemporaryFile(dir=path.parent) as output:
            while batch := list(islice(texts, BATCH)):
                ids = [
                    np.from_dlpack(e.ids_dlpack) if hasattr(e, "ids_dlpack") else np.array(e.ids)
                    for e in encode(batch)
                ]
                output.write(np.concatenate(ids, dtype=np.uint16, casting="unsafe").data)

    return cost(work)


def zoo(path: Path, name: str) -> Cost:
    corpus = Corpus({"train": [str(path)]}, name)
    # Neither side is charged for loading the tokenizer.
    loaded = patch("zoo.data.prepare.load_tokenizer", return_value=load_tokenizer(name))
    with loaded, tempfile.TemporaryDirectory(dir=path.parent) as cache:
        return cost(lambda: prepare(corpus, Path(cache)))


def in_new_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def median(costs: tuple[Cost, ...]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", default=["txt", "jsonl", "parquet"])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"tokenizers {tokenizers.__version__}, {args.tokenizer}\n")
    print("| Format | MB | Zoo, s | × library (CPU time) | × script (CPU time) | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for megabytes in args.megabytes:
        for suffix in args.formats:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, f"corpus.{suffix}")
                in_new_process(write, path, args.folder, megabytes)
                runs = [
                    (
                        in_new_process(library, args.folder, megabytes, args.tokenizer),
                        in_new_process(script, path, args.tokenizer),
                        in_new_process(zoo, path, args.tokenizer),
                    )
                    for _ in range(args.repeats)
                ]
            alone, plain, ours = map(median, zip(*runs, strict=True))
            ratios = [f"{ours.wall / c.wall:.2f} ({ours.cpu / c.cpu:.2f})" for c in (alone, plain)]
            row = [suffix, megabytes, f"{ours.wall:.2f}", *ratios, f"{ours.peak_mb:.0f}"]
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
