from pathlib import Path

import pytest

from zoo.data.corpus import Corpus


@pytest.fixture
def splits(save, tmp_path):
    """Saves the files, and returns their names by the split that they are found in."""

    def splits(files, paths=("",)):
        for name in files:
            save(name, "x")
        found = Corpus({"train": [str(tmp_path / path) for path in paths]}).files(Path("cache"))
        return {
            split: [file.path.removeprefix(f"{tmp_path}/") for file in files]
            for split, files in found.items()
        }

    return splits


@pytest.mark.parametrize(
    "files",
    [
        ("train.txt", "val.txt", "test.txt"),
        ("training1.txt", "dev1.txt", "evaluation1.txt"),
        ("train-00000-of-00002-ab12.txt", "validation-00000-of-00001-cd.txt", "eval-0-of-1.txt"),
        ("wiki.train.txt", "wiki.valid.txt.gz", "wiki.testing.md"),
        ("web_train_000001.txt", "web_val_000000.txt", "web_test_000000.txt"),
        ("my train file.csv", "my-val-file.csv", "my_test_file.csv"),
        ("Train/a_test.txt", "dev/train.txt", "test/a.txt"),
        ("train/00.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        ("train.txt", "val_set.txt", "TEST.TXT"),
    ],
)
@pytest.mark.parametrize("form", ["folder", "glob", "list", "parent"])
def test_files_named_as_held_out_are_held_out(files, form, splits):
    home = "train_data/wiki"
    train, val, test = (f"{home}/{name}" for name in files)
    paths = {
        "folder": [home, "books"],
        "glob": [f"{home}/**/*", "books/*"],
        "list": [*(f"{home}/{name.partition('/')[0]}" for name in files), "books/a.txt"],
        "parent": [""],
    }
    assert splits([train, val, test, "books/a.txt"], paths[form]) == {
        "train": ["books/a.txt", train],
        "val/val": [val],
        "test/test": [test],
    }


@pytest.mark.parametrize(
    "files",
    [
        ["the_girl_on_the_train.txt", "the_test_of_courage.txt"],
        ["test_pilot.txt", "train_dreams.txt"],
        ["The Test.txt", "The Train.txt"],
        ["A Test of Wills.txt", "train.txt"],
        ["contest.txt", "train.txt", "valley.txt"],
        ["books/a_test_of_wills.txt", "wiki/train.txt"],
        ["a.txt", "dev/b.txt", "test.txt"],
    ],
)
def test_a_title_is_not_a_split(files, splits):
    assert splits(files) == {"train": files}


def test_folders_above_a_source_name_no_split(splits):
    files = ["dev/books/a.txt", "train/books/a.txt"]
    assert splits(files, ["dev/books", "train/books"]) == {"train": files}
