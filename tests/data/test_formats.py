import bz2
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from zoo.data import formats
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
}


@pytest.mark.parametrize("kind", ["txt", "jsonl"])
@pytest.mark.parametrize("variant", SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(kind, variant, load, save, prose, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", 101)
    data = prose(3000).encode() if kind == "txt" else lines(prose(20, i) for i in range(150))
    suffix, change = SAVED_AS[variant]
    other = save(f"Mes données/Été 1.{kind.upper()}{suffix}", change(data))
    assert load(other).fingerprint == load(save(f"a.{kind}", data)).fingerprint


def test_records_are_documents_in_every_format(load, save, prose, documents):
    texts = [prose(20, i) + "\u2028\x0c\x85" for i in range(300)]
    with_empty = ["", *texts, "", ""]
    spaced = b"\n" + lines(with_empty, "body").replace(b"}\n", b"}\n \n\n").rstrip()
    for path in (save("a.jsonl", spaced), save("a.parquet", parquet(body=with_empty))):
        assert documents(load(path, text_field="body", **ALL)) == texts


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
    "deep.jsonl": (b"[" * 200_000, "line 1: not one JSON object"),
    "array.json": (b'[{"text": "a"}]', "line 1: expected one object per line"),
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
    monkeypatch.setattr(formats, "MAX_LINE", 100)
    with pytest.raises(ZooError, match="line 2: longer than 100"):
        load(save("a.jsonl", ["short", "long" * 50])).summary()


def test_a_bpe_cannot_be_trained_on_shards(load, save):
    with pytest.raises(ZooError, match=r"a\.bin: holds tokens"):
        load(save("a.bin", llmc(range(99))), tokenizer="bpe:300").summary()
