"""Python imports this in the tests' subprocesses. It spares each about half of its start-up."""

import atexit
import gc
import os
import sys
from types import ModuleType

gc.set_threshold(200_000)


class _Unused(ModuleType):
    """Stands in for a module that torchmetrics imports and no test needs. A call would fail."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self


for _name in ("scipy.signal", "torchmetrics.functional.text.bert"):  # which imports transformers
    sys.modules[_name] = _Unused(_name)


@atexit.register
def _leave_the_garbage():
    """After every other exit handler. Triton's bindings would then report it as a leak."""
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    gc.freeze()
