"""Validation loss of a small model after a fixed number of steps, for each optimiser setting.

python -m benchmarks.optimizers CORPUS 'optimizer.name=adamw,muon' 'optimizer.lr=2e-3,4e-3'

Each argument after the corpus is a recipe key and its values, and every combination is run.
Values that hold commas are separated by semicolons.
"""

import io
import sys
from contextlib import redirect_stdout
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

from zoo.training import launch, resolving

SMALL = {
    "model": "{attention: mha, d_model: 128, n_layers: 2, n_heads: 4, compile: false}",
    "data": "{seq_len: 64, batch_size: 32, val_share: 0.1, test_share: 0, eval_tokens: 131072}",
    "trainer": "{max_steps: 300, val_check_interval: 1.0, enable_checkpointing: false}",
}


def fit(settings: dict[str, Any]) -> dict[str, Any]:
    """The record of one `zoo fit`."""
    with TemporaryDirectory() as root, redirect_stdout(io.StringIO()):
        flags = [f"--{key}={value}" for key, value in settings.items()]
        request = resolving.parse("fit", [*flags, f"--trainer.default_root_dir={root}"])
        return launch.fit_resolved(request).record()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    corpus, *axes = sys.argv[1:]
    grid = {
        key: values.split(";" if "[" in values else ",")
        for key, values in (axis.split("=") for axis in axes)
    }
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        results = fit(SMALL | {"data.path": corpus} | point)["results"]
        named = " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in point.items())
        print(
            f"{named}  val {results['val/loss']:.4f}  {results['perf/tokens_per_s']:,.0f} tokens/s",
            flush=True,
        )
