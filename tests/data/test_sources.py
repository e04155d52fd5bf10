import os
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
    assert splits["train"]["documents"] <= len(paths)
    assert splits["val/val"]["tokens"] / splits["train"]["tokens"] == pytest.approx(4 / 95, rel=0.1)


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
    "path", [".", "*", "**", "**/*", "**/*.*", "texts/..", "texts/../**/*.txt", "**/"]
)
def test_no_form_of_path_reads_hidden_folders_or_the_zoos_output(path, save, tmp_path):
    texts = {save("texts/a.txt", "x"), save("logs/ship/b.txt", "x")}
    for name in [
        ".git/a.txt",
        "texts/.old/deep/a.txt",
        "cache/a.txt",
        "logs/mha/version_0/output.txt",
        "checkpoints/s/mha/version_12/last.ckpt",
        "logs/s/study.json",
        "logs/s/slurm/a.txt",
        "moved/run.json",
        "moved/config.yaml",
        "out/report.json",
        "out/runs.csv",
        "prepared/zoo-data.json",
    ]:
        save(name, "x")
    found = find([f"{tmp_path}/{path}"], "data.path", tmp_path / "cache")
    assert {os.path.normpath(file.path) for file in found} == texts


def test_a_hidden_folder_is_read_when_the_path_spells_it(save, names):
    save("a/.data/b.txt", "x")
    assert names("a/.data") == names("a/.data/*") == names("*/.data/*") == ["a/.data/b.txt"]


@pytest.mark.parametrize("path", [".", "**/*"])
@pytest.mark.parametrize("shards", ["stray.bin", "training_args.bin", "old/train.bin old/val.bin"])
def test_stray_shards_never_replace_text(path, shards, save, names):
    for name in ("a.txt", *shards.split()):
        save(name, "x")
    with pytest.raises(ZooError, match=r"both token shards, .*\.bin, and text, .*a\.txt"):
        names(path)


@pytest.mark.parametrize("path", [".", "*"])
def test_the_text_that_split_shards_were_made_from_is_left_out(path, save, names):
    for name in ("input.txt", "train.bin", "val.bin"):
        save(name, "x")
    assert names(path) == ["train.bin", "val.bin"]


def test_a_folder_names_the_formats_that_it_leaves_out(save, names, caplog):
    save("a.epub", "x")
    with pytest.raises(ZooError, match=r"only files with \.epub"):
        names(".")
    save("b.txt", "x")
    with caplog.at_level("INFO", "zoo"):
        assert names(".") == ["b.txt"]
    assert "Leaving out the files with .epub" in caplog.text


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
