"""Take one run of a study to its end, in a process of its own.

`python -m zoo.studies.worker` reads a pickled task from its argument's file. Lightning starts a
run's other ranks by repeating that command.
"""

import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zoo import interop
from zoo.errors import ZooError
from zoo.studies.plan import Trial
from zoo.studies.results import ERROR
from zoo.training import checkpoints, launch
from zoo.training.checkpoints import Checkpoint
from zoo.training.experiment import Experiment
from zoo.training.job import Job
from zoo.training.runs import Run


@dataclass(frozen=True)
class Task:
    """Calling it does what is left: training, scoring the test split, trimming the checkpoint."""

    trial: Trial
    run: Run
    test: bool
    keep_optimizer: bool

    def done(self) -> bool:
        failed = (self.run.logs / ERROR).exists()
        return self._trained() and not (failed or self._needs_test() or self._needs_trimming())

    def __call__(self) -> None:
        launch.quieten_lightning()
        (self.run.logs / ERROR).unlink(missing_ok=True)
        try:
            self._finish()
        except Exception as error:
            if not isinstance(error, ZooError):
                traceback.print_exc()
            kind = "" if isinstance(error, ZooError) else f"{type(error).__name__}: "
            (self.run.logs / ERROR).write_text(f"{kind}{error}", encoding="utf-8")
            raise SystemExit(1) from None

    def checkpoint(self) -> Any:
        """submitit calls this on preemption or at the time limit, and queues what it returns."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _finish(self) -> None:
        experiment, last = Experiment(self.trial.recipe), self.run.last
        if experiment.data.fingerprint != self.trial.fingerprint:
            raise ZooError("data: the text has changed since the sweep began.")
        needs_test = self._needs_test()  # all ranks must agree, so ask before one of them writes
        checkpoint = Checkpoint(last) if last.exists() else None
        source = None if checkpoint else experiment.settings.init_from
        job = Job(experiment, "fit", checkpoint, self.run, interop.read(source) if source else None)
        if not self._trained():
            job.fit()
            if torch.distributed.is_initialized():
                torch.distributed.barrier()  # until the first rank has written the record
        if not self._trained():
            return
        if needs_test:
            job = Job(Experiment(self.trial.recipe), "test", Checkpoint(last))
            scores = job.evaluate()
            if job.trainer.is_global_zero and (record := self.run.record()):
                self.run.write_record(record | {"results": record["results"] | scores})
        if job.trainer.is_global_zero and self._needs_trimming():
            _drop_optimizer(last)

    def _trained(self) -> bool:
        return (self.run.record() or {}).get("status") == "finished"

    def _needs_test(self) -> bool:
        return self.test and "test/loss" not in (self.run.record() or {}).get("results", {})

    def _needs_trimming(self) -> bool:
        if self.keep_optimizer or not self.run.last.exists():
            return False
        return "optimizer" in Checkpoint(self.run.last).contents


def _drop_optimizer(path: Path) -> None:
    saved = Checkpoint(path)
    header = {key: value for key, value in saved.header.items() if key != "shards"}
    weights = dict(saved.tensors("state_dict"))
    checkpoints.write(path, {"zoo": header, "global_step": saved.step, "state_dict": weights})
    checkpoints.remove_stale_shards(path, keep=None)


if __name__ == "__main__":
    pickle.loads(Path(sys.argv[1]).read_bytes())()
