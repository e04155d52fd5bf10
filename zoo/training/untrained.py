"""A run of no steps: it validates the weights that it starts from, and records and saves them."""

from typing import Any

from lightning.pytorch import Trainer

from zoo.model.checking import soundness
from zoo.training.recording import Recorder, say


class UntrainedRecorder(Recorder):
    """For `Trainer.validate`, since a fit of no steps would neither validate nor save."""

    def on_validation_start(self, trainer: Trainer, module: Any, /) -> None:
        where = module.device, module.data.seq_len, module.compute_dtype
        module.decodes = soundness.decoding_fault(module.model.architecture, *where) is None
        self.on_fit_start(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        module.report(module.latest, 0)
        trainer.loggers = []  # or Lightning would log the same again
        if self.experiment.recipe["trainer"]["enable_checkpointing"] is not False:
            trainer.save_checkpoint(self.run.last, weights_only=True)
        self.on_fit_end(trainer, module)
        say(trainer, f"val/loss {module.latest['val/loss']:.4f}, without training")
