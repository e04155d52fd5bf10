"""Keep a run's folders up to date: its recipe, its record, its board and its checkpoints."""

import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer

from zoo.attention import registry
from zoo.errors import ZooError
from zoo.files import atomic
from zoo.kernels import Choice
from zoo.model.module import LanguageModel
from zoo.training import machine, recipes
from zoo.training.board import Board
from zoo.training.checkpoints import Checkpoint
from zoo.training.experiment import Experiment
from zoo.training.monitor import Monitor
from zoo.training.runs import Run, kernel_names

_COLUMNS = {
    "lr": "optimizer.lr",
    "run.name": "name",
    "run.seed": "seed_everything",
    "training.steps": "trainer.max_steps",
    "training.optimizer": "optimizer.name",
    "training.batch_size": "data.batch_size",
    "training.seq_len": "data.seq_len",
}
_SHAPE = "d_model", "n_layers", "n_heads", "head_dim", "ffn_dim"


class Recorder:
    """The first rank's hold on a run. It creates the run, unless given one to continue."""

    def __init__(
        self,
        experiment: Experiment,
        trainer: Trainer,
        module: LanguageModel,
        kernels: dict[str, Choice],
        run: Run | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.run = run or Run.create(experiment.root, experiment.name)
        self.lock = self.run.lock()
        step = checkpoint.step if checkpoint else 0
        if run is not None and run.last.exists() and Checkpoint(run.last).step > step:
            self.lock.release()
            raise ZooError(f"{run.last} was replaced while this job was starting.")
        earlier = checkpoint.header["record"] if checkpoint else {}
        recipe = experiment.recipe | {"ckpt_path": None}
        changes = recipes.differences(earlier["recipe"], recipe) if earlier else {}
        name, cost = experiment.settings.attention, experiment.cost
        source = machine.source_digest(registry.variant(name))
        if earlier.get("source", source) != source:
            changes["source"] = earlier["source"], source
        self.record: dict[str, Any] = {
            "id": earlier["id"] if run and earlier else uuid.uuid4().hex,
            "name": self.run.name,
            "version": self.run.version,
            "label": experiment.architecture.label,
            "status": "running",
            "step": step,
            "directory": str(Path.cwd()),
            "recipe": recipe,
            "changes": earlier.get("changes", [])
            + [{"step": step, "setting": k, "from": a, "to": b} for k, (a, b) in changes.items()],
            "architecture": experiment.architecture.to_dict(),
            "cost": {k: v for k, v in asdict(cost).items() if k != "calls"},
            "data": experiment.data.summary(),
            "kernels": {kind: asdict(choice) for kind, choice in kernels.items()},
            "precision": str(trainer.precision),
            "compiled": module.compiled,
            "device": machine.device_name(trainer.strategy.root_device),
            "device_type": trainer.strategy.root_device.type,
            "devices": trainer.world_size,
            "versions": machine.versions(registry.package(name)),
            "source": source,
            "results": earlier.get("results", {}),
        }
        with atomic(self.run.logs / "config.yaml") as file:
            text = yaml.safe_dump(recipes.literal(recipe), sort_keys=False, allow_unicode=True)
            file.write(text.encode())
        self.run.write_record(self.record)
        self.board = Board(self.run.logs, step)
        trial = f"{self.run.name}/version_{self.run.version}"
        self.board.log_table_row(trial, self._columns(), bool(experiment.data.val_names))

    def update(self, step: int, monitor: Monitor, status: str = "running") -> None:
        results = self.record["results"] | monitor.latest
        if monitor.by_position:
            results["loss_by_position"] = monitor.by_position
        if monitor.tokens_per_s:
            results["perf/tokens_per_s"] = monitor.tokens_per_s
        self.record |= {"status": status, "step": step, "results": results}
        self.run.write_record(self.record)

    def close(self, step: int, monitor: Monitor, status: str) -> None:
        try:
            if status == "finished" and monitor.by_position:
                self.board.log_by_position("val/loss_by_position", monitor.by_position)
            self.board.finalize(status)
            self.update(step, monitor, status)
        finally:
            self.lock.release()

    def describe(self) -> str:
        record, cost = self.record, self.record["cost"]
        recipe, shape = record["recipe"], record["architecture"]
        tables = f" and {cost['table_parameters']:,} in tables" if cost["table_parameters"] else ""
        tokens = (
            recipe["trainer"]["max_steps"]
            * recipe["data"]["batch_size"]
            * recipe["data"]["seq_len"]
        )
        passes = tokens / record["data"]["splits"]["train"]["tokens"]
        lines = [
            f"{record['label']}: {cost['parameters']:,} parameters{tables}, ffn_dim "
            f"{shape['ffn_dim']}, {cost['cache_per_token']:,} cached numbers per token",
            f"  data     {tokens:,} tokens, {passes:.2f} passes over the training text",
            f"  device   {record['devices']} × {record['device']}, {record['precision']}"
            + ", compiled" * record["compiled"],
        ]
        for kind, choice in record["kernels"].items():
            others = "; ".join(f"not {name}: {why}" for name, why in choice["passed_over"].items())
            layers = " for routed layers" if kind == "routed" else ""
            lines.append(f"  kernel   {choice['name']}{layers}" + (others and f" ({others})"))
        resumed = f", from step {record['step']}" if record["step"] else ""
        return "\n".join([*lines, f"  run      {self.run.logs}{resumed}"])

    def _columns(self) -> dict[str, Any]:
        """The same for every variant. TensorBoard opens with the first five in the alphabet."""
        record = self.record
        settings = dict(recipes.leaves(record["recipe"])) | {"name": record["name"]}
        return {
            "attention": record["label"],
            "kernel": kernel_names(record),
            **{key: record["cost"][key] for key in ("parameters", "cache_per_token")},
            **{f"shape.{key}": record["architecture"][key] for key in _SHAPE},
            **{column: settings[key] for column, key in _COLUMNS.items()},
            "training.precision": record["precision"],
        }
