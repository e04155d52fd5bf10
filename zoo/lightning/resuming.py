"""What a checkpoint says about its run, and what may not change when that run goes on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from zoo.data.datamodule import TextData
from zoo.errors import ZooError

_NEW_RUN = "To start a new run from its weights, set model.init_from."
_SETTINGS = {
    "seed": "seed_everything, or the data's seed,",
    "seq_len": "data.seq_len",
    "batch_size": "data.batch_size",
}


def conditions(trainer: Trainer, data: TextData, steps: int) -> dict[str, Any]:
    """The part of a checkpoint's header that comes from the trainer and the data."""
    batch_size = data.batch_size * trainer.accumulate_grad_batches
    settings = data.settings | {"batch_size": batch_size}
    if batch_size > data.batch_size:
        settings["micro_batch_size"] = data.rows_at_once(trainer.world_size)
    clipping = trainer.gradient_clip_algorithm
    return {
        "directory": str(Path.cwd()),
        "prepared": data.summary()["prepared"],
        "order": {
            "fingerprint": data.fingerprint,
            "seed": data.seed,
            "seq_len": data.seq_len,
            "batch_size": batch_size,
        },
        "recipe": {
            "data": settings,
            "trainer": {
                "max_steps": steps,
                "precision": str(trainer.precision),
                "gradient_clip_val": trainer.gradient_clip_val or 0,
                "gradient_clip_algorithm": clipping and clipping.value,
            },
        },
    }


def require_same_order(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for key, setting in _SETTINGS.items():
        require_unchanged(setting, stored[key], given[key])
    if stored["fingerprint"] != given["fingerprint"]:
        raise ZooError(
            f"data: the tokens differ from those that the checkpoint was trained on. {_NEW_RUN}"
        )


def require_unchanged(setting: str, old: object, new: object) -> None:
    if old != new:
        raise ZooError(
            f"{setting} is {old} in the checkpoint, and cannot become {new} in the same run. "
            f"{_NEW_RUN}"
        )
