"""Show how a sweep's runs are getting on: their losses, and the time left at the measured speed."""

from collections.abc import Sequence

from rich.markup import escape
from rich.progress import Progress, TaskID

from zoo.storage.records import read_metrics
from zoo.studies.judging.results import RecordedRun
from zoo.studies.sweeping.worker import Worker


def duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


class Watcher:
    """Keeps a bar for each running run, and one for all, in which a run counts by its FLOPs."""

    def __init__(self, bar: Progress, workers: Sequence[Worker], more_may_follow: bool) -> None:
        self._bar, self._scope = bar, " in this round" if more_may_follow else ""
        self._weights = {worker.run: worker.plan.device_seconds for worker in workers}
        if not all(self._weights.values()):  # some only score
            self._weights = dict.fromkeys(self._weights, 1.0)
        steps = {worker.run: (worker.run.record() or {}).get("step", 0) for worker in workers}
        self._shares = {worker.run: _share(worker, steps[worker.run]) for worker in workers}
        self._bars: dict[str, TaskID] = {}
        self._ended, self._done_before, self._start = 0, self._done, bar.get_time()
        self._whole = bar.add_task(f"All runs{self._scope}", total=sum(self._weights.values()))

    def look(self, running: Sequence[Worker]) -> None:
        for worker in running:
            name = worker.run.name
            if name not in self._bars:
                self._bars[name] = self._bar.add_task(escape(name), total=1)
            if line := _latest_loss(worker):
                share = self._shares[worker.run] = _share(worker, line["step"])
                label = escape(f"{name}, loss {line['train/loss']:.3f}")
                self._bar.update(self._bars[name], completed=share, description=label)
        self._bar.update(self._whole, completed=self._done)

    def ended(self, worker: Worker) -> str:
        """Note that its run has ended, and give the line to print."""
        self._ended += 1
        if worker.run.name in self._bars:
            self._bar.remove_task(self._bars.pop(worker.run.name))
        if worker.done_but_for_exams():
            self._shares[worker.run] = 1.0
            outcome = f"done, val/loss {worker.run.results['val/loss']:.4f}"
            outcome += ", but A FURTHER SCORE FAILED" if worker.exams_left() else ""
        else:
            self._weights[worker.run] *= self._shares[worker.run]  # what it skipped took no time
            self._shares[worker.run] = 1.0
            self._bar.update(self._whole, total=sum(self._weights.values()))
            diverged = RecordedRun(worker.run.logs, worker.run.name, {}).diverged
            outcome = "DIVERGED" if diverged else "DID NOT FINISH"
        return (
            f"[{self._ended}/{len(self._shares)}] {worker.run.name}: {outcome}{self._time_left()}"
        )

    @property
    def _done(self) -> float:
        return sum(weight * self._shares[run] for run, weight in self._weights.items())

    def _time_left(self) -> str:
        gained, left = self._done - self._done_before, sum(self._weights.values()) - self._done
        if gained <= 0 or self._ended == len(self._shares):
            return ""
        seconds = (self._bar.get_time() - self._start) * left / gained
        return f". About {duration(seconds)} left{self._scope}."


def _share(worker: Worker, step: float) -> float:
    return min(1.0, step / max(1, worker.plan.recipe["trainer"]["max_steps"]))


def _latest_loss(worker: Worker) -> dict[str, float] | None:
    try:
        lines = read_metrics(worker.run.logs)
    except (ValueError, OSError):  # a damaged file is the report's to name, and stops no run
        return None
    return next((line for line in reversed(lines) if "train/loss" in line), None)
