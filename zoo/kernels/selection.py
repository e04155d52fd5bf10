"""Turn `auto`, a name or a list of names into the back end that runs, with the reasons."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from zoo.errors import ZooError, brief, suggest
from zoo.kernels import verdicts
from zoo.kernels.backends import KERNELS, backend
from zoo.kernels.call import Call

Kernel = str | Sequence[str]

_AUTO = "triton", "torch", "xformers"  # in order of preference, where nothing is timed
_CHECKED_ON = {"cuda"}  # where a back end must pass a check, and `auto` times those that do


@dataclass(frozen=True)
class Choice:
    """The back end that runs, and why each other candidate does not."""

    name: str
    passed_over: dict[str, str]


def choose(kernel: Kernel, calls: Iterable[Call], *, batch: int = 4, length: int = 2048) -> Choice:
    """The back end for all of `calls`. On a GPU, `auto` times those that train, at this size."""
    calls, auto, size = frozenset(calls), is_auto(kernel), None
    if auto and all(call.trains for call in calls) and _on_gpu(calls):
        # Rounding up lets calls of nearly the same size share a timing.
        size = 1 << (batch - 1).bit_length(), 1 << (length - 1).bit_length()
    return _choose(candidates(kernel), auto, calls, size)


def choose_unchecked(kernel: Kernel, call: Call) -> str:
    """The first allowed back end that does not decline the call, with no check and no timing."""
    willing = (name for name in candidates(kernel) if _declines(name, call) is None)
    return next(willing, None) or choose(kernel, [call]).name  # which says why there is none


def names_in(kernel: Kernel) -> tuple[str, ...]:
    """The names in a `kernel` setting, or an error if it is misspelt."""
    if kernel == "auto":
        return ()
    names, known = (kernel,) if isinstance(kernel, str) else tuple(kernel), [*KERNELS, "fla"]
    if not names:
        raise ZooError("kernel is an empty list. Name a kernel, or use auto.")
    for name in names:
        if name not in known:
            choices = [*known, "auto"] if isinstance(kernel, str) else known
            raise ZooError(f"kernel cannot be '{name}'. {suggest(name, choices)}")
    return names


def candidates(kernel: Kernel) -> tuple[str, ...]:
    """The back ends that a `kernel` setting allows softmax attention."""
    return _softmax_names(kernel) or _AUTO


def is_auto(kernel: Kernel) -> bool:
    """Whether softmax attention is left to `auto`."""
    return not _softmax_names(kernel)


def _softmax_names(kernel: Kernel) -> tuple[str, ...]:
    """`fla` serves only the delta rule."""
    return tuple(name for name in names_in(kernel) if name in KERNELS)


def obstacle(name: str, call: Call) -> str | None:
    """Why a back end cannot serve a call here, or None if it can."""
    reason = _declines(name, call)
    if reason is None and name != "reference" and call.device.type in _CHECKED_ON:
        return reason_or_error(lambda: verdicts.fault(name, call))
    return reason


def _declines(name: str, call: Call) -> str | None:
    return reason_or_error(lambda: backend(name).decline(call))


def reason_or_error(reason: Callable[[], str | None]) -> str | None:
    """Why a back end cannot serve, where raising an exception is a reason too."""
    try:
        return reason()
    except Exception as error:  # a broken library can raise anything
        return f"it raised {brief(error)}"


def _on_gpu(calls: frozenset[Call]) -> bool:
    return any(call.device.type in _CHECKED_ON for call in calls)


@lru_cache(maxsize=1024)
def _choose(
    names: tuple[str, ...], auto: bool, calls: frozenset[Call], timed_at: tuple[int, int] | None
) -> Choice:
    passed_over: dict[str, str] = {}
    able: list[str] = []
    for name in names:
        if auto and not _on_gpu(calls) and name != "torch":
            passed_over[name] = "it needs a GPU"
        elif auto and name == "xformers" and any(call.decoding for call in calls):
            passed_over[name] = "its decoding cannot be captured in a CUDA graph"
        elif able and not timed_at:
            passed_over[name] = f"{able[0]} comes first"
        elif reason := next(filter(None, (obstacle(name, call) for call in calls)), None):
            passed_over[name] = reason
        else:
            able.append(name)
    if timed_at and len(able) > 1:
        able, slower = _fastest(able, calls, *timed_at)
        passed_over |= slower
    if not able:
        reasons = "; ".join(f"{name} cannot, as {why}" for name, why in passed_over.items())
        raise ZooError(f"kernel: no allowed kernel can run here: {reasons}.")
    return Choice(able[0], passed_over)


def _fastest(
    names: list[str], calls: frozenset[Call], batch: int, length: int
) -> tuple[list[str], dict[str, str]]:
    """Those whose timing does not fail, fastest first, and why each but that one is passed over."""
    times, reasons = {}, {}
    for name in names:
        try:
            times[name] = sum(verdicts.seconds(name, call, batch, length) for call in calls)
        except Exception as error:  # some faults show only at the run's size
            reasons[name] = f"timing it raised {brief(error)}"
    ranked = sorted(times, key=times.__getitem__)
    for name in ranked[1:]:
        slower = f"it takes {times[name] / times[ranked[0]]:.2f}× as long"
        reasons[name] = slower if times[name] < math.inf else "timing it ran out of memory"
    return ranked, reasons
