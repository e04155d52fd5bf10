"""When a run saves, and how it stops on a signal."""

import shlex
import signal
import threading
import time
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer
from lightning.pytorch.plugins.environments import LightningEnvironment

from zoo.lightning.ranks import largest_over_ranks
from zoo.lightning.schedule import shared_steps
from zoo.training.recording import Interrupted, Recorder, has_finished, say

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1  # the last is Slurm's warning


class Saver(Checkpoint):
    """Acts between steps, after any validation and after the callbacks that may stop the run."""

    def __init__(self, recorder: Recorder) -> None:
        experiment = recorder.experiment
        self.recorder, self.signum = recorder, 0
        self.when = experiment.saving
        self.put_off = 0  # a signal from `stop_after_this_step`, to raise again if it stops nothing
        self.enabled = experiment.recipe["trainer"]["enable_checkpointing"] is not False
        design = experiment.sized(256).to_dict()
        self.before_decay = shared_steps(experiment.optimization, design, experiment.steps)

    def on_train_start(self, trainer: Trainer, module: Any, /) -> None:
        self.saved_step, self.saved_time = trainer.global_step, time.monotonic()
        self.signum = signal.SIGTERM if trainer.received_sigterm else 0
        if threading.current_thread() is threading.main_thread():
            for signum in _STOP_SIGNALS:  # Lightning puts the earlier handlers back at the end
                signal.signal(signum, self._note)

    def _note(self, signum: int, frame: FrameType | None) -> None:
        if signum == self.signum == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signum = signum

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step == trainer.max_steps  # it then validates
        batches, every = trainer.fit_loop.total_batch_idx + 1, trainer.val_check_batch
        due = _stopping(trainer) or (every and batches % every == 0)
        if not (due and trainer.enable_validation):
            self._between_steps(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any, /) -> None:
        if not trainer.sanity_checking:
            self._between_steps(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any, /) -> None:
        self._save(trainer, module)  # only now, as weight averaging has just replaced the weights
        if not has_finished(trainer):
            say(trainer, f"Stopped after step {trainer.global_step}. {self._how_to_resume()}")
        elif self.enabled:
            say(trainer, f"Saved {self.recorder.run.last}")

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self.put_off:  # it came in the last step, so it has stopped nothing yet
            signal.raise_signal(self.put_off)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any], /) -> None:
        """`max_time` limits each launch, or a resumed run would stop at once."""
        for timer in (each for each in trainer.callbacks if isinstance(each, Timer)):
            checkpoint["callbacks"].pop(timer.state_key, None)

    def _between_steps(self, trainer: Trainer, module: Any) -> None:
        if (step := trainer.global_step) == trainer.max_steps:
            return
        overdue = time.monotonic() - self.saved_time >= 60 * self.when.every_minutes
        signum, due = largest_over_ranks(trainer.strategy, self.signum, overdue)
        if signum or due or self._kept(step) or _stopping(trainer):
            self._save(trainer, module)
        if signum:
            name = signal.Signals(signum).name
            say(trainer, f"Stopped by {name} after step {step}. {self._how_to_resume()}")
            # Lightning's launcher kills its first process as soon as another one fails.
            environment = getattr(trainer.strategy, "cluster_environment", None)
            launched = trainer.local_rank > 0 and isinstance(environment, LightningEnvironment)
            raise Interrupted(0 if launched else 128 + signum)

    def _kept(self, step: int) -> bool:
        """Whether the step gets a step-N.ckpt."""
        every = self.when.every_steps
        return step == self.before_decay or (every is not None and step % every == 0)

    def _save(self, trainer: Trainer, module: Any) -> None:
        step, run = trainer.global_step, self.recorder.run
        if self.enabled and step > self.saved_step:
            with self.recorder.speed.untimed(module.device):
                if self._kept(step):  # first, or a kill between the two would lose it for good
                    trainer.save_checkpoint(run.numbered(step), weights_only=False)
                trainer.save_checkpoint(run.last, weights_only=False)
        self.saved_step, self.saved_time = step, time.monotonic()

    def _how_to_resume(self) -> str:
        if not (last := self.recorder.run.last).exists():
            return "Nothing was saved."
        return f"Resume with:\n  zoo fit --ckpt_path {shlex.quote(str(last))}"


def stop_after_this_step(signum: int) -> bool:
    """Ask the run in training to save and stop, from a signal's handler. False if there is none.

    If the run finishes first, the signal is raised again.
    """
    saver = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if not isinstance(saver, Saver):
        return False
    saver.signum = saver.put_off = signum
    return True


def _stopping(trainer: Trainer) -> bool:
    return trainer.should_stop and trainer.global_step >= (trainer.min_steps or 0)
