import json
import shutil
from pathlib import Path

import pytest

from zoo.data.store import FORMAT, MANIFEST
from zoo.errors import ZooError

FORMAT_1 = Path(__file__).with_name("format-1")


def test_format_1_opens(load, documents):
    """Later releases must pass this with the folder as it was committed."""
    data = load(FORMAT_1)
    assert data.fingerprint == "f8e24799b6d25cc622031156"
    assert documents(data) == [
        "Attention is what each token leaves behind,",
        "and how a query reads it.",
    ]
    assert documents(data, "val/val") == ["Déjà vu."]
    assert data.test_names == []
    assert next(iter(data.train_dataloader()))["tokens"].shape == (8, 8)


def test_a_newer_format_is_refused(load, save, tmp_path):
    save(f"newer/{MANIFEST}", json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ZooError, match=rf"data format {FORMAT + 1}.*Upgrade"):
        load(tmp_path / "newer").summary()


@pytest.mark.parametrize("name", [MANIFEST, "split-0.ids", "tokenizer-state.json"])
def test_a_truncated_copy_is_refused(name, load, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:-5])
    with pytest.raises(ZooError, match="copy is damaged"):
        load(folder).summary()
