import json
import os
import shutil
import subprocess
import sys

import pytest

import zoo
from tests.helpers import ROOT, python
from tests.training.test_distributed import free_port, torchrun
from zoo.cli import COMMANDS
from zoo.data.streaming import text_pieces
from zoo.data.tokenizer import ByteTokenizer


def test_help_imports_no_heavy_library(tmp_path):
    assert "torch" not in python("-X", "importtime", "-m", "zoo", "new", "x", cwd=tmp_path).stderr
    imported = python("-X", "importtime", "-m", "zoo", "--help")
    assert all(f"  {name} " in imported.stdout for name in COMMANDS)
    assert "torch" not in imported.stderr
    mistyped = python("-X", "importtime", "-m", "zoo", "fit", "--model.atention=mla", check=False)
    assert "Did you mean 'model.attention'?" in mistyped.stderr
    assert "torch" not in mistyped.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(lab, command):
    with pytest.raises(SystemExit) as stop:
        lab.zoo(command, "--help")
    assert stop.value.code == 0
    printed = lab.capsys.readouterr().out
    assert f"usage: zoo {command}" in printed
    assert "--plugin FILE" in printed


def test_a_misspelt_command(lab):
    assert "Did you mean 'generate'" in lab.error("genrate")


def test_near_misses_are_pointed_to_what_was_meant(lab):
    lab.fit("run")
    folder = lab.checkpoint("run").parent
    for near in ("logs/run/version_0", "logs/run", "checkpoints/run"):
        assert f"Did you mean {folder}?" in lab.error("generate", near, "--prompt=a")
        assert f"Did you mean {folder}?" in lab.error("test", "--ckpt_path", near)
    assert f"Write --ckpt_path {folder}." in lab.error("test", folder)
    assert "Write --data.path text.txt." in lab.error("prepare", "text.txt")
    assert "Write --config gqa." in lab.error("fit", "gqa")
    misspelt = lab.error("generate", folder, "--prompt=a", "--max-new-tokens", 3)
    assert "Did you mean '--max_new_tokens'?" in misspelt


def test_a_plugins_name_is_a_recipe(lab, install):
    install("mine", "from zoo.attention.grouped import MQA as Mine", mine="Mine")
    lab.fit("run", "--config=moba", "--config=mine")
    assert lab.record("run")["label"] == "mine"
    (lab.folder / "idea.yaml").write_text("base: small.yaml\narms: [gqa, mine]")
    assert "mine/seed-2" in lab.zoo("sweep", "idea.yaml", "--dry_run")
    timed = lab.zoo("bench", "--config=small.yaml", "--config=mine", "--seconds=0")
    assert "\nmine " in timed
    assert "gqa" not in timed


def test_list_describes_options_and_kernels(lab):
    assert "Width of each layer's embedding table" in lab.zoo("list", "eg_mla")
    listing = lab.zoo("list")
    assert all(
        f"\n{name} " in listing for name in [*zoo.attention.names(), *zoo.kernels.KERNELS, "124m"]
    )


def test_prepare_gives_data_that_trains_without_its_source(lab):
    folder = lab.zoo("prepare", "--config=small.yaml").split("prepared in")[1].strip()
    (lab.folder / "text.txt").unlink()
    lab.fit("run", "--data.path", folder)
    assert lab.record("run")["status"] == "finished"


def test_generate(lab):
    lab.fit("run", "--config=mlra4")
    model, command = (
        zoo.load(lab.checkpoint("run")),
        ("generate", lab.checkpoint("run"), "--device=cpu", "--max_new_tokens=9"),
    )
    want = model.tokenizer.decode(model.generate([list("né".encode())], 9, seed=3, top_k=5)[0])
    sampling = "--prompt=né", "--seed=3", "--top_k=5"
    assert lab.zoo(*command, *sampling) == f"né{want}\n"
    launch = torchrun("--nproc-per-node=2", f"--master-port={free_port()}")
    assert python(*launch, "-m", "zoo", *command, *sampling).stdout == f"né{want}\n"
    lines = lab.zoo(
        *command, "--prompt=a", "--prompt=class B", "--model.routing.block_size=2"
    ).splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["a", "class B"]
    assert "empty" in lab.error(*command, "--prompt=")
    assert "top_k" in lab.error(*command, "--prompt=a", "--model.routing.top_k=many")


def test_streamed_text_never_splits_a_character():
    pieces = list(text_pieces(ByteTokenizer(), list("😀é".encode()), "a😀€".encode() + b"\xe2"))
    assert pieces == ["a", "😀", "€", "\ufffd"]


def test_bench(lab):
    flags = "--work train prefill decode --variants gqa moba --kernels torch xformers"
    flags += " --lengths 64 128 --shards 1 2"
    printed = lab.zoo(
        "bench",
        "-c",
        "small.yaml",
        *flags.split(),
        "--seconds=0",
        "--device=cpu",
        "--dtype=float32",
        "--output=out",
    )
    assert "Skipped gqa on xformers" in printed
    rows = [
        row
        for row in json.loads((lab.folder / "out/bench.json").read_text())["rows"]
        if "skipped" not in row
    ]
    assert len(rows) == 2 * 2 * (1 + 2 + 2)
    assert all(row["peak_bytes"] > 0 and row["ran_on"] == "torch" for row in rows)
    cache = {
        (r["variant"], r["length"], r["shards"]): r["cache_bytes"]
        for r in rows
        if r["work"] == "decode"
    }
    assert cache["gqa", 128, 1] == 128 * 2 * 2 * 8 * 4
    assert cache["moba", 128, 1] == 2 * cache["moba", 128, 2]
    assert (lab.folder / "out/bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_quickstart_from_an_empty_folder(tmp_path, source):
    copy, site, empty = (tmp_path / name for name in ("copy", "site", "empty"))
    for name in ("zoo", "recipes"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    offline = "--no-deps", "--no-build-isolation", "--no-index", "--quiet"
    if source == "git":
        for words in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@example.org commit -qm all",
        ):
            subprocess.run(["git", *words.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    else:
        python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, copy)
        requirement = next(tmp_path.glob("*.whl"))
    python("-m", "pip", "install", *offline, "--no-compile", "--target", site, requirement)
    empty.mkdir()
    command = [
        "fit",
        "--config",
        "quickstart",
        "--trainer.max_steps",
        "1",
        "--data.eval_tokens",
        "128",
    ]
    if source == "git":  # the same files by another road, so it need not train again
        command = ["new", "mine"]
    script = f"import zoo.cli; print(zoo.__file__); zoo.cli.main({command})"
    printed = python("-c", script, cwd=empty, env=os.environ | {"PYTHONPATH": str(site)}).stdout
    assert printed.startswith(str(site))
    assert (site / "zoo/recipes/quickstart.yaml").is_file()
    made = "mine-plugin/mine.py" if source == "git" else "checkpoints/gqa/version_0/last.ckpt"
    assert (empty / made).is_file()
    assert list((site / "zoo/scaffold/template").iterdir())


def test_bench_obeys_a_flag_or_refuses_it(lab):
    bench = "bench", "-c", "small.yaml", "--seconds=0", "--device=cpu"
    assert "reference" in lab.zoo(*bench, "--model.kernel", "reference")
    for flags, message in {
        "--model.kernel torch --kernels reference": "not both",
        "--data.batch_size 4": "Use --batches",
        "--optimizer.name=muon": "no effect",
        "--shards 2": "only to --work prefill",
        "--work decode --model.recompute true": "only to --work train",
    }.items():
        assert message in lab.error(*bench, *flags.split())


def test_a_notebooks_backend_and_a_closed_pipe_end_no_command_in_a_traceback(lab):
    lab.fit("run")
    inherited = os.environ | {"MPLBACKEND": "module://absent.inline", "PYTHONUNBUFFERED": ""}
    python("-m", "zoo", "compare", "logs", env=inherited | {"MPLBACKEND": "absent"})
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "zoo", "--help"],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=inherited,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
