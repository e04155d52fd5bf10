import sysconfig
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from zoo.data.sources import find
from zoo.errors import ZooError


@pytest.fixture
def names(tmp_path):
    def names(*paths):
        files = find([str(tmp_path / path) for path in paths], "data.path", tmp_path / "cache")
        return [Path(file.path).relative_to(tmp_path).as_posix() for file in files]

    return names


def test_the_embedded_corpus_is_the_standard_library_without_tests_or_tables(load, tmp_path):
    root = sysconfig.get_path("stdlib")
    paths = [Path(file.path).relative_to(root) for file in find(["stdlib"], "", tmp_path)]
    assert {Path("argparse.py"), Path("unittest/case.py")} <= set(paths)
    parts = {part for path in paths for part in path.parts}
    assert not parts & {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    assert not any(part.startswith("_sysconfigdata") for part in parts)
    splits = load("stdlib").summary()["splits"]
    assert 5e6 < splits["train"]["tokens"] < 2e7
    assert sum(split["documents"] for split in splits.values()) <= len(paths)


def test_a_folder_gives_its_corpus_files_at_any_depth(save, names):
    corpus = ["A.TXT", "b.jsonl.gz", "deep/er/c.parquet"]
    for name in [*corpus, "README.md", "._A.TXT", ".git/x.txt", "cover.png", "cache/y.json"]:
        save(name, "x")
    assert names(".") == corpus


def test_globs_take_any_extension_and_overlaps_count_once(save, names):
    for name in ("a.py", "sub/b.py", "sub/c.txt", "._a.py"):
        save(name, "x")
    assert names("**/*.py") == ["a.py", "sub/b.py"]
    assert names("sub", "sub/c.txt", "s*") == ["sub/c.txt"]


def test_names_that_look_like_globs_are_found(save, names):
    save("mes données [v2]/été [1].txt", "x")
    assert names("mes données [v2]") == names("mes données [v2]/été [1].txt") != []


def test_links_are_followed(save, names, tmp_path):
    save("store/a.txt", "x")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/file.txt").symlink_to(tmp_path / "store/a.txt")
    (tmp_path / "c/folder").symlink_to(tmp_path / "store")
    assert names("c") == ["c/file.txt", "c/folder/a.txt"]
    (tmp_path / "c/broken.txt").symlink_to(tmp_path / "nowhere")
    with pytest.raises(ZooError, match=r"broken\.txt"):
        names("c")


def test_relative_and_home_paths(load, save, prose, tmp_path, monkeypatch):
    expected = load(save("sub/a.txt", prose(100))).fingerprint
    monkeypatch.chdir(tmp_path / "sub")
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (".", "a.txt", "../sub/", "./*.txt", "~/sub"):
        assert load(path).fingerprint == expected


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.txt", "val.txt", "test.txt"),
        ("data/train-00000-of-1.txt", "data/validation-00000-of-1.txt", "data/test-0.txt"),
        ("Train/a_test.txt", "dev/a.txt", "test/a.txt"),
    ],
)
def test_files_named_as_held_out_are_held_out(train, val, test, load, save, documents, tmp_path):
    texts = {"train": "to train on", "val/val": "to validate on", "test/test": "to test on"}
    for name, text in zip((train, val, test), texts.values(), strict=True):
        save(f"c/{name}", text)
    data = load(tmp_path / "c")
    assert {split: documents(data, split)[0] for split in texts} == texts
    assert len(documents(data)) == 1


def test_split_words_mean_nothing_without_a_train_file(load, save, prose, documents, tmp_path):
    save("train/a test of courage.txt", prose(100))
    save("train/other.txt", prose(100, 1))
    assert len(documents(load(tmp_path / "train"))) == 2


def test_hub_paths_read_like_local_ones(load):
    local = load(hf_hub_download("openai-community/gpt2", "merges.txt"))
    assert load("hf://openai-community/gpt2/merges.txt").fingerprint == local.fingerprint
    assert load("hf://openai-community/gpt2/merges.*").fingerprint == local.fingerprint
    with pytest.raises(ZooError, match=r"data\.path: hf://.*absent\.txt does not exist"):
        load("hf://openai-community/gpt2/absent.txt").summary()


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent.txt", "does not exist"), ("*.txt", "no file matches"), (".", r"has no \.txt")],
)
def test_no_corpus_is_refused(path, message, load, save, tmp_path):
    save("cover.png", "x")
    with pytest.raises(ZooError, match=rf"data\.path: .*{message}"):
        load(tmp_path / path).summary()
