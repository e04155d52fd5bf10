"""Python imports this in the tests' subprocesses, a third of whose time was garbage collection."""

import atexit
import gc
import os
import sys

gc.set_threshold(200_000)


@atexit.register
def _leave_the_garbage():
    """After every other exit handler. Triton's bindings would then report it as a leak."""
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    gc.freeze()
