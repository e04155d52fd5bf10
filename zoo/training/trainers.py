"""Lightning's Trainer for a recipe, with the choices that the recipe leaves to the machine."""

from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy

from zoo.errors import ZooError
from zoo.training import machine
from zoo.training.checkpoints import Checkpoint
from zoo.training.experiment import Experiment
from zoo.training.resuming import earlier_choice
from zoo.training.settings import recipe_cli


class FSDP2(ModelParallelStrategy):
    """Shards the weights and the optimiser's state over all devices."""

    def setup_environment(self) -> None:
        self._data_parallel_size, self._tensor_parallel_size = self.world_size, 1
        super().setup_environment()


def build_trainer(experiment: Experiment, checkpoint: Checkpoint | None) -> Trainer:
    """Without logging or saving, which `Job` adds."""
    recipe = experiment.recipe
    options = recipe_cli().trainer_arguments(recipe)
    if options["accelerator"] == "auto":
        options["accelerator"] = machine.default_accelerator()
    if options["accelerator"] in ("mps", "tpu", "xla"):
        raise ZooError(f"trainer.accelerator must be cpu or cuda, not {options['accelerator']}.")
    device = "cuda" if options["accelerator"] in ("cuda", "gpu") else "cpu"
    plugins = options["plugins"] = _listed(options["plugins"])
    if options["precision"] is None and not any(isinstance(p, Precision) for p in plugins):
        before = earlier_choice(checkpoint, recipe, device, "precision", "trainer.precision")
        # On a CPU, Triton means its interpreter, whose bf16 arithmetic is wrong.
        interpreted = device == "cpu" and "triton" in experiment.settings.kernel
        suits = "32-true" if interpreted else machine.default_precision(device)
        options["precision"] = before or suits
    if (options["precision"], device) == ("16-mixed", "cpu"):  # Lightning would switch to bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
        options["precision"] = None
    if options["strategy"] in ("fsdp", "fsdp2"):
        options["strategy"] = FSDP2()
    if isinstance(interval := options["val_check_interval"] or 0.1, float):
        options["val_check_interval"] = max(1, round(interval * experiment.steps))
    if options["logger"] in (None, True, False):
        options["logger"] = DummyLogger()  # Lightning's monitors want one on every rank
    if not experiment.data.val_names:
        options["limit_val_batches"] = 0
    callbacks = _listed(options.pop("callbacks"))
    options |= {
        # Under Slurm, Lightning resumes from any hpc_ckpt file in this folder. Ours has none.
        "default_root_dir": Path(experiment.root, "checkpoints", experiment.name),
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        "enable_autolog_hparams": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError) as error:
        raise ZooError(f"trainer: {error}") from error
    add_callbacks(trainer, *callbacks)
    return trainer


def add_callbacks(trainer: Any, *callbacks: Callback) -> None:
    trainer.callbacks.extend(callbacks)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def compiles(experiment: Experiment, trainer: Trainer, checkpoint: Checkpoint | None) -> bool:
    device: torch.device = trainer.strategy.root_device
    missing, wanted = machine.compiler_missing(device), experiment.settings.compile
    if wanted != "auto":
        if wanted and missing:
            raise ZooError(f"model.compile needs {missing}, which is not installed.")
        return wanted
    before = earlier_choice(checkpoint, experiment.recipe, device.type, "compiled", "model.compile")
    flops = experiment.cost.flops_per_token * experiment.tokens_per_step * experiment.steps
    pays = machine.compiling_pays(device, flops / trainer.world_size)
    return not missing and (pays if before is None else before)
