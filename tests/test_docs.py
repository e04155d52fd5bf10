import importlib
import re
import shlex

import pytest
import torch

import zoo
from benchmarks import publish
from tests.helpers import ROOT, random_model, random_tokens
from zoo.conversion.converting import convert
from zoo.conversion.settings import Conversion
from zoo.training import recipes
from zoo.training.experiment import Experiment
from zoo.training.resolving import parse

PAGES = [ROOT / "README.md", ROOT / "checkpoints/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_code(name):
    names = {"zoo": zoo}
    for code in blocks(ROOT / name, "python"):
        exec(code, names)
    return names


def test_the_plugin_pages_code_runs(install):
    names = run_code("docs/plugins.md")
    names["test_conforms"]("checkpoint")
    assert all(weight.grad.any() for layer in names["layers"] for weight in layer.parameters())
    install("from_the_docs", blocks(ROOT / "docs/plugins.md", "python")[0], normed="NormedMQA")
    zoo.testing.require("batch_rows", "normed")


def test_the_contract_pages_variant_keeps_the_fast_decode():
    zoo.register("squashed", cls := run_code("docs/contract.md")["SquashedLatents"])
    assert cls.decode is zoo.attention.MLA.decode
    zoo.testing.require("decoding", "squashed", n_layers=1)


def test_the_contract_pages_start_is_nearly_exact():
    zoo.register("squashed", run_code("docs/contract.md")["SquashedValues"])
    old, data = random_model("mqa", vocab_size=256), zoo.TextData(zoo.__file__, seq_len=16)
    design = old.architecture.overridden({"attention": "squashed"})
    new = convert(old, design, data, Conversion(tokens=0), torch.float32).model
    torch.testing.assert_close(new(random_tokens(1, 9)), old(random_tokens(1, 9)), atol=0.2, rtol=0)


def test_the_contract_page_names_all_that_plugins_can_import():
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("contract", "plugins"))
    assert [name for name in zoo.attention.__all__ if not re.search(rf"\b{name}\b", pages)] == []


def test_the_kernel_pages_code_runs():
    assert run_code("docs/kernels.md")["out"].isfinite().all()


def test_the_decoding_pages_code_runs(lab):
    lab.fit("gqa")
    assert [len(ids) for ids in run_code("docs/decoding.md")["new_ids"]] == [32, 32]


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_pages_code_runs(lab, monkeypatch):
    (lab.folder / "books").mkdir()
    (lab.folder / "text.txt").rename("books/text.txt")
    monkeypatch.setenv("PL_TRAINER_ACCELERATOR", "cpu")
    names = {"zoo": zoo}
    for code in blocks(ROOT / "docs/lightning.md", "python"):
        exec(re.sub(r"(max_steps\W+)\d+", r"\g<1>2", code), names)
    assert names["run"].curves.index.tolist() == [1, 2]
    assert names["module"].latest["test/loss"] < 5.6


def test_the_readmes_plugin_conforms(install):
    install("from_the_readme", blocks(ROOT / "README.md", "python")[0], normed="NormedMQA")
    zoo.testing.require("decoding", "normed", n_layers=1)


@pytest.mark.parametrize(("name", "counts"), [("sweeps", [9, 48, 18, 9]), ("reports", [9])])
def test_the_studies_shown_are_valid(lab, name, counts):
    (lab.folder / "mine.py").write_text(blocks(ROOT / "README.md", "python")[0])
    for text, count in zip(blocks(ROOT / f"docs/{name}.md", "yaml"), counts, strict=True):
        (lab.folder / "shown.yaml").write_text(text)
        assert f"{count} runs" in lab.zoo("sweep", "shown.yaml", "--dry-run")


def test_the_demos_study_is_valid(lab):
    assert "12 runs" in lab.zoo("sweep", str(ROOT / "examples/demo.yaml"), "--dry-run")


def test_the_published_tables_follow_from_the_kept_results():
    page, archives = publish.PAGE.read_text(), publish.archives()
    unpublished = set(recipes.bundled("studies")) - {a.name.partition("-")[0] for a in archives}
    assert unpublished == set(re.findall(r"`(\w+)` has [^.]*no results yet", page))
    for archive in archives:
        with publish.opened(archive) as comparison:
            assert publish.with_tables(page, comparison) == page


@pytest.mark.parametrize("name", ["recipes", "variants"])
def test_the_recipes_shown_are_valid(tmp_path, name):
    for text in blocks(ROOT / f"docs/{name}.md", "yaml"):
        (tmp_path / "shown.yaml").write_text(text)
        recipe = parse("fit", ["--config", str(tmp_path / "shown.yaml")]).recipe
        assert (
            Experiment(recipe).sized(256).layer(-1 if "layers:\n" in text else 0).blocks.top_k == 3
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_fit_commands(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("zoo fit") and not re.search(
            r"ckpt_path|init_from|print_config|--plugin|\\$", line
        ):
            Experiment(parse("fit", shlex.split(line, comments=True)[2:]).recipe).require_sparse()


@pytest.mark.parametrize("name", sorted(file.stem for file in (ROOT / "benchmarks").glob("*.py")))
def test_the_benchmarks_import_only_what_exists(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
