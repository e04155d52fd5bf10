import gzip
import random

import numpy as np
import pytest

from tests.data.test_formats import array, parquet, sheet
from zoo.data import formats
from zoo.data.splits import LONG

SPLITS = ("train", "val/val", "test/test")
LARGE = {"val_share": 0.2, "test_share": 0.1}


@pytest.fixture
def sides(documents):
    """The set of texts in each split."""
    return lambda data: [
        set(documents(data, split)) if split in data.prepared.splits else set() for split in SPLITS
    ]


def notes(count, first=0):
    return [f"{'A long shared preamble. ' * 3}Note {i}." for i in range(first, first + count)]


def shard(texts, dtype="<u2"):
    return np.array([i for text in texts for i in (*text.encode(), 255)], dtype).tobytes()


def shares(data):
    tokens = [data.prepared.splits[split].tokens for split in SPLITS]
    return [count / sum(tokens) for count in tokens[1:]]


def test_short_documents_are_held_out_whole_and_with_their_copies(load, save, documents):
    texts = notes(5000)
    data = load(save("a.jsonl", texts * 2), val_share=0.1, test_share=0.05)
    train, val, test = (documents(data, split) for split in SPLITS)
    assert sorted(train + val + test) == sorted(texts * 2)
    assert len(set(train)) + len(set(val)) + len(set(test)) == len(texts)
    assert shares(data) == pytest.approx([0.1, 0.05], rel=0.15)


@pytest.mark.parametrize("block", [700, 1 << 18])
@pytest.mark.parametrize("name", ["a.jsonl", "a.bin"])
def test_long_documents_give_up_their_ends(name, block, load, save, sides, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", block)
    letter = "é" if name == "a.jsonl" else "a"
    texts = [letter * 7000 + "v" * 2000 + "t" * 1000, "b" * 14_000 + "V" * 4000 + "T" * 2000]
    assert sides(load(save(name, texts if name == "a.jsonl" else shard(texts)), **LARGE)) == [
        {letter * 7000, "b" * 14_000},
        {"v" * 2000, "V" * 4000},
        {"t" * 1000, "T" * 2000},
    ]


def test_twelve_books_and_a_hundred_notes_give_the_shares(load, save, prose, tmp_path):
    for i, text in enumerate([prose(9000, seed) for seed in range(12)] + notes(100)):
        save(f"c/{i}.txt", text)
    assert shares(load(tmp_path / "c")) == pytest.approx([0.04, 0.01], rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_other_files_move_no_passage(seed, load, save, prose, sides):
    pick, paths, alone = random.Random(seed), [note := save("note.txt", "One note.")], []
    for i in range(6):
        texts = [prose(pick.choice([5, 500, 2500]), pick.random()) for _ in range(3)]
        texts += notes(pick.choice([1, 98, 600]), 1000 * i)
        name, content = pick.choice([(f"{i}.jsonl", texts), (f"{i}.txt", "".join(texts) * 3)])
        paths.append(save(name, content))
        alone.append(sides(load([note, paths[-1]], **LARGE)))
        together = [set().union(*side) for side in zip(*alone, strict=True)]
        assert sides(load(list(paths), **LARGE)) == together


def test_a_document_lands_on_one_side_in_any_format(load, save, prose, sides, tmp_path):
    texts = [f"{note}\nEnd." for note in notes(40)] + [prose(3000)]
    windows = [text.replace("\n", "\r\n") for text in texts]
    for i, text in enumerate(windows):
        save(f"texts/{i}.txt", text)
    expected = sides(load(tmp_path / "texts", **LARGE))
    assert all(len(side) > 1 for side in expected)
    tables = {
        "a.jsonl": windows,
        "a.json.gz": gzip.compress(array(texts)),
        "a.csv": sheet(windows),
        "a.parquet": parquet(text=texts),
    }
    for name, content in tables.items():
        assert sides(load(save(name, content), **LARGE)) == expected


def test_a_last_newline_moves_no_document(load, save, sides):
    plain = sides(load(save("a.jsonl", notes(60)), **LARGE))
    ended = sides(load(save("b.jsonl", [f"{note}\n" for note in notes(60)]), **LARGE))
    assert [{text.rstrip() for text in side} for side in ended] == plain


@pytest.mark.parametrize("block", [200, 1 << 18])
def test_a_shard_is_split_by_its_documents(block, load, save, sides, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", block)
    texts = notes(300)
    shards = [save("a.bin", shard(texts[:99])), save("b.bin", shard(texts[::-1], "<u4"))]
    assert sides(load(shards, **LARGE)) == sides(load(save("a.jsonl", texts), **LARGE))


def test_a_document_of_a_held_out_shard_leaves_training(load, save, documents, tmp_path):
    save("c/train.bin", shard(["", "only for training", "in both"]))
    save("c/val.bin", shard(["", "in both"]))
    assert documents(load(tmp_path / "c", test_share=0)) == ["", "only for training"]


def test_named_sets_replace_the_share_only_beside_them(load, save, prose, sides, tmp_path):
    book, wiki = prose(3000), prose(3000, 1)
    books = save("books/a.jsonl", [book, *notes(50)])
    train, val, _ = sides(load(books, val_share=0.2, test_share=0))
    save("wiki/train.jsonl", [wiki, book, *notes(50)])  # with copies, which must follow
    save("wiki/val.txt", "named")
    data = load([books, str(tmp_path / "wiki")], val_share=0.2, test_share=0)
    assert sides(data) == [train | {wiki}, val | {"named"}, set()]


def test_a_corpus_of_one_short_document_gives_its_end(load, save, sides):
    data = load(save("a.txt", "a" * 70 + "v" * 20 + "t" * 10), **LARGE)
    assert sides(data) == [{"a" * 70}, {"v" * 20}, {"t" * 10}]


def test_a_set_that_gets_no_text_is_left_out_with_a_warning(load, save, documents, caplog):
    data = load(save("a.jsonl", texts := ["a" * (LONG - 1), "b"]))
    assert (documents(data), data.val_names, data.test_names) == (texts, [], [])
    assert "There is no val set" in caplog.text


def test_named_sets_replace_the_share_and_never_reach_training(load, save, documents, tmp_path):
    save("c/web.jsonl", ["only for training", "also in the code set"])
    wiki = save("c/wiki.txt", "inside the training folder")
    code = save("code.jsonl", ["also in the code set"])
    data = load(tmp_path / "c", val={"wiki": wiki, "code": [code]}, test=save("t.txt", "tested"))
    assert (data.val_names, data.test_names) == (["wiki", "code"], ["test"])
    assert documents(data) == ["only for training"]
    assert documents(data, "val/wiki") == ["inside the training folder"]
    assert documents(data, "val/code") == ["also in the code set"]
    firsts = [next(iter(loader))["tokens"][0] for loader in data.val_dataloader()]
    assert [data.tokenizer.decode(row) for row in firsts] == ["inside t", "also in "]


def test_the_split_is_the_same_for_every_tokenizer(load, save, prose, documents):
    path = save("a.txt", prose(2400))
    subwords = load(path, tokenizer="openai-community/gpt2")
    assert documents(subwords, "val/val") == documents(load(path), "val/val")


def test_a_long_copy_is_known_without_its_first_newline(load, save, prose, documents):
    book = prose(80_000)
    train = save("train.jsonl", [book.strip(), "Only this trains."])
    assert len(book) > 2**18
    assert documents(load(train, val=save("v.txt", f"\n{book}"), test_share=0)) == [
        "Only this trains."
    ]


def test_a_file_with_a_splits_bare_name_needs_no_partner(load, save, documents, tmp_path):
    for name in ("a", "validation", "test"):
        save(f"c/{name}.txt", f"The text of {name}.")
    data = load(tmp_path / "c", val_share=0, test_share=0)
    assert (documents(data), data.val_names, data.test_names) == (
        ["The text of a."],
        ["val"],
        ["test"],
    )
    assert documents(load(tmp_path / "c/test.txt", val_share=0, test_share=0)) == [
        "The text of test."
    ]


def test_tsv_without_quoting_keeps_its_rows(load, save, documents):
    texts = ['"Go, he said', "in between", 'and left"', '"A" or "B"']
    rows = "".join(f"{n}\t{text}\n" for n, text in enumerate([*texts, '"a ""b"""']))
    data = load(save("a.tsv", f"id\ttext\n{rows}"), val_share=0, test_share=0)
    assert documents(data) == [*texts, 'a "b"']
