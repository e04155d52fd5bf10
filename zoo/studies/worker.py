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

from lightning.pytorch.utilities import rank_zero_only

from zoo.errors import ZooError
from zoo.storage import checkpoints
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import Run
from zoo.studies.plan import Trial
from zoo.studies.results import ERROR
from zoo.training import launch
from zoo.training.experiment import Experiment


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
        if not self._trained():
            launch.train(experiment, Checkpoint(last) if last.exists() else None, self.run)
        if not self._trained():
            return
        scores = launch.score("test", experiment, Checkpoint(last)) if needs_test else {}
        if scores and (record := self.run.record()):
            self.run.write_record(record | {"results": record["results"] | scores})
        self._trim()

    @rank_zero_only
    def _trim(self) -> None:
        if self._needs_trimming():
            checkpoints.write(self.run.last, Checkpoint(self.run.last).joined(only_weights=True))
            checkpoints.remove_stale_shards(self.run.last, keep=None)

    def _trained(self) -> bool:
        return (self.run.record() or {}).get("status") == "finished"

    def _needs_test(self) -> bool:
        return self.test and "test/loss" not in (self.run.record() or {}).get("results", {})

    def _needs_trimming(self) -> bool:
        if self.keep_optimizer or not self.run.last.exists():
            return False
        return Checkpoint(self.run.last).resumable


if __name__ == "__main__":
    pickle.loads(Path(sys.argv[1]).read_bytes())()
