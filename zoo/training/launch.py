"""From a recipe to a finished run, or to a checkpoint's scores."""

import signal
from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint as SavesCheckpoints

from zoo.errors import ZooError
from zoo.kernels import Choice
from zoo.lightning.choices import compiler_missing
from zoo.lightning.module import LanguageModel
from zoo.model.memory import retain_freed_memory
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import Run
from zoo.training import apart, cluster, code, converted, machine, resuming, scoring
from zoo.training.diagnostics import Diagnostics
from zoo.training.experiment import Experiment
from zoo.training.recording import Interrupted, Recorder, UntrainedRecorder, say
from zoo.training.resolving import Resolved, resolve
from zoo.training.saving import Saver
from zoo.training.settings import recipe_parser
from zoo.training.speed import Speed
from zoo.training.trainers import build_trainer, in_our_words


def fit(*overlays: str | PathLike[str] | Mapping[str, Any]) -> Run | None:
    """Train as `zoo fit` does, and give the run. Only `fast_dev_run` leaves none.

    Args:
        overlays: Recipes by name or path, and settings, whose keys may be dotted. Later ones win.
    """
    try:
        return fit_resolved(resolve("fit", recipe_parser().overlays(overlays)), from_python=True)
    except Interrupted as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


def fit_resolved(resolved: Resolved, from_python: bool = False) -> Run | None:
    experiment = Experiment(resolved.recipe)
    experiment.require_sparse()
    checkpoint, run = resuming.starting_point(experiment, resolved.checkpoint)
    if checkpoint is None:
        scoring.require_unseen_at_the_start(experiment)
    recipe = experiment.recipe
    if from_python and (
        cluster.starts_ranks(recipe["trainer"]) or code.written_since_import(recipe)
    ):
        return apart.train(experiment, checkpoint, run)
    return train(experiment, checkpoint, run)


def train(experiment: Experiment, checkpoint: Checkpoint | None, run: Run | None) -> Run | None:
    """From the checkpoint if there is one, and in that run's folders if one is given."""
    experiment.require_no_gpu_overlooked()
    if not experiment.steps:
        experiment.data.require_held_out("val")
    converts = experiment.converts and checkpoint is None
    with converted.as_start(experiment) if converts else nullcontext():
        return _train(experiment, checkpoint, run)


def _train(experiment: Experiment, checkpoint: Checkpoint | None, run: Run | None) -> Run | None:
    speed = Speed()
    if checkpoint:
        experiment.initial_weights = resuming.initial_weights(checkpoint)
    with in_our_words():
        if experiment.recipe["trainer"]["fast_dev_run"]:
            trainer, module = _assemble(experiment, checkpoint, speed, SavesCheckpoints())
            trainer.fit(module, experiment.data, ckpt_path=_path(checkpoint))
            return None
        if not experiment.steps and checkpoint is None:
            recorder: Recorder = UntrainedRecorder(experiment, speed, run, None)
            trainer, module = _assemble(experiment, None, *recorder.callbacks, SavesCheckpoints())
            trainer.validate(module, experiment.data, verbose=False)
            return getattr(recorder, "run", run)
        recorder = Recorder(experiment, speed, run, checkpoint)
        ours = speed, *recorder.callbacks, Diagnostics(), Saver(recorder)
        trainer, module = _assemble(experiment, checkpoint, *ours)
        if checkpoint and _already_finished(trainer, experiment, checkpoint, run):
            return run
        if (present := cluster.devices(experiment.recipe["trainer"])) > trainer.num_devices:
            used = f"Using {trainer.num_devices} of {present} GPUs"
            say(trainer, f"{used}, the most that share data.batch_size equally.")
        if checkpoint and (jump := resuming.jump_in_rate(checkpoint, experiment)):
            say(trainer, jump)
        trainer.fit(module, experiment.data, ckpt_path=_path(checkpoint))
    return getattr(recorder, "run", run)  # a strategy that spawns its ranks sets it only there


def _already_finished(
    trainer: Trainer, experiment: Experiment, checkpoint: Checkpoint, run: Run | None
) -> bool:
    """If so, it tells the user, and mends a record that a kill left as unfinished."""
    record = run.record() if run else None
    recorded = record is not None and record["status"] == "finished"
    if not (recorded or checkpoint.step == experiment.steps):
        return False
    if run and record and not recorded and trainer.is_global_zero:
        run.write_record(record | {"status": "finished"})
    where = run.logs if run else checkpoint.path
    how = "Raise trainer.max_steps" if experiment.steps else "Use it as model.init_from"
    say(trainer, f"{where} has already finished. {how} to go on.")
    return True


def score_resolved(command: str, resolved: Resolved) -> dict[str, float]:
    experiment, checkpoint = Experiment(resolved.recipe), resolved.checkpoint
    if resolved.recipe["ckpt_path"] == "last":
        run = resuming.own_run(experiment, scoring=True)
        checkpoint = Checkpoint(run.last) if run and run.last.exists() else None
    if checkpoint is None and not experiment.settings.init_from:
        raise ZooError(f"zoo {command} needs a checkpoint to score. Give it as --ckpt_path.")
    if checkpoint is not None:
        code.note_if_edited(checkpoint.path)
        scoring.require_in_effect(command, experiment, checkpoint)
        experiment = scoring.on_own_split(command, experiment, checkpoint)
    else:
        scoring.require_unseen_at_the_start(experiment)
    return score(command, experiment, checkpoint)


def score(command: str, experiment: Experiment, checkpoint: Checkpoint | None) -> dict[str, float]:
    """`validate` or `test`. Only rank 0 gets the scores."""
    with in_our_words():
        trainer, module = _assemble(experiment, checkpoint, SavesCheckpoints())
        evaluate = getattr(trainer, command)
        results = evaluate(module, experiment.data, ckpt_path=_path(checkpoint), verbose=False)
    if not results:
        raise ZooError(f"The trainer's limit on batches leaves nothing to {command} on.")
    return results[0] | module.latest if trainer.is_global_zero else {}


def _assemble(
    experiment: Experiment, checkpoint: Checkpoint | None, *callbacks: Callback
) -> tuple[Trainer, LanguageModel]:
    """A checkpoint's run keeps what the machine chose for it, unless the settings changed."""
    recipe = experiment.recipe

    def earlier(fact: str, *settings: str) -> Any:
        return resuming.earlier_choice(checkpoint, recipe, fact, *settings)

    trainer = build_trainer(experiment, earlier("precision", "trainer.precision"), callbacks)
    device, settings = trainer.strategy.root_device, recipe["model"].copy()
    if checkpoint:
        settings["init_from"] = None
    if experiment.converts:
        settings |= converted.settings_of(experiment, checkpoint)
    if settings["compile"] == "auto" and (was := earlier("compiled", "model.compile")) is not None:
        settings["compile"] = was and not compiler_missing(device)
    module = LanguageModel(**settings, optimizer=recipe["optimizer"], seed=experiment.seed)
    module.shows_every_loss = bool(recipe["trainer"]["callbacks"])  # the zoo's own need none
    kernels = earlier("kernels", "model.kernel", "trainer.precision") or {}
    module.kept_kernels = {kind: Choice(**choice) for kind, choice in kernels.items()}
    if device.type == "cpu":
        retain_freed_memory()
    if trainer.world_size > 1:
        machine.leave_group_at_exit()
    return trainer, module


def _path(checkpoint: Checkpoint | None) -> str | None:
    """Absolute, as Lightning gives some bare names a meaning."""
    return str(checkpoint.path.absolute()) if checkpoint else None
