"""Start a `zoo fit` over and over, killing it at a random moment of its training each time.

Each attempt is forked after one whole run, which spares it the imports and the cached checks.
Prints how many kills struck.
"""

import os
import random
import signal
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from zoo.cli import main
from zoo.storage.checkpoints import Checkpoint

kills, args, last = int(sys.argv[1]), sys.argv[2:], Path("checkpoints/killed/version_0/last.ckpt")
with redirect_stdout(sys.stderr):
    main(["fit", *args, "--name=warm-up", "--trainer.max_steps=2"])
chance, struck = random.Random(0), 0
for _ in range(kills):
    before = last.stat().st_mtime_ns if last.exists() else 0
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        main(["fit", *args])
        os._exit(0)
    deadline = time.monotonic() + (chance.uniform(0, 0.5) if chance.random() < 0.2 else 5)
    while (
        time.monotonic() < deadline and (last.stat().st_mtime_ns if last.exists() else 0) == before
    ):
        time.sleep(0.001)
    time.sleep(chance.uniform(0, 0.05))
    os.kill(child, signal.SIGKILL)
    struck += os.WIFSIGNALED(os.waitpid(child, 0)[1])
    if last.exists():
        assert Checkpoint(last).joined()["optimizer_states"][0]["state"]
print(struck)
