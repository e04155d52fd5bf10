"""Plugins as users get them: separate packages that pip installs."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, python
from zoo.attention import registry
from zoo.testing import checks


def pip_install(source, target):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--quiet"
    python("-m", "pip", "install", *options, "--target", target, source)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    pip_install(ROOT / "examples/plugins", site := tmp_path_factory.mktemp("site"))
    return site


@pytest.fixture
def on_path(monkeypatch):
    def on_path(site):
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        importlib.invalidate_caches()
        registry._entries.cache_clear()

    monkeypatch.setattr(checks, "KERNELS", ["torch", "reference"])
    yield on_path
    registry._entries.cache_clear()
    sys.modules.pop("my_idea", None)


@pytest.mark.parametrize("name", ["normed_mqa", "differential", "sigmoid"])
def test_an_example_is_listed_checked_trained_and_sampled(lab, examples, on_path, name):
    on_path(examples)
    assert "from the package zoo-examples" in lab.zoo("list", name)
    checked = lab.zoo("check", name, "--length=75", "--model.n_layers=1")
    assert checked.count("passed") == (11 if name == "sigmoid" else 12)
    assert "unfair" not in checked
    (lab.folder / "plugin.yaml").write_text(f"model: {{attention: {name}, routing: {{top_k: 2}}}}")
    lab.fit("run", "--config=plugin.yaml", "--data.mask_documents=true", "--model.ffn_dim=64")
    assert lab.curve("run", "val/loss")[-1][1] < 4
    printed = lab.zoo(
        "generate", lab.checkpoint("run"), "--prompt=def ", "--temperature=0", "--max_new_tokens=40"
    )
    assert printed.startswith("def ")
    assert len(printed) == 4 + 40 + 1


def test_the_examples_use_no_private_name():
    for file in (ROOT / "examples").rglob("*.py"):
        assert "._" not in file.read_text().replace("super().__init__", "")
        assert "from zoo" not in file.read_text()


def test_a_new_package_passes_as_it_stands(lab, on_path, monkeypatch):
    assert "pip install -e ./my_idea-plugin" in lab.zoo("new", "my_idea")
    pip_install("./my_idea-plugin", "site")
    on_path(lab.folder / "site")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    Path("my_idea-plugin/conftest.py").write_text("import zoo.testing\nzoo.testing.LENGTH = 75")
    assert "13 passed" in python("-m", "pytest", "-q", "my_idea-plugin").stdout
    lab.fit("run", "--config=my_idea-plugin/recipe.yaml")
    assert lab.record("run")["versions"]["my-idea"] == "0.1.0"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["My-Idea"], "lower-case"),
        (["gqa"], "already a variant"),
        (["json"], "Python module"),
        (["fine", "."], "not an empty"),
    ],
)
def test_new_overwrites_and_shadows_nothing(lab, args, message):
    assert message in lab.error("new", *args)
