"""Lightning's Trainer for a recipe, with the choices that the recipe leaves to the machine."""

import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ProgressBar,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import ClusterEnvironment, MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from zoo.errors import ZooError, first_line, one_line
from zoo.lightning.fsdp import FSDP2
from zoo.model.memory import is_out_of_memory
from zoo.training import cluster, machine
from zoo.training.experiment import Experiment
from zoo.training.progress import StepBar
from zoo.training.settings import recipe_parser

_COMPLAINTS = MisconfigurationException, RuntimeError, ValueError, TypeError, ImportError


def build_trainer(
    experiment: Experiment, precision: str | None, ours: Sequence[Callback]
) -> Trainer:
    """`precision` is a resumed run's, if any.

    `ours` must hold a `Checkpoint` callback, or Lightning would add a ModelCheckpoint.
    """
    options = recipe_parser().trainer_arguments(experiment.recipe)
    device = options["accelerator"] = machine.device_type(options["accelerator"])
    plugins = options["plugins"] = _listed(options["plugins"])
    if options["precision"] is None and not _any(plugins, Precision):
        # On a CPU, Triton means its interpreter, whose bf16 arithmetic is wrong.
        interpreted = device == "cpu" and "triton" in experiment.settings.kernel
        suits = "32-true" if interpreted else machine.default_precision(device)
        options["precision"] = precision or suits
    if (options["precision"], device) == ("16-mixed", "cpu"):  # Lightning would switch to bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
        options["precision"] = None
    if not _any(plugins, ClusterEnvironment) and (environment := cluster.environment(options)):
        plugins.append(environment)
    if options["devices"] == "auto":
        options["devices"] = cluster.devices(options, experiment.data.batch_size)
    several = cluster.devices(options) * options["num_nodes"] > 1
    if options["strategy"] == "ddp" or (options["strategy"] == "auto" and several):
        options["strategy"] = DDPStrategy(gradient_as_bucket_view=True)
    if (
        options["strategy"] in ("fsdp", "fsdp2")
        or type(options["strategy"]) is ModelParallelStrategy
    ):
        options["strategy"] = FSDP2()
    if isinstance(interval := options["val_check_interval"] or 0.1, float):
        options["val_check_interval"] = max(1, round(interval * experiment.steps))
    if options["logger"] in (None, True, False):
        options["logger"] = DummyLogger()  # Lightning's monitors want one on every rank
    if not experiment.data.val_names:
        options["limit_val_batches"] = 0
    callbacks = _listed(options["callbacks"])
    for callback in callbacks:
        if isinstance(callback, BatchSizeFinder | LearningRateFinder | StochasticWeightAveraging):
            raise ZooError(
                f"trainer.callbacks: {type(callback).__name__} changes the settings or the weights "
                "behind the run's record. Use it in your own Trainer."
            )
    own_bar = _any(callbacks, ProgressBar)
    bar = [] if own_bar or options["enable_progress_bar"] is False else [StepBar()]
    options |= {
        "callbacks": [*callbacks, *ours, *bar],
        # Under Slurm, Lightning resumes from any hpc_ckpt file in this folder. Ours has none.
        "default_root_dir": Path(experiment.root, "checkpoints", experiment.name),
        "min_epochs": 0,  # or min_steps would imply one
        "num_sanity_val_steps": options["num_sanity_val_steps"] or 0,
        "enable_model_summary": bool(options["enable_model_summary"]),
        "enable_autolog_hparams": False,
        "enable_checkpointing": True,
        "enable_progress_bar": own_bar,
    }
    return Trainer(**options)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _any(objects: list[Any], kind: type) -> bool:
    return any(isinstance(each, kind) for each in objects)


@contextmanager
def in_our_words() -> Iterator[None]:
    """Silence Lightning's tips. Complaints about settings or memory become `ZooError`."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*LeafSpec|Be aware that when using `ckpt_path`")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise ZooError(
                "The device ran out of memory. Lower data.micro_batch_size or data.seq_len, or set "
                f"model.recompute to true. {first_line(error)}"
            ) from error
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        theirs = raised_in.is_relative_to(Path(lightning.__file__).parent)
        if not (theirs and isinstance(error, _COMPLAINTS)):
            raise
        raise ZooError(f"trainer: {one_line(error)}") from error
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns that into an exit
            raise stop.__context__ from None
        raise
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
