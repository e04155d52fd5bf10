"""Run `zoo.fit` in a new process, in the two cases where the caller's process will not do.

Lightning starts a rank by repeating the command, which would run the user's whole script again.
And a file that was edited after it was imported would be recorded without having run.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from zoo.errors import ZooError
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import Run
from zoo.training.experiment import Experiment
from zoo.training.parcels import Parcel


def train(experiment: Experiment, checkpoint: Checkpoint | None, run: Run | None) -> Run | None:
    """As `launch.train`."""
    plugins = Parcel.of(experiment.recipe)
    if run is None and not experiment.recipe["trainer"]["fast_dev_run"]:
        run = Run.create(experiment.root, experiment.name)
    with TemporaryDirectory() as scratch:
        arguments, refusal = Path(scratch, "arguments"), Path(scratch, "refusal")
        path = checkpoint and checkpoint.path
        arguments.write_bytes(pickle.dumps((experiment.recipe, plugins, path, run)))
        found_here = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(
            [sys.executable, "-m", __name__, scratch], env=found_here
        ) as first_rank:
            try:
                status = first_rank.wait()
            except KeyboardInterrupt:
                first_rank.terminate()  # it saves first
                first_rank.wait()
                raise
        if refusal.exists():
            raise ZooError(refusal.read_text(encoding="utf-8"))
    if status:
        raise ZooError(f"The run ended with status {status}. Its output says why.")
    return run


def _work(scratch: Path) -> None:
    from zoo.training import launch

    recipe, plugins, path, run = pickle.loads((scratch / "arguments").read_bytes())
    try:
        plugins.unpack()
        launch.train(Experiment(recipe), path and Checkpoint(path), run)
    except ZooError as error:
        (scratch / "refusal").write_text(str(error), encoding="utf-8")
        raise SystemExit(2) from None


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
