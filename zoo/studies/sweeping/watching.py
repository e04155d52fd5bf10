"""Show how a sweep's runs are getting on: their losses, and the time left at the measured speed."""

from collections.abc import Sequence

from rich.markup import escape
from rich.progress import Progress, TaskID

from zoo.storage.records import read_metrics
from zoo.studies.judging.results import Result
from zoo.studies.sweeping.worker import Task


def duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


class Watcher:
    """Keeps a bar for all the tasks and one for each that runs. A task weighs as its FLOPs do."""

    def __init__(self, bar: Progress, tasks: Sequence[Task], more_may_follow: bool) -> None:
        self._bar, self._scope = bar, " in this round" if more_may_follow else ""
        self._weights = {task.run: task.trial.device_seconds for task in tasks}
        if not all(self._weights.values()):  # some only score
            self._weights = dict.fromkeys(self._weights, 1.0)
        steps = {task.run: (task.run.record() or {}).get("step", 0) for task in tasks}
        self._shares = {task.run: _share(task, steps[task.run]) for task in tasks}
        self._bars: dict[str, TaskID] = {}
        self._ended, self._done_before, self._start = 0, self._done, bar.get_time()
        self._whole = bar.add_task(f"All runs{self._scope}", total=sum(self._weights.values()))

    def look(self, running: Sequence[Task]) -> None:
        for task in running:
            name = task.run.name
            if name not in self._bars:
                self._bars[name] = self._bar.add_task(escape(name), total=1)
            if line := _latest_loss(task):
                share = self._shares[task.run] = _share(task, line["step"])
                label = escape(f"{name}, loss {line['train/loss']:.3f}")
                self._bar.update(self._bars[name], completed=share, description=label)
        self._bar.update(self._whole, completed=self._done)

    def ended(self, task: Task) -> str:
        """The line that says so."""
        self._ended += 1
        if task.run.name in self._bars:
            self._bar.remove_task(self._bars.pop(task.run.name))
        if task.done_but_for_exams():
            self._shares[task.run] = 1.0
            outcome = f"done, val/loss {task.run.results['val/loss']:.4f}"
            outcome += ", but A FURTHER SCORE FAILED" if task.exams_left() else ""
        else:
            self._weights[task.run] *= self._shares[task.run]  # what it skipped took no time
            self._shares[task.run] = 1.0
            self._bar.update(self._whole, total=sum(self._weights.values()))
            diverged = Result(task.run.logs, task.run.name, {}).diverged
            outcome = "DIVERGED" if diverged else "DID NOT FINISH"
        return f"[{self._ended}/{len(self._shares)}] {task.run.name}: {outcome}{self._time_left()}"

    @property
    def _done(self) -> float:
        return sum(weight * self._shares[run] for run, weight in self._weights.items())

    def _time_left(self) -> str:
        gained, left = self._done - self._done_before, sum(self._weights.values()) - self._done
        if gained <= 0 or self._ended == len(self._shares):
            return ""
        seconds = (self._bar.get_time() - self._start) * left / gained
        return f". About {duration(seconds)} left{self._scope}."


def _share(task: Task, step: float) -> float:
    return min(1.0, step / max(1, task.trial.recipe["trainer"]["max_steps"]))


def _latest_loss(task: Task) -> dict[str, float] | None:
    try:
        lines = read_metrics(task.run.logs)
    except (ValueError, OSError):  # a damaged file is the report's to name, and stops no run
        return None
    return next((line for line in reversed(lines) if "train/loss" in line), None)
