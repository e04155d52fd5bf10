import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from zoo.data import formats, records
from zoo.data.sources import find
from zoo.errors import ZooError

GPT2 = "openai-community/gpt2"
BOM = b"\xef\xbb\xbf"
ALL = {"val_share": 0, "test_share": 0}


def lines(texts, field="text"):
    records = ({"id": i, field: text} for i, text in enumerate(texts))
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=50)
    return sink.getvalue().to_pybytes()


def arrow(new=pa.ipc.new_stream, **columns):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=270)
    return sink.getvalue().to_pybytes()


def sheet(texts, field="text", separator=","):
    rows = [["id", field], *enumerate(texts), ["", ""]]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue().encode()


def array(texts, field="text", **style):
    return json.dumps([{"id": [i], field: text} for i, text in enumerate(texts)], **style).encode()


def tar():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return data.getvalue()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.array(ids, dtype).tobytes()


SAVED_AS = {
    "mark and CRLF": ("", lambda data: BOM + data.replace(b"\n", b"\r\n")),
    "gzip": (".gz", gzip.compress),
    "joined gzips": (".GZ", lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:])),
    "bzip2": (".bz2", bz2.compress),
    "zstd": (".zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    "long zstd": (".zstd", lambda data: pa.compress(data, "zstd", asbytes=True)),
    "xz": (".xz", lzma.compress),
    "lz4": (".lz4", lambda data: pa.compress(data, "lz4", asbytes=True)),
}
TABLES = {
    "a.jsonl": lambda texts: b"\n" + lines(texts, "body").replace(b"}\n", b"}\n \n\n").rstrip(),
    "compact.json": lambda texts: array(texts, "body", separators=",:"),
    "indented.json.gz": lambda texts: gzip.compress(BOM + b"\n" + array(texts, "body", indent=2)),
    "a.csv": lambda texts: sheet(texts, "body"),
    "excel.csv": lambda texts: BOM + b"\r\n" + sheet(texts, "body", ";"),
    "a.tsv": lambda texts: sheet(texts, "body", "\t"),
    "a.parquet": lambda texts: parquet(body=texts),
    "a.arrow": lambda texts: arrow(body=texts),
    "a.feather": lambda texts: arrow(pa.ipc.new_file, body=texts),
}


@pytest.mark.parametrize("kind", ["txt", "jsonl"])
@pytest.mark.parametrize("variant", SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(kind, variant, load, save, prose, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", 101)
    data = prose(3000).encode() if kind == "txt" else lines(prose(20, i) for i in range(150))
    suffix, change = SAVED_AS[variant]
    other = save(f"Mes données/Été 1.{kind.upper()}{suffix}", change(data))
    assert load(other).fingerprint == load(save(f"a.{kind}", data)).fingerprint


@pytest.mark.parametrize("name", TABLES)
def test_records_are_documents_in_every_format(name, load, save, prose, documents, monkeypatch):
    monkeypatch.setattr(records, "STEP", 7)
    texts = [prose(20, i) + '\u2028\x0c\x85 "a", b;\t]}\0' for i in range(300)] + ["long" * 40_000]
    path = save(name, TABLES[name](["", *texts, "", ""]))
    assert documents(load(path, text_field="body", **ALL)) == texts


def test_a_saved_data_set_keeps_its_splits(load, documents, tmp_path):
    datasets = pytest.importorskip("datasets")
    texts = {"train": ["to train on"], "validation": ["to validate on"], "test": ["to test on"]}
    sets = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in texts.items()}
    datasets.DatasetDict(sets).save_to_disk(tmp_path / "saved")
    # This leaves its results in the folder.
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    data = load(tmp_path / "saved")
    assert [documents(data, split) for split in data.prepared.splits] == list(texts.values())


def test_a_typed_csv_may_have_spaces_after_its_commas(load, save, documents):
    path = save("a.csv", 'id, text\n1, Fog at dawn\n  \n2, "Rain, later"\n')
    assert documents(load(path, **ALL)) == ["Fog at dawn", "Rain, later"]


def test_a_nul_is_text(load, save, documents):
    text = "Tide table\0\nHigh water at six."
    assert documents(load(save("a.txt", text), **ALL)) == [text]


@pytest.mark.parametrize(
    ("size", "dtype"), [(256, "<u2"), (256, "<i4"), (256, "<i8"), (70_000, "<u4"), (70_000, "<i8")]
)
def test_a_headerless_shard_is_read_at_its_own_width(size, dtype, save, tmp_path):
    ids = np.random.default_rng(0).integers(0, size, 500)
    (file,) = find([save("a.bin", ids.astype(dtype).tobytes())], "data.path", tmp_path)
    read = formats.DocumentReader("text", size, size - 1).documents(file)
    assert [i for document in read for block in document.blocks for i in block] == ids.tolist()


@pytest.mark.parametrize("shape", ["txt", "jsonl"])
def test_a_long_document_streams_to_the_tokens_of_the_whole(shape, load, save, prose, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", 1000)
    text = prose(10_000)
    data = load(save(f"a.{shape}", text if shape == "txt" else [text]), tokenizer=GPT2, **ALL)
    assert data.prepared.splits["train"].open().tolist() == [*data.tokenizer.encode(text), 50256]


@pytest.mark.parametrize(
    "pack",
    [llmc, lambda ids: llmc(ids, 20240801, 7, "<u4"), lambda ids: np.array(ids, "<u2").tobytes()],
    ids=["llm.c", "llm.c 32-bit", "nanoGPT"],
)
def test_token_shards_keep_their_ids_and_their_split(pack, load, save, tmp_path):
    train, val = [50256, *range(300, 400)], list(range(1000, 1020))
    save("c/train.bin", pack(train))
    save("c/val.bin", pack(val))
    save("c/input.txt", "The text that both were made from.")
    splits = load(tmp_path / "c", tokenizer=GPT2, test_share=0).prepared.splits
    assert {name: split.open().tolist() for name, split in splits.items()} == {
        "train": train,
        "val/val": val,
    }


GOOD = b'{"text": "fine"}\n'
BAD = {
    "latin.txt": (b"one\r\ntwo\r\n" * 9000 + b"caf\xe9", "line 18001: .*not UTF-8"),
    "wide.txt": ("hello".encode("utf-16"), "line 1: .*not UTF-8"),
    "unmarked.txt": ("hello".encode("utf-16-le"), "line 1: .*not UTF-8"),
    "latin.jsonl.gz": (gzip.compress(GOOD + b'{"text": "\xe9"}'), "line 2: .*not UTF-8"),
    "broken.jsonl": (GOOD + b'\n{"text": "cut', "line 3: not one JSON object"),
    "deep.jsonl": (b'{"a":' * 200_000, "line 1: not one JSON object"),
    "deep.json": (b"[" * 200_000, "record 1: the JSON array is broken"),
    "cut.json": (b'[{"text": "a"}, {"text": "b', "record 2: the JSON array is broken"),
    "open.json": (b'[{"text": "a"}', "record 2: the JSON array is broken"),
    "two.json": (b'[{"text": "a"}] []', "record 2: .*more follows"),
    "latin.json": (b'[\n{"text": "\xe9"}]', "line 2: .*not UTF-8"),
    "numbers.json": (b"[1, 2]", "record 1: expected an object"),
    "field.csv": (b"id;texts\n1;a", r"line 1: .*data\.text_field.*mean 'texts'"),
    "commas.csv": (b"text\nfine\none, two", "line 3: .*2 fields, where the header has 1"),
    "quote.csv": (b'text\n"never closed\nfine', "line 3: not a row of CSV"),
    "field.arrow": (arrow(content=["a"]), r"data\.text_field.*content"),
    "cut.arrow": (arrow(text=["a"] * 99)[:-99], "cannot be read"),
    "cut.txt.xz": (lzma.compress(GOOD * 99)[:-12], "cannot be read"),
    "book.pdf": (b"%PDF-1.7\n%\xe2\xe3", r"no reader for \.pdf files"),
    "books.tar.gz": (gzip.compress(tar()), r"no reader for \.tar files"),
    "field.jsonl": (GOOD + b'{"texts": "a"}', r"line 2: .*data\.text_field.*mean 'texts'"),
    "null.jsonl": (GOOD + b'{"text": null}', "line 2: .*is None, not text"),
    "half.jsonl": (GOOD + rb'{"text": "\ud83d"}', "line 2: .*half of a character"),
    "cut.txt.gz": (gzip.compress(GOOD * 99)[:-12], "cannot be read"),
    "field.parquet": (parquet(content=["a"]), r"data\.text_field.*content"),
    "null.parquet": (parquet(text=["a"] * 400 + [None]), "row 401: .*not text"),
    "cut.parquet": (parquet(text=["a"])[:-9], "cannot be read"),
    "cut.bin": (llmc(range(100))[:-2], "byte 1222: .*truncated.*100 tokens"),
    "header.bin": (llmc(range(100))[:500], "byte 500: .*truncated"),
    "odd.bin": (b"\1\0\2", "byte 3: .*truncated"),
    "version.bin": (llmc([1], version=2), "header: .*version 2"),
    "ids.bin": (llmc([1] * 300_000 + [256]), r"token 300001: id 256 .*data\.tokenizer"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_place(name, load, save):
    content, message = BAD[name]
    with pytest.raises(ZooError, match=rf"^data\.path: .*{name}.*{message}"):
        load(save(name, content)).summary()


def test_a_bad_validation_file_names_its_own_setting(load, save, prose):
    with pytest.raises(ZooError, match=r"^data\.val\.wiki: .*b\.jsonl, line 1"):
        load(save("a.txt", prose(99)), val={"wiki": save("b.jsonl", "{")}).summary()


def test_an_endless_line_is_refused(load, save, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    with pytest.raises(ZooError, match="line 2: longer than 100"):
        load(save("a.jsonl", ["short", "long" * 50])).summary()


def test_a_bpe_cannot_be_trained_on_shards(load, save):
    with pytest.raises(ZooError, match=r"a\.bin: holds tokens"):
        load(save("a.bin", llmc(range(99))), tokenizer="bpe:300").summary()
