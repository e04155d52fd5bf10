"""Keep a run's folder of logs up to date: its recipe, its record and its curves."""

import shutil
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer

from zoo.attention import registry
from zoo.errors import ZooError
from zoo.files import atomic
from zoo.lightning.module import LanguageModel
from zoo.lightning.ranks import on_first_rank
from zoo.model import Architecture
from zoo.model.checking import soundness
from zoo.registered import used_by
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import METRICS, Run
from zoo.training import code, machine, recipes, resuming
from zoo.training.board import Board
from zoo.training.documents import DocumentLosses
from zoo.training.experiment import Experiment
from zoo.training.speed import Speed
from zoo.training.summary import columns, describe


class Interrupted(SystemExit):
    """A signal stopped the run, which has saved."""


class Recorder(Callback):
    """Owns the run's folder, lock and logs, on rank 0. It creates the run unless given one.

    That waits until Lightning has restored any checkpoint, so a refusal leaves nothing behind.
    """

    run: Run

    def __init__(
        self, experiment: Experiment, speed: Speed, run: Run | None, checkpoint: Checkpoint | None
    ) -> None:
        self.experiment, self.speed, self.given = experiment, speed, run
        self.first_step = checkpoint.step if checkpoint else 0
        self.earlier: dict[str, Any] = checkpoint.header if checkpoint else {}
        self.resumed_from = str(checkpoint.path.absolute()) if checkpoint else None
        self.origin = resuming.run_around(checkpoint) if checkpoint else None
        self.record: dict[str, Any] = {}
        self.documents = DocumentLosses()
        self._held = ExitStack()

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks to give the Trainer for it, in order."""
        return [self.documents, self] if self.experiment.settings.init_from else [self]

    def on_fit_start(self, trainer: Trainer, module: Any, /) -> None:
        self.run = on_first_rank(trainer.strategy, lambda: self._open(trainer, module))

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        self._update(trainer, module)

    def on_save_checkpoint(
        self, trainer: Trainer, module: Any, checkpoint: dict[str, Any], /
    ) -> None:
        if self.record:
            self.board.flush()  # or a kill could leave a gap before this step
            self._update(trainer, module)
            checkpoint["zoo"] = {"recipe": self.record["recipe"], "record": self.record}

    def on_fit_end(self, trainer: Trainer, module: Any, /) -> None:
        finished = has_finished(trainer)
        with self._held:
            if self.record and finished and module.loss_by_position:
                self.board.log_by_position("val/loss_by_position", module.loss_by_position)
            self._update(trainer, module, "finished" if finished else "stopped")
        trainer.strategy.barrier()  # so that every rank can read the record

    def on_exception(self, trainer: Trainer, module: Any, error: BaseException, /) -> None:
        asked = isinstance(error, Interrupted | KeyboardInterrupt)
        with suppress(OSError), self._held:  # a second error must not hide the first
            self._update(trainer, module, "stopped" if asked else "failed")

    def _open(self, trainer: Trainer, module: LanguageModel) -> Run:
        experiment = self.experiment
        code.require_as_loaded(experiment.recipe)  # by now every rank has loaded its plugins
        run = self.run = self.given or Run.create(experiment.root, experiment.name)
        self._held.enter_context(run.lock())
        if run.last.exists() and Checkpoint(run.last).step > self.first_step:
            raise ZooError(f"{run.last} was replaced while this run was starting.")
        branches = run.record() is None
        if self.origin and branches:  # a branch starts with the curves that led to it
            for path in [*self.origin.logs.glob("events.out.*"), *self.origin.logs.glob(METRICS)]:
                shutil.copy(path, run.logs)
        self.board = Board(run.logs, self.first_step)
        self._held.callback(self.board.finalize, "success")
        trainer.loggers = [self.board, *trainer.loggers]
        self.record = self._new_record(trainer, module, branches)
        with atomic(run.logs / "config.yaml") as file:
            recipe = recipes.literal(self.record["recipe"])
            file.write(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).encode())
        run.write_record(self.record)
        name = f"{run.name}/version_{run.version}"
        self.board.log_table_row(name, columns(self.record), bool(module.data.val_names))
        say(trainer, describe(self.record, run.logs))
        return run

    def _new_record(
        self, trainer: Trainer, module: LanguageModel, branches: bool
    ) -> dict[str, Any]:
        facts, architecture = self.experiment.facts, module.model.architecture
        before = self.earlier.get("record") or {}
        changes = (
            resuming.changes(self.earlier, self.first_step, self.experiment) if self.earlier else {}
        )
        step, device = self.first_step, trainer.strategy.root_device
        packages = (registry.package(name, kind) for kind, name in used_by(architecture.to_dict()))
        return {
            "id": before["id"] if before and not branches else uuid.uuid4().hex,
            "name": self.run.name,
            "version": self.run.version,
            "label": self._label(architecture),
            "status": "running",
            "step": step,
            "directory": str(Path.cwd()),
            "resumed_from": self.resumed_from if branches else before.get("resumed_from"),
            **facts,
            "predates": before.get("predates", []),
            "changes": before.get("changes", [])
            + [{"step": step, "setting": k, "from": a, "to": b} for k, (a, b) in changes.items()],
            "architecture": architecture.to_dict(),
            "cost": {k: v for k, v in asdict(module.cost).items() if not k.endswith("calls")},
            "decodes": module.decodes,
            "data": module.data.summary(),
            "kernels": {kind: asdict(choice) for kind, choice in module.kernels.items()},
            "precision": str(trainer.precision),
            "plan": module.plan._replace(rows=module.rows_at_once)._asdict(),
            "compiled": module.model.compiled,
            "device": machine.device_name(device),
            "device_type": device.type,
            "devices": trainer.world_size,
            "moved": self._moved(machine.device_name(device), trainer.world_size),
            "versions": machine.versions(*filter(None, packages)),
            "results": before.get("results", {}),
        }

    def _moved(self, device: str, devices: int) -> bool:
        """Whether earlier steps ran on other hardware, or on a GPU that they shared."""
        if not (before := self.earlier.get("record")):
            return False
        stopped = (self.origin and self.origin.record()) or {}  # only this knows of sharing
        elsewhere = (before["device"], before["devices"]) != (device, devices)
        return elsewhere or before.get("moved", False) or "runs_per_gpu" in stopped

    def _label(self, architecture: Architecture) -> str:
        """Seeds of one conversion may keep other layers, and are still one design."""
        if kept := self.experiment.conversion.keep_layers:
            return f"{self.experiment.sized(256).label}, {kept} layers kept"
        return architecture.label

    def _update(self, trainer: Trainer, module: LanguageModel, status: str = "running") -> None:
        if not self.record:
            return
        results = self.record["results"] | module.latest
        if module.loss_by_position:
            results["loss_by_position"] = module.loss_by_position
        if self.documents.latest:
            results["loss_by_document"] = self.documents.latest
        if self.speed.tokens_per_s:
            results["perf/tokens_per_s"] = self.speed.tokens_per_s
        step = max(trainer.global_step, self.first_step)
        self.record |= {"status": status, "step": step, "results": results}
        self.run.write_record(self.record)


class UntrainedRecorder(Recorder):
    """Records and saves a run of no steps, which only validates its starting weights.

    It goes with `Trainer.validate`, since a fit of no steps would neither validate nor save.
    """

    def on_validation_start(self, trainer: Trainer, module: Any, /) -> None:
        fault = soundness.decoding_fault(
            module.model.architecture, module.device, module.data.seq_len, module.compute_dtype
        )
        module.decodes = fault is None
        self.on_fit_start(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        module.report(module.latest, 0)
        trainer.loggers = []  # or Lightning would log the same again
        if self.experiment.recipe["trainer"]["enable_checkpointing"] is not False:
            trainer.save_checkpoint(self.run.last, weights_only=True)
        self.on_fit_end(trainer, module)
        say(trainer, f"val/loss {module.latest['val/loss']:.4f}, without training")


def has_finished(trainer: Any) -> bool:
    """Once the fit has ended. A callback may end a run early, but a time limit only pauses it."""
    left = (each.time_remaining() for each in trainer.callbacks if isinstance(each, Timer))
    timed_out = any(seconds is not None and seconds <= 0 for seconds in left)
    return trainer.global_step == trainer.max_steps or not timed_out


def say(trainer: Trainer, message: str) -> None:
    if trainer.is_global_zero:
        print(message, flush=True)
