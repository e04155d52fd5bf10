import gc
import importlib
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch

# Triton reads this once, when it is first imported, which Lightning and torch._dynamo also do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Test workers share the cores, and spinning threads would starve each other.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# The hub's HTTP client overflows on a wait of 25 days or more, which some machines set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.getenv("HF_HUB_ETAG_TIMEOUT", "10")), 3600))
# Collecting among the libraries' millions of objects takes long, here and in each subprocess.
gc.set_threshold(200_000)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("interpreter"):
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    import huggingface_hub.constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # keep downloads between runs
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_plugins_left_over():
    from zoo import registered
    from zoo.attention import importing

    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in importing.HOMES]:
        del sys.modules[name]
    for state in (importing.HOMES, registered.ADDED, registered._recorded_files):
        state.clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin package for this test and its subprocesses."""
    from tests.helpers import write_plugin
    from zoo.attention import registry

    site, packages = tmp_path / "site-packages", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def install(package, source, **entry_points):
        write_plugin(site, package, textwrap.dedent(source), **entry_points)
        packages.append(package)
        importlib.invalidate_caches()
        registry._entries.cache_clear()

    yield install
    registry._entries.cache_clear()
    for package in packages:
        sys.modules.pop(package, None)


@pytest.fixture
def lab(tmp_path, monkeypatch, capsys):
    """An empty working folder with a small corpus and a small recipe."""
    from tests.lab import Lab

    monkeypatch.chdir(tmp_path)
    return Lab(tmp_path, capsys)
