"""Take one run of a study to its end, in a process of its own.

As a script, it calls the pickled worker in the file that its argument names. Lightning starts a
run's other ranks by repeating that command.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_only

from zoo.errors import ZooError
from zoo.storage import checkpoints
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import Run
from zoo.studies.judging import exams
from zoo.studies.judging.exams import Exam
from zoo.studies.judging.results import ERROR, on_split
from zoo.studies.sweeping import examining
from zoo.studies.sweeping.planning import RunPlan
from zoo.training import identity, launch
from zoo.training.experiment import Experiment

SWEEP_PIPE = "ZOO_SWEEP_PIPE"
SPEEDS = "perf/tokens_per_s", "perf/utilisation"
_SHARED_MEMORY = 0.9  # of a GPU's: each process's CUDA context lies outside PyTorch's count


@dataclass(frozen=True, eq=False)
class Worker:
    """Calling it does what is left of a run: training, the test split, exams, then trimming.

    Attributes:
        run: The folders that it writes in.
        test: Whether to score the test split.
        keep_optimizer: If not, the last checkpoint is trimmed to its weights.
    """

    plan: RunPlan
    run: Run
    test: bool
    keep_optimizer: bool
    runs_per_gpu: int = 1

    def done(self) -> bool:
        return self.done_but_for_exams() and not self.exams_left()

    def done_but_for_exams(self) -> bool:
        failed = (self.run.logs / ERROR).exists()
        return self._trained() and not (failed or self._needs_test() or self._needs_trimming())

    def exams_left(self) -> list[Exam]:
        """One that failed is taken again."""
        asked = self.plan.exams
        record = self.run.record() if asked and self._trained() else None
        return [
            e
            for e in asked
            if not (record and "scores" in exams.read(self.run.logs, record, e.key))
        ]

    def decides(self, exam: Exam) -> bool:
        """Whether it gives the study's metric."""
        return any(exam.gives(on_split(split, self.plan.metric)) for split in ("val", "test"))

    def __call__(self) -> None:
        with self.recording_failure():
            self.finish()

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, ZooError):
                traceback.print_exc()
            kind = "" if isinstance(error, ZooError) else f"{type(error).__name__}: "
            (self.run.logs / ERROR).write_text(f"{kind}{error}", encoding="utf-8")
            raise SystemExit(1) from None

    def finish(self) -> None:
        if self.runs_per_gpu > 1:
            torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
            torch.cuda.set_per_process_memory_fraction(_SHARED_MEMORY / self.runs_per_gpu)
        self.plan.plugins.unpack()
        experiment, last = Experiment(self.plan.recipe), self.run.last
        if last.exists():  # it resumes, so it need not read its starting weights
            experiment.initial_weights = self.plan.facts["initial_weights"]
        if changed := identity.between(*map(identity.of, (self.plan.facts, experiment.facts))):
            raise ZooError(f"Since the sweep began, {identity.describe(changed)}.")
        # All ranks must agree, so ask before one of them writes.
        needs_test, exams_left = self._needs_test(), self.exams_left()
        if not self._trained():
            try:
                launch.train(experiment, Checkpoint(last) if last.exists() else None, self.run)
            finally:
                self._withhold_shared_speeds()
        if not self._trained():
            return
        scores = launch.score("test", experiment, Checkpoint(last)) if needs_test else {}
        if scores and (record := self.run.record()):
            self.run.write_record(record | {"results": record["results"] | scores})
        for exam in exams_left:  # harness tasks come last, as only the first rank takes them
            examining.take(exam, self.run, self.plan.recipe, self.decides(exam))
        self._trim()
        # No sooner, or an arm would be judged by its other seeds meanwhile.
        (self.run.logs / ERROR).unlink(missing_ok=True)

    @rank_zero_only
    def _withhold_shared_speeds(self) -> None:
        """They depend on the GPU's other runs. A null hides the logged speeds from reports."""
        if self.runs_per_gpu > 1 and (record := self.run.record()):
            results = record["results"] | dict.fromkeys(SPEEDS)
            self.run.write_record(record | {"results": results, "runs_per_gpu": self.runs_per_gpu})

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


def stop_with_the_sweep(pipe: int | None) -> None:
    """Send this process SIGTERM when the sweep's pipe closes, or else when its parent ends."""
    parent = os.getppid()

    def watch() -> None:
        if pipe is not None:
            wait([pipe])
        while pipe is None and os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    inherited = os.environ.pop(SWEEP_PIPE, None)
    stop_with_the_sweep(int(inherited) if inherited else None)
    pickle.loads(Path(sys.argv[1]).read_bytes())()
