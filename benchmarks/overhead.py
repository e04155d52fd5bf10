"""What `zoo fit`, and the module in a stock Trainer, add to a bare loop over the same model.

python -m benchmarks.overhead
"""

import statistics
import time
from typing import Any

import torch
from lightning.pytorch import Trainer

import zoo
from benchmarks.optimizers import fit
from benchmarks.race import DTYPE
from zoo.model import Architecture, Transformer
from zoo.model.measuring.timing import training_step
from zoo.training.speed import Speed
from zoo.training.trainers import in_our_words

SIZES = {
    "quickstart": {},
    "4 × 256, 8 × 512 tokens": {
        "model.d_model": 256,
        "model.n_layers": 4,
        "data.seq_len": 512,
        "data.batch_size": 8,
    },
}


def bare_speed(record: dict[str, Any], steps: int) -> float:
    data = record["recipe"]["data"]
    model = Transformer(Architecture.from_dict(record["architecture"])).to(record["device_type"])
    step = training_step(model, data["batch_size"], data["seq_len"], DTYPE)
    step()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(record["device_type"]).synchronize()
    return steps * data["batch_size"] * data["seq_len"] / (time.perf_counter() - began)


def stock_speed(record: dict[str, Any], steps: int) -> float:
    recipe, speed = record["recipe"], Speed()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options = {"precision": record["precision"], "gradient_clip_val": 1.0, "devices": 1}
    with in_our_words():
        trainer = Trainer(
            max_steps=steps, callbacks=[speed], enable_model_summary=False, **quiet, **options
        )
        trainer.fit(zoo.LanguageModel(**recipe["model"]), zoo.TextData(**recipe["data"]))
    return speed.tokens_per_s


def ratios(settings: dict[str, object], steps: int) -> tuple[float, float]:
    """The time of a step in `zoo fit` and in a stock Trainer, over that in a bare loop."""
    short = {"trainer.max_steps": steps, "trainer.val_check_interval": 1.0, "data.eval_tokens": 1}
    record = fit({"config": "quickstart"} | settings | short)
    bare = bare_speed(record, steps)
    return bare / record["results"]["perf/tokens_per_s"], bare / stock_speed(record, steps)


if __name__ == "__main__":
    for (name, settings), steps in zip(SIZES.items(), (60, 15), strict=True):
        rounds = [ratios(settings, steps) for _ in range(5)]
        ours, stock = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: zoo fit takes {ours:.3f}× a bare loop's time, a stock Trainer {stock:.3f}×")
