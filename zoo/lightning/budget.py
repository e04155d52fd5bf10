"""Fit a step into the device's memory, or refuse before anything is allocated."""

import os
from dataclasses import replace
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from zoo.data.datamodule import TextData
from zoo.errors import ZooError
from zoo.lightning import precision
from zoo.lightning.ranks import largest_over_ranks
from zoo.lightning.settings import ModelSettings
from zoo.lightning.teacher import read_teacher
from zoo.model import Architecture, memory
from zoo.model.measuring.footprint import Footprint

# The share of the memory to plan for. The rest is for fragmentation and the kernels' own room,
# and on a CPU for everything else that runs.
_PLANNED = {"cuda": 0.85, "cpu": 0.5}
_LEEWAY = 1.1  # for a resumed run's plan, as a GPU's free memory is never quite the same
# A sweep sets this variable to the number of ranks, of all its runs, that share the CPU's memory.
RANKS_AT_ONCE = "ZOO_RANKS_AT_ONCE"


class Plan(NamedTuple):
    """How a step is run. It changes memory, speed and rounding, and nothing else."""

    rows: int | None = None  # the most at once on a device, or None for as many as the data says
    syncs_once: bool = False  # whether shards stay gathered over a batch's micro-batches

    def rows_at_once(self, data: TextData, ranks: int) -> int:
        return min(data.rows_at_once(ranks), self.rows or data.batch_size)


class Budget:
    """What one device has, against what a fit or a scoring needs on it."""

    def __init__(
        self,
        trainer: Trainer,
        data: TextData,
        settings: ModelSettings,
        architecture: Architecture,
        optimizer: str,
    ) -> None:
        device = trainer.strategy.root_device
        self.ranks = trainer.num_devices * trainer.num_nodes
        self.fitting = trainer.state.fn == "fit"
        self.sharded = isinstance(trainer.strategy, ModelParallelStrategy)
        self.most_rows = data.rows_at_once(self.ranks)
        self.rows_given = bool(data.micro_batch_size)
        processes = max(trainer.num_devices, int(os.getenv(RANKS_AT_ONCE) or 1))
        self.beside_other_runs = device.type == "cpu" and processes > trainer.num_devices
        self.capacity = memory.capacity(device, processes)
        self.planned = self.capacity * _PLANNED[device.type]
        dtypes = precision.compute_dtype(trainer), precision.weight_dtype(trainer)
        self.model = inference = Footprint(
            architecture, data.seq_len, self.most_rows, device, *dtypes, data.mask_documents, ()
        )
        self.teachers = []
        if self.fitting:
            if settings.teacher:
                design = read_teacher(settings.teacher).as_it_ended.resolved()
                self.teachers.append(replace(inference, architecture=design))
            self.model = replace(
                inference,
                trainable=settings.trainable,
                recompute=settings.recompute,
                muon=optimizer == "muon",
                taught=bool(settings.teacher),
            )
        # If a rough bound fits, nothing is measured: that takes longer than a tiny run does.
        self.ample = sum(each.at_a_glance for each in (self.model, *self.teachers)) < self.planned

    def require_fit(self) -> None:
        """A given micro-batch passes if half its estimate fits, as compiling can save that much."""
        if self.ample:
            return
        if self.state > self.capacity:
            raise ZooError(self._too_many_weights())
        rows, doubt = (self.most_rows, 2) if self.rows_given else (1, 1)
        if self.state + (self.need(rows) - self.state) / doubt > self.capacity:
            raise ZooError(self._too_large_a_pass(rows))

    def plan(self, strategy: Strategy, kept: Plan | None = None) -> Plan:
        """The same on every rank. A resumed run's is `kept` for as long as it fits."""
        own = self._own_plan(kept)
        own_cut = self.most_rows - (own.rows or self.most_rows)
        cut, syncs_often = largest_over_ranks(strategy, own_cut, not own.syncs_once)
        return Plan(self.most_rows - cut if cut else None, not syncs_often)

    @property
    def state(self) -> int:
        """The bytes that no micro-batch changes: weights, gradients and the optimiser's moments."""
        shards = self.ranks if self.sharded else 1
        return self.model.state // shards + sum(each.weights for each in self.teachers)

    def need(self, rows: int, syncs_once: bool = False) -> int:
        model = self.model
        passes = sum(each.passes(rows) for each in (model, *self.teachers))
        if not self.sharded:
            # In its first step, DDP's buckets are a second copy of the gradients.
            buckets = model.gradients if self.ranks > 1 else 0
            return self.state + passes + buckets
        # Weights and gradients, and their copies in transit, of the root and of a block or two.
        gathered = 4 * (model.outside_blocks + model.largest_block)
        if syncs_once:
            gathered += model.weights + model.gradients
        return self.state + passes + gathered

    def _own_plan(self, kept: Plan | None) -> Plan:
        if kept is not None:
            rows = self.most_rows
            if kept.rows and not self.rows_given:
                rows = min(rows, kept.rows)
            kept = Plan(rows, kept.syncs_once and self.sharded)
            if self.ample or self.need(rows, kept.syncs_once) <= self.planned * _LEEWAY:
                return kept
        ways = [True, False] if self.sharded and self.fitting else [False]
        # Equal micro-batches, so that one compiled graph serves them all.
        sizes = [n for n in range(self.most_rows, 0, -1) if self.most_rows % n == 0]
        sizes = [self.most_rows] if self.rows_given else sizes
        for syncs_once in ways:  # the traffic that this saves is worth a smaller micro-batch
            for rows in sizes:
                if self.ample or self.need(rows, syncs_once) <= self.planned:
                    return Plan(rows, syncs_once)
        return Plan(sizes[-1])

    def _too_many_weights(self) -> str:
        what = "Weights, gradients and the optimiser's state" if self.fitting else "The weights"
        helps = ["lower model.n_layers or model.d_model"]
        if self.fitting:
            helps.append("train fewer weights with model.trainable")
        if self.teachers:
            helps.append("take a smaller model.teacher")
        devices = int(self.model.state // self.planned) + 1
        if devices > (self.ranks if self.sharded else 1):
            helps.append(f"shard over at least {devices} such devices with trainer.strategy fsdp2")
        return f"{what} need {_gib(self.state)} {self._advice(helps)}"

    def _too_large_a_pass(self, rows: int) -> str:
        helps = ["lower data.micro_batch_size, or leave it out"] if rows > 1 else []
        if self.fitting and not self.model.recompute:
            saved = self.model.passes(rows) - replace(self.model, recompute=True).passes(rows)
            if (left := self.need(rows) - saved) <= self.capacity:
                helps.append(f"set model.recompute to true, which needs {_gib(left)}")
        helps.append("lower data.seq_len, or the model's depth or widths")
        if self.fitting and self.state > self.capacity / 4:
            helps.append("shard over more devices with trainer.strategy fsdp2")
        if not self.rows_given and self.need(1) + self.state <= 2 * self.capacity:
            helps.append("set data.micro_batch_size to 1 to try all the same")
        return (
            f"A micro-batch of {rows} × {self.model.seq_len:,} tokens needs about "
            f"{_gib(self.need(rows))} {self._advice(helps)}"
        )

    def _advice(self, helps: list[str]) -> str:
        if self.beside_other_runs:
            helps = ["lower the sweep's jobs, which share the memory", *helps]
        has = _gib(self.capacity)
        return f"on each device, and this one has {has}. To fit, {'; or '.join(helps)}."


def _gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
