"""Time every command, start-up included, and the public functions: small, and ten times as large.

python -m benchmarks.commands [NAME...]    # the rows that start with these words, or all

No kernel or default was tuned on these shapes.
"""

import io
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import zoo
from tests.studies.simulated import write_run
from zoo.model.measuring.timing import Work, seconds

SHAPES = {
    1: "{d_model: 168, n_layers: 3, n_heads: 6}",
    10: "{d_model: 408, n_layers: 5, n_heads: 6}",
}
FIT = "fit --config gqa --data.path text-1.txt --data.seq_len 200 --data.batch_size 3"
CONVERT = "--data.path text-1.txt --convert.tokens 20000 --data.eval_tokens 4000"
SMALL = "checkpoints/1/version_0"
MISTYPED = "--model.atention=mla"

COMMANDS: dict[str, Callable[[int], list[str]]] = {
    "--help": lambda n: ["--help"],
    "fit with a mistyped flag": lambda n: ["fit", MISTYPED],
    "list": lambda n: ["list"],
    "new": lambda n: ["new", f"idea_{n}"],
    "check, 2 or 20 layers": lambda n: f"check mlra4 --model.n_layers {2 * n}".split(),
    "prepare, 20 or 200 MB to bpe:3000": lambda n: (
        f"prepare --data.path text-{20 * n}.txt --data.tokenizer bpe:3000".split()
    ),
    "fit, one step of 1M or 10M parameters": lambda n: [
        *f"{FIT} --name {n} --trainer.max_steps 1 --data.eval_tokens 600 --model".split(),
        SHAPES[n],
    ],
    "validate, 4K or 40K tokens": lambda n: (
        f"validate --ckpt_path {SMALL} --data.eval_tokens {4000 * n}".split()
    ),
    "generate, 300 or 3,000 tokens": lambda n: (
        f"generate {SMALL} --prompt a --max_new_tokens {300 * n} --stop".split()
    ),
    "eval, 100K or 1M tokens": lambda n: (
        f"eval {SMALL} --data.path text-1.txt --data.eval_tokens {100_000 * n}".split()
    ),
    "export, 1M or 10M parameters": lambda n: f"export checkpoints/{n}/version_0 out-{n}".split(),
    "export --format transformers, the same": lambda n: (
        f"export checkpoints/{n}/version_0 theirs-{n} --format transformers".split()
    ),
    "convert to mla on 20K tokens, 1M or 10M parameters": lambda n: (
        f"convert checkpoints/{n}/version_0 mla-{n} --config mla {CONVERT}".split()
    ),
    "convert to gdn, keeping a layer, the same": lambda n: [
        *f"convert checkpoints/{n}/version_0 gdn-{n} --config gdn {CONVERT}".split(),
        "--convert.keep_layers=1",
    ],
    "fit with a teacher, 20 steps of 1M or 10M parameters": lambda n: [
        *f"{FIT} --name taught --trainer.max_steps 20 --data.eval_tokens 600 --model".split(),
        *(SHAPES[n], f"--model.teacher=checkpoints/{n}/version_0"),
    ],
    "bench, one variant at 300 or 3,000 tokens": lambda n: (
        f"bench --config gqa --lengths {300 * n}".split()
    ),
    "sweep --dry-run, 11 or 110 arms": lambda n: f"sweep study-{n}.yaml --dry-run".split(),
    "sweep, 2 or 20 runs of one step": lambda n: [
        *f"sweep pair-{n}.yaml --seeds {n} --trainer.max_steps 1 --data.eval_tokens 600".split(),
        *FIT.split()[3:],
        *("--model", SHAPES[1]),
    ],
    "compare, 20 or 200 runs of 500 logged steps": lambda n: ["compare", f"runs-{n}"],
}


def forward(n: int) -> Work:
    model, tokens = zoo.load(SMALL), torch.randint(256, (1, 700 * n))
    return torch.no_grad()(lambda: model(tokens))


def generate(n: int) -> Work:
    model, prompts = zoo.load(SMALL), [[1] * (50 + row) for row in range(3 * n)]
    return lambda: model.generate(prompts, 100, stop=[])


def attention(n: int) -> Work:
    q, k, v = torch.randn(3, 1, 1900 * n, 3, 40)
    routing = zoo.kernels.Routing(block_size=100, top_k=4)
    return lambda: zoo.kernels.attention(q, k, v, scale=0.15, routing=routing)


def fit(n: int) -> Work:
    def work() -> None:
        with redirect_stdout(io.StringIO()):
            zoo.fit(f"logs/{n}/version_0/config.yaml", {"name": f"again-{n}"})

    return work


FUNCTIONS: dict[str, Callable[[int], Work]] = {
    "zoo.fit, one step of 1M or 10M parameters": fit,
    "zoo.compare and its curves, 20 or 200 runs": lambda n: lambda: zoo.compare(f"runs-{n}").curves,
    "LanguageModel.load_from_checkpoint, 1M or 10M parameters": lambda n: (
        lambda: zoo.LanguageModel.load_from_checkpoint(f"checkpoints/{n}/version_0")
    ),
    "zoo.load, 1M or 10M parameters": lambda n: lambda: zoo.load(f"checkpoints/{n}/version_0"),
    "model(tokens), 700 or 7,000": forward,
    "model.generate, 100 tokens for 3 or 30 prompts": generate,
    "zoo.kernels.attention, routed, 1,900 or 19,000": attention,
}


def write_inputs() -> None:
    random = np.random.default_rng(0)
    words = ["".join(map(chr, random.integers(97, 123, n % 9 + 1))) for n in range(30_000)]
    text = " ".join(words[rank % 30_000] for rank in random.zipf(1.2, 400_000))[:1_000_000]
    for megabytes in (1, 20, 200):
        Path(f"text-{megabytes}.txt").write_text(text * megabytes)
    for n in (1, 10):
        layers = list(range(2, 2 + n))
        arms = "[mha, mqa, gqa, mla, mfa, tpa, gla2, gla4, gta, mlra2, mlra4]"
        Path(f"study-{n}.yaml").write_text(f"arms: {arms}\ngrid: {{model.n_layers: {layers}}}")
        Path(f"pair-{n}.yaml").write_text("arms: [gqa, mla]")
        for arm in range(2 * n):
            for seed in range(10):
                loss = 2 + arm / 50 + (arm * seed % 7) / 500
                write_run(f"runs-{n}", f"arm{arm}", seed, loss, points=500)


def command_seconds(args: list[str]) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "zoo", *args], capture_output=True, text=True)
    if done.returncode != (2 if MISTYPED in args else 0):
        raise SystemExit(f"zoo {' '.join(args)}\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began


def main(wanted: tuple[str, ...]) -> None:
    write_inputs()
    for name, args in COMMANDS.items():
        if name.startswith((*wanted, "fit,")):  # the others use its checkpoints
            times = (f"{command_seconds(args(n)):.2f}" for n in (1, 10))
            print(f"| zoo {name} | {' | '.join(times)} |", flush=True)
    for name, work in FUNCTIONS.items():
        if name.startswith(wanted):
            times = (f"{seconds(work(n), torch.device('cpu')):.3f}" for n in (1, 10))
            print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        main(tuple(sys.argv[1:]) or ("",))
