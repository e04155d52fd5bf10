"""One launch of `zoo fit`, `validate` or `test`: an experiment on a Lightning Trainer."""

import shlex
from contextlib import nullcontext, suppress
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from zoo.errors import ZooError
from zoo.model.memory import retain_freed_memory
from zoo.model.module import LanguageModel
from zoo.model.weights import load_weights
from zoo.training import machine, pretrained, resuming, state, trainers
from zoo.training.checkpoints import Checkpoint
from zoo.training.diagnostics import Diagnostics
from zoo.training.experiment import Experiment
from zoo.training.monitor import Monitor
from zoo.training.pretrained import TUNABLE, Saved
from zoo.training.progress import StepBar
from zoo.training.recording import Recorder
from zoo.training.runs import Run
from zoo.training.saving import Interrupted, Saver


class Job(Callback):
    """Sets up the trainer, and is its callback for all that must wait until the ranks have met.

    Args:
        experiment: What to run.
        command: `fit`, `validate` or `test`.
        checkpoint: What to resume or evaluate.
        run: The run to continue, if not a new one.
        initial: The weights to start from, without a checkpoint.
    """

    def __init__(
        self,
        experiment: Experiment,
        command: str = "fit",
        checkpoint: Checkpoint | None = None,
        run: Run | None = None,
        initial: Saved | None = None,
    ) -> None:
        self.experiment, self.command = experiment, command
        self.checkpoint, self.run, self.initial = checkpoint, run, initial
        self.recorder: Recorder | None = None
        data = experiment.data
        if command == "fit":
            experiment.require_sparse()
        self.trainer = trainers.build_trainer(experiment, checkpoint)
        shape = experiment.architecture
        if checkpoint is not None:
            if command == "fit":
                resuming.require_resumable(checkpoint, experiment.recipe, data.fingerprint)
            saved = pretrained.from_checkpoint(checkpoint)
            pretrained.require_fit(str(checkpoint.path), saved, shape, data.tokenizer, ["routing"])
        experiment.require_sound()
        if initial is not None:
            pretrained.require_fit("model.init_from", initial, shape, data.tokenizer, TUNABLE)
        held_out = data.test_names if command == "test" else data.val_names
        if not held_out and command != "fit":
            role = "test" if command == "test" else "val"
            raise ZooError(
                f"There is no text to {command} on. Set data.{role} or data.{role}_share."
            )
        self.module = LanguageModel(
            shape,
            experiment.optimization,
            seq_len=data.seq_len,
            held_out=held_out,
            micro_batch_size=data.micro_batch_size,
            seed=experiment.seed,
            compiled=command == "fit" and trainers.compiles(experiment, self.trainer, checkpoint),
            accuracy=data.probe is not None,
            recompute=experiment.settings.recompute,
        )
        self.monitor = Monitor(
            experiment.tokens_per_step, data.train_tokens, experiment.cost.flops_per_token
        )
        trainers.add_callbacks(
            self.trainer, self.monitor, self, Saver(experiment.saving, self._save)
        )
        if command == "fit":
            trainers.add_callbacks(self.trainer, Diagnostics())
        if experiment.recipe["trainer"]["enable_progress_bar"] is not False:
            trainers.add_callbacks(self.trainer, StepBar(self.monitor))

    def fit(self) -> None:
        record = self.run and self.run.record()
        at_the_end = self.checkpoint and self.checkpoint.step == self.experiment.steps
        if self.run and record and at_the_end:
            # It may have been killed between its last save and its last record.
            if record["status"] != "finished" and self.trainer.is_global_zero:
                self.run.write_record(record | {"status": "finished"})
            self._say(f"{self.run.logs} has already finished. Raise trainer.max_steps to go on.")
            return
        status = "failed"
        try:
            self.trainer.fit(self.module, self.experiment.data)
            status = "finished" if self.trainer.global_step == self.experiment.steps else "stopped"
        except Interrupted as stop:
            status = "stopped"
            self._say(
                f"Stopped by {stop} after step {self.trainer.global_step}. {self._how_to_resume()}"
            )
            self.trainer.strategy.barrier()
            # Lightning's launcher kills its first process as soon as another one fails.
            environment = getattr(self.trainer.strategy, "cluster_environment", None)
            launched = self.trainer.local_rank > 0 and isinstance(environment, LightningEnvironment)
            raise SystemExit(0 if launched else 128 + stop.signum) from None
        finally:
            if self.recorder is not None:
                # A second error must not hide the first.
                with suppress(OSError) if status == "failed" else nullcontext():
                    self.recorder.close(self.trainer.global_step, self.monitor, status)
        if status == "stopped":
            self._say(f"Stopped after step {self.trainer.global_step}. {self._how_to_resume()}")
        elif self.run is not None and self.run.last.exists():
            self._say(f"Saved {self.run.last}")

    def evaluate(self) -> dict[str, float]:
        getattr(self.trainer, self.command)(self.module, self.experiment.data, verbose=False)
        return self.monitor.latest

    def setup(self, trainer: Trainer, module: Any, /, stage: str) -> None:
        if module.device.type == "cpu":
            retain_freed_memory()
        if trainer.world_size > 1:
            machine.leave_group_at_exit()
        self.experiment.data.train_dataloader()  # refuses a batch that the ranks cannot share
        module.kernels, self.run = machine.on_first_rank(trainer, self._begin)

    def on_fit_start(self, trainer: Trainer, module: Any, /) -> None:
        self._load_weights()
        if self.checkpoint is not None:
            state.restore(trainer, module, self.checkpoint)

    def on_validation_start(self, trainer: Trainer, module: Any, /) -> None:
        if self.command != "fit":
            self._load_weights()

    def on_test_start(self, trainer: Trainer, module: Any, /) -> None:
        self.on_validation_start(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        if self.recorder is not None:
            self.recorder.update(trainer.global_step, self.monitor)

    def on_save_checkpoint(
        self, trainer: Trainer, module: Any, checkpoint: dict[str, Any], /
    ) -> None:
        """Make the files of a user's own ModelCheckpoint readable by the zoo."""
        if module.device_mesh is None:
            checkpoint.update(self._snapshot())

    def _begin(self) -> tuple[dict[str, str], Run | None]:
        experiment, trainer, data = self.experiment, self.trainer, self.experiment.data
        rows = data.micro_batch_size or data.batch_size // trainer.world_size
        device, settings = trainer.strategy.root_device, ("model.kernel", "trainer.precision")
        pinned = resuming.earlier_choice(
            self.checkpoint, experiment.recipe, device.type, "kernels", *settings
        )
        kernels = experiment.choose_kernels(device, self.module.compute_dtype, rows, pinned or {})
        names = {kind: choice.name for kind, choice in kernels.items()}
        if self.command != "fit":
            return names, None
        self.recorder = Recorder(
            experiment, trainer, self.module, kernels, self.run, self.checkpoint
        )
        trainer.loggers = [self.recorder.board, *trainer.loggers]
        self._say(self.recorder.describe())
        return names, self.recorder.run

    def _load_weights(self) -> None:
        if self.initial is not None:
            load_weights(self.module.model, self.initial.weights())
        if (checkpoint := self.checkpoint) is None:
            return
        load_weights(self.module, checkpoint.tensors("state_dict"))
        shape = self.experiment.architecture
        same = checkpoint.header["architecture"]["routing"] == shape.to_dict()["routing"]
        self.module.model.routed = (
            checkpoint.header["routed"] if same else shape.routing is not None
        )

    def _snapshot(self) -> dict[str, Any]:
        if self.recorder is not None:
            self.recorder.board.flush()  # or a kill could leave a gap before this step
            self.recorder.update(self.trainer.global_step, self.monitor)
        header = {
            "recipe": self.experiment.recipe,
            "record": self.recorder and self.recorder.record,
            "tokenizer": self.experiment.data.tokenizer.state(),
        }
        return state.snapshot(self.trainer, self.module, header)

    def _save(self, *stems: str) -> None:
        if (
            self.run is not None
            and self.experiment.recipe["trainer"]["enable_checkpointing"] is not False
        ):
            with self.monitor.untimed(self.module.device):
                contents = self._snapshot()
                for stem in stems:
                    state.save(self.trainer, contents, self.run.checkpoints / f"{stem}.ckpt")

    def _how_to_resume(self) -> str:
        if self.run is None or not self.run.last.exists():
            return "Nothing was saved."
        return f"Resume with:\n  zoo fit --ckpt_path {shlex.quote(str(self.run.last))}"

    def _say(self, message: str) -> None:
        if self.trainer.is_global_zero:
            print(message, flush=True)
