"""Who starts a run's ranks: Slurm's srun, torchrun, or Lightning itself."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from zoo.errors import ZooError
from zoo.training.machine import device_type


def devices(trainer: Mapping[str, Any], batch_size: int | None = None) -> int:
    """How many a recipe's `trainer` section asks for on each node.

    Given a batch, `auto` is the most GPUs that share it equally, unless a launcher has decided.
    """
    asked = trainer["devices"]
    if isinstance(asked, list):
        return len(asked)
    if str(asked) not in ("auto", "-1"):
        return int(asked) if str(asked).isdigit() else len(str(asked).strip(",").split(","))
    if (tasks := srun_tasks()) > 1:
        return max(1, tasks // trainer["num_nodes"])
    on_gpu = device_type(trainer["accelerator"]) == "cuda"
    present = max(1, torch.cuda.device_count()) if on_gpu else 1
    launched = TorchElasticEnvironment.detect() or trainer["num_nodes"] > 1
    if batch_size is None or asked != "auto" or launched:
        return present
    return max(count for count in range(1, present + 1) if batch_size % count == 0)


def starts_ranks(trainer: Mapping[str, Any]) -> bool:
    """Whether this process would have to start others."""
    launched = "LOCAL_RANK" in os.environ or srun_tasks() > 1
    return devices(trainer) > 1 and not launched


def srun_tasks() -> int:
    """The copies of this command that srun started. A batch script's own commands are one each.

    Lightning goes by SLURM_NTASKS, which is the allocation's size even where srun is not used.
    """
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def environment(trainer: Mapping[str, Any]) -> ClusterEnvironment | None:
    """Inside a Slurm job. Elsewhere Lightning's own choice is right."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    tasks, each, nodes = srun_tasks(), devices(trainer), trainer["num_nodes"]
    if tasks == nodes == 1:
        return LightningEnvironment()
    if tasks != each * nodes:
        raise ZooError(
            f"Slurm started {tasks} of this command, but trainer.devices and trainer.num_nodes ask "
            f"for {each} × {nodes}. Start it with srun --nodes={nodes} --ntasks-per-node={each}."
        )
    return SLURMEnvironment(auto_requeue=False)
