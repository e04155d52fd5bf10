import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from zoo.data import encode, formats, prepare, store
from zoo.data.tokenizer import ByteTokenizer
from zoo.errors import ZooError

PREPARE = """
import os, signal, sys
from pathlib import Path
from zoo.data import corpus, encode, prepare

path, cache, fatal = sys.argv[1:]
encode.BATCH, encode.COMMIT_EVERY = 1000, 5000
batches = encode._batches

def dying(*args):
    print("encoding")
    for index, batch in enumerate(batches(*args)):
        if index == int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)
        yield batch

encode._batches = dying
print(prepare.prepare(corpus.Corpus({"train": [path]}), Path(cache)).fingerprint)
"""


def start(path, cache, fatal=-1):
    command = [sys.executable, "-c", PREPARE, str(path), str(cache), str(fatal)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def corpus(save, prose, tmp_path):
    for shard in range(3):
        save(f"c/{shard}.jsonl", [prose(50, 100 * shard + i) for i in range(100)])
    return tmp_path / "c"


@pytest.fixture
def encoded(monkeypatch):
    """The length of every text that is encoded."""
    lengths, encode_batch = [], ByteTokenizer.encode_batch

    def spy(self, texts):
        lengths.extend(map(len, texts))
        return encode_batch(self, texts)

    monkeypatch.setattr(ByteTokenizer, "encode_batch", spy)
    return lengths


def test_content_is_hashed_and_encoded_once(corpus, load, encoded, monkeypatch):
    expected = load(corpus).fingerprint
    encoded.clear()
    shutil.copytree(corpus, corpus.with_name("copy"))
    assert load(corpus.with_name("copy")).fingerprint == expected
    monkeypatch.setattr(prepare, "_hash", None)
    assert load(corpus, seq_len=5, seed=3, batch_size=2).fingerprint == expected
    assert not encoded


def test_the_fingerprint_follows_content_and_settings_but_not_names(corpus, load, tmp_path):
    seen = [load(corpus).fingerprint]
    (corpus / "0.jsonl").rename(corpus / "z.jsonl")
    assert load(corpus, cache_dir=str(tmp_path / "other")).fingerprint == seen[0]
    for setting in ({"val_share": 0.2}, {"test_share": 0}, {"tokenizer": "openai-community/gpt2"}):
        seen.append(load(corpus, **setting).fingerprint)
    path = corpus / "1.jsonl"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"whale", b"shark", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(load(corpus).fingerprint)
    assert len(set(seen)) == 5


def test_a_killed_preparation_resumes(corpus, load, encoded, tmp_path):
    expected = load(corpus, cache_dir=str(tmp_path / "other")).fingerprint
    whole = sum(encoded)
    for fatal in (1, 34, 29):
        process = start(corpus, tmp_path / "cache", fatal)
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    encoded.clear()
    assert load(corpus).fingerprint == expected
    assert 0 < sum(encoded) < 0.5 * whole  # neither longer try got half-way alone


@pytest.mark.parametrize("lose_files", [False, True])
def test_a_full_disk_is_reported_and_one_long_file_resumes(
    lose_files, load, save, prose, tmp_path, monkeypatch
):
    for module, name, value in (
        (formats, "BLOCK", 999),
        (encode, "BATCH", 1),
        (encode, "COMMIT_EVERY", 1),
    ):
        monkeypatch.setattr(module, name, value)
    path, gpt2 = save("a.txt", prose(3000)), {"tokenizer": "openai-community/gpt2"}
    expected = load(path, cache_dir=str(tmp_path / "other"), **gpt2).fingerprint
    commit = encode._commit

    def fill_up(journal, end, outputs):
        if end[1] > 5:
            raise OSError("No space left on device")
        commit(journal, end, outputs)

    with monkeypatch.context() as patch:
        patch.setattr(encode, "_commit", fill_up)
        with pytest.raises(ZooError, match=r"data\.cache_dir: .*No space left"):
            load(path, **gpt2).summary()
    if lose_files:
        next(tmp_path.glob("cache/*.partial/split-0.ids")).unlink()
    assert load(path, **gpt2).fingerprint == expected


def test_of_several_processes_one_prepares(corpus, load, tmp_path):
    processes = [start(corpus, tmp_path / "cache") for _ in range(3)]
    lines = [line for process in processes for line in process.communicate()[0].split()]
    expected = load(corpus, cache_dir=str(tmp_path / "other")).fingerprint
    assert sorted(lines) == sorted([expected] * 3 + ["encoding"])


def test_without_locks_rivals_do_not_spoil_each_others_work(corpus, load, tmp_path, monkeypatch):
    expected, seal = load(corpus, cache_dir=str(tmp_path / "other")).fingerprint, store.seal

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def be_overtaken(*args):
        monkeypatch.setattr(store, "seal", seal)
        assert load(corpus).fingerprint == expected
        seal(*args)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(store, "seal", be_overtaken)
    assert load(corpus).fingerprint == expected
    assert not list(tmp_path.glob("cache/*.partial"))


def test_a_file_that_changes_meanwhile_is_not_cached(load, save, documents, monkeypatch):
    path, encode_corpus = save("a.txt", "old " * 100), prepare.encode_corpus

    def edit_first(*args):
        save("a.txt", "newer " * 100)
        encode_corpus(*args)

    with monkeypatch.context() as patch:
        patch.setattr(prepare, "encode_corpus", edit_first)
        with pytest.raises(ZooError, match=r"a\.txt: changed while"):
            load(path).summary()
    assert documents(load(save("a.txt", "old " * 100)))[0].startswith("old old")


def test_prepared_data_works_without_its_sources(corpus, load, tmp_path):
    settings = {"tokenizer": "openai-community/gpt2", "val_share": 0.1}
    summary = load(corpus, **settings).summary()
    shutil.rmtree(corpus)
    assert load(corpus, **settings).summary() == summary
    with pytest.raises(ZooError, match="does not exist"):
        load(corpus).summary()
    moved = shutil.move(summary["prepared"], tmp_path / "moved")
    assert (
        load(moved).summary()
        == load(moved, **settings).summary()
        == summary | {"prepared": str(moved)}
    )
    with pytest.raises(ZooError, match="does not exist"):
        load(corpus, **settings).summary()
    for name, value in {"tokenizer": "bpe:300", "val_share": 0.2, "val": "more.txt"}.items():
        with pytest.raises(ZooError, match=rf"data\.{name} .*prepared"):
            load(moved, **{name: value}).summary()


def test_sources_that_are_only_partly_gone_are_an_error(corpus, load):
    paths = [str(path) for path in corpus.iterdir()]
    load(paths).summary()
    Path(paths[1]).unlink()
    with pytest.raises(ZooError, match="does not exist"):
        load(paths).summary()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_corpus(name, load, save, prose, monkeypatch):
    monkeypatch.setattr(encode, "BATCH", 1 << 16)
    monkeypatch.setattr(formats, "BLOCK", 1 << 14)
    texts = [prose(1000)] * 4000
    content = {
        "a.txt": lambda: "".join(texts),
        "a.jsonl": lambda: texts,
        "a.json": lambda: json.dumps([{"text": text} for text in texts]),
        "a.csv": lambda: "text\n" + "".join(f'"{text}"\n' for text in texts),
    }
    data = load(save(name, content[name]()))
    tracemalloc.start()
    try:
        assert data.train_tokens > 16e6
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


def test_the_default_cache_follows_xdg(load, save, prose, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    folder = load(save("a.txt", prose(99)), cache_dir=None).prepared.folder
    assert folder.parent == tmp_path / "xdg/attention-zoo/data"
    assert json.loads((folder / store.MANIFEST).read_text())["format"] == store.FORMAT
