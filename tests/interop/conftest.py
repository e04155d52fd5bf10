import pytest
import torch

import zoo
from tests.interop.llamas import SMOLLM2, write_llama


@pytest.fixture(scope="session")
def smollm2():
    """Ours, and transformers' with its tokenizer, both in float32."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return zoo.load(SMOLLM2), theirs, AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture
def llama(tmp_path):
    """A folder with a tiny Llama, whose tokenizer puts <s> before any text."""
    write_llama(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path / "hub"` as any repository. The result lists the files downloaded."""
    served, commit, downloaded = tmp_path / "hub", tmp_path / "snapshots" / "c0ffee", []

    def snapshot_download(repository, revision, allow_patterns, **_):
        assert revision == (commit.name if downloaded else None)
        for name in allow_patterns:
            if (served / name).is_file():
                (commit / name).parent.mkdir(parents=True, exist_ok=True)
                (commit / name).write_bytes((served / name).read_bytes())
                downloaded.append(name)
        return str(commit)

    monkeypatch.setattr("zoo.interop.folders.snapshot_download", snapshot_download)
    return downloaded
