"""Each kind of design in training, scoring and generation: small, and ten times as long.

python -m benchmarks.designs [NAME...]    # the rows that start with these words, or all

Prints milliseconds as a table. No kernel or default was tuned on these shapes.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.race import DEVICE, DTYPE, INFERENCE
from zoo.attention import plugin_files
from zoo.model import Architecture, Transformer
from zoo.model.measuring.timing import Work, decoding_step, prefill, seconds, training_step
from zoo.model.memory import retain_freed_memory

GQA = Architecture("gqa", d_model=224, n_layers=4, n_heads=8)
LENGTHS = 700, 7000
BLOCKS = {"block_size": 50, "top_k": 4}
DESIGNS = {
    "gqa": {},
    "a window of 200, with sinks": {"window": 200, "sink": True},
    "conv and qk_norm": {"conv": 4, "attention_args": {"qk_norm": True}},
    **{name: {"attention": name} for name in ("gdn", "kda", "csa", "hca")},
    "three gdn to one gqa": {"layers": ["gdn", "gdn", "gdn", "gqa"]},
    **{name: {"routing": BLOCKS | {"router": name}} for name in ("moba", "msa", "narrow_router")},
    "dsa": {"routing": {"router": "dsa", "top_k": 200}},
    **{name: {"attention": name} for name in ("forgetting", "conv_kv", "value_residual")},
}


def works(shape: Architecture, length: int) -> Iterator[Work]:
    """A training step, a prefill and a decoding step, each in its default precision."""
    model = Transformer(shape.resolved(length)).to(DEVICE)
    yield training_step(model, 1, length, DTYPE)
    model.eval().to(INFERENCE)
    yield prefill(model, 1, length)
    yield decoding_step(model, 1, length)[0]


def main(wanted: tuple[str, ...]) -> None:
    retain_freed_memory()
    for file in (Path(__file__).parents[1] / "examples/one_file").glob("*.py"):
        plugin_files.load(file)
    for name, change in DESIGNS.items():
        if name.startswith(wanted):
            shape = GQA.overridden(change)
            times = [[seconds(work, DEVICE, 0.3) for work in works(shape, n)] for n in LENGTHS]
            cells = (", ".join(map(_milliseconds, pair)) for pair in zip(*times, strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _milliseconds(time: float) -> str:
    return f"{time * 1e3:,.{0 if time >= 0.01 else 1}f}"


if __name__ == "__main__":
    main(tuple(sys.argv[1:]) or ("",))
