"""How much of SmolLM2-135M's attention each router finds, for the same number of keys read.

    python -m benchmarks.indexers TEXT_FOLDER [flags of zoo fit]

The indexers are trained alone on the frozen model. Every layer is then scored on held-out text,
from full attention's inputs, so that no router is judged on another's mistakes.
"""

import statistics
import sys
import time
from dataclasses import replace
from tempfile import TemporaryDirectory

import torch

import zoo
from zoo.attention import Context, Read
from zoo.attention.strategy import Strategy
from zoo.model.measuring.cost import measure
from zoo.model.measuring.diagnostics import examine
from zoo.training import launch

SOURCE, LENGTH, SEQUENCES = "HuggingFaceTB/SmolLM2-135M", 512, 8
BLOCKS = {"block_size": 16, "top_k": 4}
ROUTINGS = {
    "moba": BLOCKS,
    "msa": BLOCKS | {"router": "msa"},
    "dsa": {"router": "dsa", "top_k": 56},  # the blocks' mean: a query's own is half full
}
STAGE = {
    "model.init_from": SOURCE,
    "model.compile": False,
    "data.seq_len": LENGTH,
    "data.batch_size": 1,
    "data.eval_tokens": SEQUENCES * LENGTH,
    "optimizer.lr": 3e-3,
    "trainer.max_steps": 100,
    "trainer.val_check_interval": "${trainer.max_steps}",
    "trainer.devices": 1,
}


class Captured(Strategy):
    """Notes what the choice would capture, and then reads everything."""

    def __init__(self) -> None:
        self.shares: list[float] = []

    def attend(self, read: Read, ctx: Context) -> torch.Tensor:
        self.shares += [each.scalars["captured_mass"] for each in examine(read, self.places(ctx))]
        return super().attend(read._replace(chosen=None), ctx)


@torch.no_grad()
def scores(model: zoo.Transformer, data: zoo.TextData) -> tuple[float, float]:
    """The share of attention that is captured, and the loss when only that is read."""
    observer, losses = Captured(), []
    for batch in data.val_dataloader()[0]:
        tokens, targets = batch["tokens"], batch["targets"]
        if model.routed:
            model(tokens, None, targets, [observer] * len(model.layers))
        losses.append(model(tokens, targets=targets).each[targets >= 0])
    return statistics.mean(observer.shares or [1.0]), torch.cat(losses).mean().item()


def main(text: str, *flags: str) -> None:
    full = zoo.load(SOURCE)
    settings, _ = launch.recipe_parser().split(flags)
    data = zoo.TextData(text, seq_len=LENGTH, batch_size=1, eval_tokens=SEQUENCES * LENGTH)
    data.default_to(full.tokenizer)
    rows = [f"| Full | 100% | 100% | {scores(full, data)[1]:.3f} | |"]
    for name, routing in ROUTINGS.items():
        start, model = time.perf_counter(), zoo.load(SOURCE, routing=BLOCKS)
        if name != "moba":
            with TemporaryDirectory() as root:
                own = {
                    "model.routing": routing,
                    "data.path": text,
                    "trainer.default_root_dir": root,
                }
                model = zoo.load(zoo.fit(STAGE, own, "indexer", *settings).last)
        seconds = "" if name == "moba" else f"{time.perf_counter() - start:.0f}"
        reads = measure(replace(model.architecture, n_layers=1), LENGTH).attended_share
        captured, loss = scores(model, data)
        rows.append(f"| `{name}` | {reads:.1%} | {captured:.1%} | {loss:.3f} | {seconds} |")
    print(
        "| Router | Reads | Captures | Loss | Training, s |\n|---|--:|--:|--:|--:|", *rows, sep="\n"
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
