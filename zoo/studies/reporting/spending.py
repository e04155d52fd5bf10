"""What a run had spent by each point of its training: tokens, FLOPs and seconds."""

import math
from collections.abc import Iterable

import numpy as np

from zoo.studies.judging.results import RecordedRun

_SPEED = "perf/tokens_per_s"


def flops(run: RecordedRun, tokens: np.ndarray) -> np.ndarray:
    return np.array([run.flops(count) for count in tokens.tolist()])


def seconds(run: RecordedRun, tokens: np.ndarray) -> np.ndarray:
    """Of training steps alone. NaN where the run's speed is not its own.

    Each logged speed stands for all the steps since the one before. The sum is thus the same
    after a resume, and a step that compiled counts as much as its neighbours.
    """
    if why_untimed(run):
        return np.full(len(tokens), math.nan)
    speeds = _speeds(run)
    ends, rates = np.array([0, *speeds]), np.array(list(speeds.values()))
    elapsed = np.cumsum([0, *np.diff(ends) / rates])
    return np.interp(tokens, ends, elapsed) + np.maximum(tokens - ends[-1], 0) / rates[-1]


SPENT = {"tokens": lambda run, tokens: tokens, "flops": flops, "seconds": seconds}


def hardware(run: RecordedRun) -> str:
    return f"{run.record['devices']} × {run.record['device']}"


def why_untimed(run: RecordedRun) -> str:
    if run.record.get("runs_per_gpu", 1) > 1:
        return "runs shared a GPU"
    if run.record.get("moved"):
        return "a run was resumed on other hardware, or had shared a GPU"
    # A sweep's run records that it shared only when it stops.
    if not run.loose and run.status == "running" and run.record["device_type"] == "cuda":
        return "a run that is still going may be sharing a GPU"
    return "" if _speeds(run) else "a run logged no speed"


def why_incomparable(runs: Iterable[RecordedRun]) -> str:
    """Why the runs' seconds must not share an axis. Empty if they may."""
    runs = list(runs)
    if len(set(map(hardware, runs))) > 1:
        return "the runs had different hardware or threads"
    return next(filter(None, map(why_untimed, runs)), "")


def _speeds(run: RecordedRun) -> dict[int, float]:
    """Older runs logged the speed of their first step too, with its compilation."""
    return {at: speed for at, speed in run.curve(_SPEED).items() if at > run.tokens_per_step}
