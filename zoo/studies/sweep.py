"""Give each run of a study a folder, and find out what is left to do there."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from zoo import attention
from zoo.errors import ZooError
from zoo.files import atomic
from zoo.storage.records import Run
from zoo.studies.names import as_folder
from zoo.studies.plan import Trial
from zoo.studies.results import MANIFEST, Design
from zoo.studies.study import Study
from zoo.studies.worker import Task
from zoo.training import machine, recipes

_SET_BY_MATCHING = {"flops": ["trainer.max_steps"], "parameters": ["model.ffn_dim"]}


def folder_of(study: Study, trials: Sequence[Trial]) -> Path:
    return _root(trials[0]) / "logs" / as_folder(study.name)


@contextmanager
def claimed(study: Study, trials: Sequence[Trial], keep_optimizer: bool) -> Iterator[list[Task]]:
    """The tasks that are not yet done. No other sweep can take them meanwhile."""
    folder = folder_of(study, trials)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise ZooError(f"Another sweep is running in {folder}.") from None
    except OSError as error:
        raise ZooError(f"Cannot write in {folder}: {error.strerror}.") from error
    with held:
        tasks = [
            Task(trial, _run_for(trial), bool(study.learning_rates), keep_optimizer)
            for trial in trials
        ]
        _write_manifest(study, tasks, folder)
        yield [task for task in tasks if not task.done()]


def _root(trial: Trial) -> Path:
    return Path(trial.recipe["trainer"]["default_root_dir"] or ".").expanduser()


def _run_for(trial: Trial) -> Run:
    """The version that has had these settings, tokens and source throughout, or a new one."""
    root, name = _root(trial), trial.recipe["name"]
    source = machine.source_digest(attention.variant(trial.recipe["model"]["attention"]))
    unused = None
    for run in Run.existing(root, name):
        if (record := run.record()) is None:
            unused = run if run.logs.exists() and not run.checkpoints.exists() else unused
        elif (
            (record["data"]["fingerprint"], record.get("source")) == (trial.fingerprint, source)
            and not recipes.differences(record["recipe"], trial.recipe)
            and not record["changes"]
        ):
            return run
    return unused or Run.create(root, name)


def _write_manifest(study: Study, tasks: Sequence[Task], folder: Path) -> None:
    searched = ["optimizer.lr"] if study.learning_rates else []
    design = Design(
        name=study.name,
        question=study.question,
        axes=[*study.axes, *searched, *_SET_BY_MATCHING.get(study.match or "", [])],
        baselines={group.name: group.baseline for group in study.groups},
        learning_rates=study.learning_rates,
        metric=study.metric,
        figures=study.figures,
        runs={
            task.run.logs.relative_to(folder).as_posix(): [task.trial.group, task.trial.arm]
            for task in tasks
        },
    )
    with atomic(folder / MANIFEST) as file:
        file.write(json.dumps(vars(design), indent=2).encode())
