import pytest

from zoo.model.decoding import cache


@pytest.fixture(autouse=True)
def _unwritten_cache_is_loud(monkeypatch):
    """Reading what was never written must change the result, whatever the allocator returns."""
    buffer = cache._buffer

    def loud(facts, name, *rest):
        return buffer(facts, name, *rest).fill_(0 if name in facts.fixed else 99)

    monkeypatch.setattr(cache, "_buffer", loud)
