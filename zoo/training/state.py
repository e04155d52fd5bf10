"""Move a training run's state into a checkpoint and back, on any number of devices."""

import uuid
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer

from zoo.errors import ZooError
from zoo.model.module import LanguageModel
from zoo.model.weights import is_sharded, laid_out_as
from zoo.training import checkpoints
from zoo.training.checkpoints import Checkpoint
from zoo.training.machine import largest_over_ranks, on_first_rank


def snapshot(trainer: Trainer, module: LanguageModel, header: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's contents. Every rank must call this."""
    states = trainer.optimizers[0].state
    with module.train_loss.sync_context():  # the logging window that is under way
        metric = module.train_loss
        window = {name: getattr(metric, name).cpu().clone() for name in metric.metric_state}
    header = header | {
        "format": checkpoints.FORMAT,
        "architecture": module.architecture.to_dict(),
        "routed": module.model.routed,
        "train_loss": window,
        "loss_scaler": trainer.precision_plugin.state_dict(),
        "callbacks": {c.state_key: c.state_dict() for c in _stateful(trainer)},
    }
    return {
        "zoo": header,
        "global_step": trainer.global_step,
        "state_dict": module.state_dict(),
        "optimizer": {
            f"{name}/{key}": value
            for name, weight in module.named_parameters()
            for key, value in states.get(weight, {}).items()
        },
    }


def save(trainer: Trainer, contents: dict[str, Any], path: Path) -> None:
    """Write a snapshot. Every rank must call this, and all of them fail if one does."""
    rows = {
        section: {k: t.to_local() for k, t in contents[section].items() if is_sharded(t)}
        for section in checkpoints.TENSOR_SECTIONS
    }
    folder = None
    if any(rows.values()):
        folder = trainer.strategy.broadcast(f"{path.stem}.{uuid.uuid4().hex[:8]}.shards")
        _write_shards(trainer, rows, path.with_name(folder))
        contents = contents | {
            section: {k: t for k, t in contents[section].items() if k not in rows[section]}
            for section in rows
        }
        contents["zoo"] = contents["zoo"] | {
            "shards": {"folder": folder, "ranks": trainer.world_size}
        }

    def switch() -> None:
        checkpoints.write(path, contents)
        checkpoints.remove_stale_shards(path, keep=folder)

    on_first_rank(trainer, switch)


def _write_shards(trainer: Trainer, rows: dict[str, Any], folder: Path) -> None:
    failure = None
    try:
        checkpoints.write(checkpoints.shard_file(folder, trainer.global_rank), rows)
    except ZooError as error:
        failure = error
    if largest_over_ranks(trainer, failure is not None)[0]:
        raise failure or ZooError(
            f"Another rank cannot save in {folder}. Earlier checkpoints are whole."
        )


def restore(trainer: Trainer, module: LanguageModel, checkpoint: Checkpoint) -> None:
    """All but the weights. Lightning's own restore would let old settings override new ones."""
    weights, states = dict(module.named_parameters()), trainer.optimizers[0].state
    for name, whole in checkpoint.tensors("optimizer"):
        owner, _, key = name.rpartition("/")
        weight = weights[owner]
        value = whole.to(weight.device) if key == "step" else laid_out_as(weight, whole)
        states[weight][key] = value.clone()

    header = checkpoint.header
    if trainer.is_global_zero:
        for name, value in header["train_loss"].items():
            getattr(module.train_loss, name).copy_(value)
    if header["loss_scaler"]:
        trainer.precision_plugin.load_state_dict(header["loss_scaler"])
    for callback in _stateful(trainer):
        if callback.state_key in header["callbacks"]:
            callback.load_state_dict(header["callbacks"][callback.state_key])

    # The step decides the data, the schedule and when to validate, so it is all the loop needs.
    loop = trainer.fit_loop.epoch_loop
    for count in (
        loop.batch_progress.total,
        loop.automatic_optimization.optim_progress.optimizer.step.total,
    ):
        count.load_state_dict(dict.fromkeys(count.state_dict(), checkpoint.step))
    loop._batches_that_stepped = checkpoint.step


def _stateful(trainer: Any) -> list[Callback]:
    """Not the timer: `max_time` limits each launch, or a resumed run would stop at once."""
    return [c for c in trainer.callbacks if c.state_dict() and not isinstance(c, Timer)]
