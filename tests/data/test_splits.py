import pytest

from zoo.data import formats

SPLITS = ("train", "val/val", "test/test")


@pytest.mark.parametrize("count", [100, 5000])
def test_many_documents_are_held_out_whole_and_with_their_copies(count, load, save, documents):
    texts = [f"{'A long shared preamble. ' * 3}Document {i}." for i in range(count)]
    data = load(save("a.jsonl", texts * 2), val_share=0.1, test_share=0.05)
    train, val, test = (documents(data, split) for split in SPLITS)
    assert sorted(train + val + test) == sorted(texts * 2)
    assert len(set(train)) + len(set(val)) + len(set(test)) == count
    assert len(val) == pytest.approx(0.1 * 2 * count, rel=0.15)
    assert len(test) == pytest.approx(0.05 * 2 * count, rel=0.15)


def test_a_tiny_share_still_holds_out_a_whole_document(load, save, documents):
    texts = [f"Document {i}." for i in range(200)]
    (held_out,) = documents(load(save("a.jsonl", texts), val_share=1e-6), "val/val")
    assert held_out in texts


@pytest.mark.parametrize("block", [7, 1 << 18])
def test_few_documents_give_up_their_ends(block, load, save, documents, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", block)
    texts = ["é" * 70 + "v" * 20 + "t" * 10, "b" * 140 + "V" * 40 + "T" * 20]
    data = load(save("a.jsonl", texts), val_share=0.2, test_share=0.1)
    assert [documents(data, split) for split in SPLITS] == [
        ["é" * 70, "b" * 140],
        ["v" * 20, "V" * 40],
        ["t" * 10, "T" * 20],
    ]


def test_one_large_file_among_many_small_ones_gives_up_its_end(load, save, documents, tmp_path):
    save("c/notes.jsonl", [f"Note {i}." for i in range(200)])
    save("c/book.txt", "b" * 9000 + "v" * 1000)
    data = load(tmp_path / "c", val_share=0.1, test_share=0)
    assert "b" * 9000 in documents(data)
    assert "v" * 1000 in documents(data, "val/val")
    assert all(text.endswith(".") for text in documents(data, "val/val") if text[0] != "v")


def test_many_copies_of_one_document_are_few(load, save, documents):
    data = load(save("a.jsonl", ["a" * 90 + "v" * 10] * 500), val_share=0.1, test_share=0)
    assert set(documents(data, "val/val")) == {"v" * 10}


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
    path = save("a.txt", prose(2000))
    subwords = load(path, tokenizer="openai-community/gpt2")
    assert documents(subwords, "val/val") == documents(load(path), "val/val")
