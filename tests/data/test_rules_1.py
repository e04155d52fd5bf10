"""Runs from release 0.2.0 resume only on the very tokens that it prepared."""

import bz2

import numpy as np
import pytest

from tests.data.test_store import FORMAT_1
from zoo.errors import ZooError


def squares(count, first=0):
    return [f"{i} squared is {i * i}.\r\n" for i in range(first, first + count)]


def text(count, first=0):
    return "".join(squares(count, first))


def shard(dtype):
    return (np.arange(3000) * 7 % 256).astype(dtype).tobytes()


CORPORA = {  # by name: the files, and the path to them
    "few": ({"a.txt": text(50), "b.md.bz2": bz2.compress(text(900).encode()), "c.csv": "a"}, ""),
    "counted": ({"a.jsonl": squares(150), "b.txt": text(200), "README.md": "a"}, ""),
    "many": ({"a.jsonl": squares(2500), "state.json": ["a"]}, ""),
    "named": ({"The Train.txt": text(99), "a/A Test.txt": text(9), "eval.txt": text(19)}, ""),
    "shards": ({"a.txt": text(99), "b.bin": shard("<u2"), "c.bin": shard("<u4")}, ""),
    "glob": ({".old/a.txt": text(99), "b.csv": "text\n" + text(99, 99)}, "**/*.*"),
}
RELEASED = {  # what it gave: the fingerprint, and the folder in the cache
    "few": ("13e464fa20854e758a19da50", "ab443c951210eee8838bcd72"),
    "counted": ("4c43202554f85532a8b58b49", "d24cad39a4af0232eb68b42c"),
    "many": ("fc6c341f5400084c388a22b3", "125ebace83137bd2aac3e9dc"),
    "named": ("86eb186d220e0169c4713780", "de0e90dc54337c7daeea65c8"),
    "shards": ("e3e05af22468745a1b39cb22", "14c22405fba6302207e195b0"),
    "glob": ("22331eb3ee3f39795b9f5a2e", "bfc29955ce2b6ec43f29c6b9"),
}


@pytest.mark.parametrize("name", CORPORA)
def test_the_first_rules_give_what_the_release_gave(name, load, save, tmp_path):
    files, path = CORPORA[name]
    for file, content in files.items():
        save(f"c/{file}", content)
    data = load(tmp_path / "c" / path, split_rules=1)
    assert (data.fingerprint, data.prepared.folder.name) == RELEASED[name]


def test_the_two_rules_share_a_cache_and_not_their_data(load, save):
    path = save("a.jsonl", squares(150))
    assert load(path, split_rules=1).fingerprint != load(path).fingerprint


def test_prepared_data_keeps_its_splits_under_either(load):
    assert load(FORMAT_1, split_rules=1).summary() == load(FORMAT_1).summary()


def test_other_rules_are_refused(load):
    with pytest.raises(ZooError, match=r"data\.split_rules must be 1 or 2"):
        load("unread", split_rules=3)
