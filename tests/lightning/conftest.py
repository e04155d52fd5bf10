import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _texts(lab, monkeypatch):
    text = Path("text.txt").read_text()
    Path("short.txt").write_text(text[:1000])
    Path("val.txt").write_text(text[1000:1300])
    before = os.environ.copy()
    yield
    os.environ.clear()  # seed_everything and the launchers leave their settings there
    os.environ.update(before)
