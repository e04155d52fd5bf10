"""Refuse a Trainer whose settings would quietly give a wrong run."""

import math

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from zoo.errors import ZooError
from zoo.model.weights import is_sharded


def require_supported(trainer: Trainer, module: LightningModule) -> None:
    strategy, callbacks = trainer.strategy, trainer.callbacks  # type: ignore[attr-defined]
    if (kind := strategy.root_device.type) not in ("cpu", "cuda"):
        raise ZooError(f"trainer.accelerator must be cpu or cuda, not {kind}.")
    if isinstance(strategy, FSDPStrategy | DeepSpeedStrategy):
        raise ZooError(
            f"{type(strategy).__name__} flattens the weights, which Muon, the gradient's norm and "
            "checkpoints need whole. Shard with zoo.FSDP2()."
        )
    if isinstance(strategy, ModelParallelStrategy):
        if any(isinstance(c, WeightAveraging | StochasticWeightAveraging) for c in callbacks):
            raise ZooError("Lightning cannot average sharded weights. Use the ddp strategy.")
    elif any(map(is_sharded, module.parameters())):
        raise ZooError("This module is sharded. Load its checkpoint to use another strategy.")
    if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        raise ZooError(
            "BaseFinetuning gives weights rates of their own, which the schedule would override. "
            "To freeze and unfreeze weights, set their requires_grad."
        )
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
        raise ZooError(
            "GradientAccumulationScheduler changes the tokens in a step, on which the order of "
            "the data and the schedule rest. Set accumulate_grad_batches."
        )


def require_ranks_as_asked(trainer: Trainer) -> None:
    """Call it once the process group exists."""
    if trainer.world_size != (asked := trainer.num_devices * trainer.num_nodes):
        raise ZooError(
            f"The Trainer asks for {asked} devices, but Slurm or another launcher started "
            f"{trainer.world_size} processes. Start one for each device."
        )
    mesh = getattr(trainer.strategy, "device_mesh", None)
    if mesh is not None and mesh["tensor_parallel"].size() > 1:
        raise ZooError(
            "Training has no tensor parallelism. Use zoo.FSDP2(), or give "
            f"ModelParallelStrategy data_parallel_size={asked} and tensor_parallel_size=1."
        )


def planned_steps(trainer: Trainer) -> int:
    if (steps := trainer.estimated_stepping_batches) == math.inf:
        raise ZooError("The schedule needs the run's length. Set max_steps or max_epochs.")
    return int(steps)


def require_on_course(trainer: Trainer) -> None:
    """At a fit's first batch: refuse if `max_epochs` and the schedule would end apart."""
    if trainer.max_epochs in (None, -1):
        return
    accumulated, planned = trainer.accumulate_grad_batches, planned_steps(trainer)
    per_epoch = math.ceil(trainer.num_training_batches / accumulated)
    left = (trainer.max_epochs - trainer.current_epoch) * per_epoch
    left -= trainer.fit_loop.batch_idx // accumulated
    end = trainer.global_step + left
    if planned != (end if trainer.max_steps == -1 else min(end, trainer.max_steps)):
        raise ZooError(
            f"Lightning counts this checkpoint's epochs so that it would stop at step {end}, and "
            f"the schedule ends at {planned}. Give max_steps={planned} in place of max_epochs."
        )
