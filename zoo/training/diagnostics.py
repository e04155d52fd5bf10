"""Log each layer's attention statistics to TensorBoard at every validation."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from zoo.model.measuring.diagnostics import diagnose
from zoo.training.board import Board

_PICTURE_SIZE = 256


class Diagnostics(Callback):
    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, _: Any, batch: Any, index: int, loader: int = 0, /
    ) -> None:
        if index or loader or trainer.sanity_checking:
            return
        with trainer.precision_plugin.val_step_context():  # on every rank: shards need them all
            found = diagnose(module.model, batch["tokens"], batch.get("positions"))
        if not isinstance(trainer.logger, Board):
            return
        writer, step = trainer.logger.experiment, trainer.global_step
        for layer, findings in found.items():
            for name, value in findings.scalars.items():
                writer.add_scalar(f"attention_{name}/{layer}", value, step)
            if (picture := findings.blocks) is not None:
                for axis, size in enumerate(picture.shape):  # or the browser would blur the cells
                    picture = picture.repeat_interleave(max(1, _PICTURE_SIZE // size), axis)
                writer.add_image(f"chosen_blocks/{layer}", picture, step, dataformats="HW")
