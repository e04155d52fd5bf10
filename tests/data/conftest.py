import json
import random

import numpy as np
import pytest

from zoo.data.datamodule import TextData

SAMPLE = "the of and whale sea ship it's naïve café 東京 🙂 1984 3.14159 (a) end. --- \n \n\n"
WORDS = SAMPLE.split(" ")


@pytest.fixture
def prose():
    """Makes text that is different for each seed."""
    return lambda words, seed=0: " ".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture
def save(tmp_path):
    """Writes text, bytes or a list of documents as JSON Lines, and returns the path."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps({"text": text}) + "\n" for text in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def load(tmp_path):
    """Makes a datamodule with short sequences and a cache of its own."""

    def load(path, **settings):
        path = path if isinstance(path, list) else str(path)
        return TextData(path, **{"seq_len": 8, "cache_dir": str(tmp_path / "cache")} | settings)

    return load


@pytest.fixture
def documents():
    """Reads a split back as a list of texts."""

    def documents(data, split="train"):
        ids = data.prepared.splits[split].open()
        *parts, rest = np.split(ids, np.flatnonzero(ids == data.tokenizer.eos_id) + 1)
        assert len(rest) == 0
        return [data.tokenizer.decode(part) for part in parts]

    return documents
