"""What `zoo fit` adds to a bare loop over the same model.

python -m benchmarks.overhead
"""

import statistics
import time

import torch

from benchmarks.optimizers import fit
from zoo.lightning.module import DTYPES
from zoo.model import Architecture, Transformer
from zoo.model.timing import training_step

SIZES = {
    "quickstart": {},
    "4 × 256, 8 × 512 tokens": {
        "model.d_model": 256,
        "model.n_layers": 4,
        "data.seq_len": 512,
        "data.batch_size": 8,
    },
}


def ratio(settings: dict[str, object], steps: int) -> float:
    """The time of a step in `zoo fit` over that in a bare loop."""
    short = {"trainer.max_steps": steps, "trainer.val_check_interval": 1.0, "data.eval_tokens": 1}
    record = fit({"config": "quickstart"} | settings | short)
    data, dtype = record["recipe"]["data"], DTYPES[record["precision"].partition("-")[0]]
    model = Transformer(Architecture.from_dict(record["architecture"])).to(record["device_type"])
    step = training_step(model, data["batch_size"], data["seq_len"], dtype)
    step()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(record["device_type"]).synchronize()
    bare = steps * data["batch_size"] * data["seq_len"] / (time.perf_counter() - began)
    return bare / record["results"]["perf/tokens_per_s"]


if __name__ == "__main__":
    for (name, settings), steps in zip(SIZES.items(), (60, 15), strict=True):
        ratios = [ratio(settings, steps) for _ in range(5)]
        print(f"{name}: zoo fit takes {statistics.median(ratios):.3f}× a bare loop's time")
