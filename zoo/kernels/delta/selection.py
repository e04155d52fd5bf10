"""Choose the delta rule's back end from a `kernel` setting, and give the reasons."""

import warnings
from functools import lru_cache

from zoo.errors import ZooError
from zoo.kernels import selection, verdicts
from zoo.kernels.delta import fla_backend, trials
from zoo.kernels.delta.call import Call
from zoo.kernels.selection import Choice, Kernel


def choose(kernel: Kernel, call: Call) -> Choice:
    """`torch` and `reference` serve any call. The names of softmax kernels mean `auto` here."""
    return _choose(selection.names_in(kernel), call)


def obstacle(call: Call) -> str | None:
    """Why `fla` cannot serve a call here, or None if it can."""
    return selection.reason_or_error(
        lambda: fla_backend.decline(call) or verdicts.fault("fla", call, trials.check_fla)
    )


@lru_cache(maxsize=1024)
def _choose(names: tuple[str, ...], call: Call) -> Choice:
    if names and names[0] in ("torch", "reference"):
        return Choice(names[0], {})
    if (reason := obstacle(call)) is None:
        return Choice("fla", {"torch": "fla comes first"})
    if set(names) == {"fla"}:
        raise ZooError(f"kernel: fla cannot run here, as {reason}.")
    if call.device.type == "cuda":
        warnings.warn(f"The delta rule runs on torch and not on fla, as {reason}.", stacklevel=1)
    return Choice("torch", {"fla": reason})
