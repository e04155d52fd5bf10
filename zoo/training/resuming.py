"""The rules of resuming: which run goes on, from which checkpoint, and what may change."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.lightning import schedule
from zoo.lightning.resuming import require_unchanged
from zoo.registered import DESIGN
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.history import UNKNOWN
from zoo.storage.records import Run
from zoo.training import identity, machine, recipes
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe


def run_around(checkpoint: Checkpoint) -> Run | None:
    """The run whose folder the checkpoint still lies in."""
    record, folder = checkpoint.header["record"], checkpoint.path.absolute().parent
    if record is None:
        return None
    depth = len(Path(record["name"]).parts) + 1
    if depth >= len(folder.parents):
        return None
    root = folder.parents[depth]
    root = root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root
    run = Run(root, record["name"], record["version"])
    ours = run.checkpoints.absolute() == folder and (run.record() or {}).get("id") == record["id"]
    return run if ours else None


def starting_point(
    experiment: Experiment, checkpoint: Checkpoint | None
) -> tuple[Checkpoint | None, Run | None]:
    """The checkpoint to go on from, and the run to go on in unless a new version starts."""
    root, name = experiment.root, experiment.name
    if experiment.recipe["ckpt_path"] == "last":
        run = own_run(experiment)
        return Checkpoint(run.last) if run and run.last.exists() else None, run
    if checkpoint is None:
        return None, None
    stored, steps = checkpoint.header["recipe"], experiment.steps
    if steps <= checkpoint.step and steps != stored["trainer"]["max_steps"]:
        raise ZooError(
            f"trainer.max_steps must be above {checkpoint.step}, the step of {checkpoint.path}."
        )
    if steps and not stored["trainer"]["max_steps"]:
        raise ZooError(f"{checkpoint.path} has not trained. Give it as model.init_from.")
    _require_same_conversion(stored, experiment.recipe)
    if (source := experiment.settings.init_from) != stored["model"]["init_from"]:
        only_moved = source and experiment.initial_weights == initial_weights(checkpoint)
        if not only_moved:
            require_unchanged("model.init_from", stored["model"]["init_from"], source)
    if checkpoint.header["order"]["seed"] != stored["seed_everything"]:
        raise ZooError(
            f"{checkpoint.path} has one seed for its weights and another for its data, and zoo fit "
            "has one for both. Resume it in your own Trainer."
        )
    run = run_around(checkpoint)
    checkpoint = _before_decay(experiment, checkpoint, run)
    planned = stored["trainer"]["max_steps"]
    if run is None or (run.root.resolve(), run.name) != (root.resolve(), name):
        return checkpoint, None
    status = (run.record() or {})["status"]
    extends = steps > planned and (checkpoint.step == planned or status == "finished")
    experiment.initial_weights = initial_weights(checkpoint)
    # A failure stays on record, or its arm would be judged by the seeds that survived.
    retried = status == "failed" and changes(checkpoint.header, checkpoint.step, experiment)
    return checkpoint, run if _is_newest(checkpoint, run) and not (extends or retried) else None


def _require_same_conversion(stored: Recipe, recipe: Recipe) -> None:
    """The conversion cannot be redone, and only the checkpoint says which layers it kept."""
    for key, value in stored["convert"].items():
        require_unchanged(f"convert.{key}", value, recipe["convert"][key])
    for key in (*DESIGN, "layers") if stored["convert"]["keep_layers"] else ():
        require_unchanged(f"model.{key}", stored["model"][key], recipe["model"][key])


def _before_decay(experiment: Experiment, checkpoint: Checkpoint, run: Run | None) -> Checkpoint:
    """The checkpoint from which to extend a run with a cooldown: the last before its decay.

    It also sets the experiment's warm-up to the steps that the run had.
    """
    header, steps = checkpoint.header, experiment.steps
    start = schedule.step_to_extend_from(header, checkpoint.step, steps)
    if start is not None and experiment.optimization.cooldown and run:
        # A short extension has no such checkpoint of its own, but began from one.
        files = run.numbered(start), Path(header["record"].get("resumed_from") or "")
        kept = (Checkpoint(file) for file in files if file.is_file())
        checkpoint = next((each for each in kept if each.step == start), checkpoint)
    new = experiment.optimization
    warmup = schedule.warmup_on_resuming(new, header, checkpoint.step, steps)
    if warmup is not None and warmup != new.warmup_steps(steps):
        experiment.recipe["optimizer"]["warmup"] = float(warmup)
        experiment.optimization = replace(new, warmup=warmup)
    return checkpoint


def changes(header: Recipe, step: int, experiment: Experiment) -> identity.Differences:
    """The changes on resuming, less any that would not have altered the steps taken so far."""
    if header["record"] is None:  # whose callbacks nothing recorded
        return {"the trainer": ("another", "zoo fit's")}
    changed = identity.differences(header["record"], experiment.facts)
    (old, planned), new = schedule.stored_schedule(header), experiment.optimization
    both = (
        schedule.shared_steps(old, header["architecture"], planned),
        schedule.shared_steps(new, header["architecture"], experiment.steps),
    )
    if all(step <= (n or -1) for n in both) and old.warmup == new.warmup_steps(experiment.steps):
        return {
            k: v for k, v in changed.items() if k not in ("trainer.max_steps", "optimizer.warmup")
        }
    return changed


def jump_in_rate(checkpoint: Checkpoint, experiment: Experiment) -> str | None:
    """A warning, if making the run longer raises a learning rate that had been decaying."""
    old, planned = schedule.stored_schedule(checkpoint.header)
    before = old.lr_at(checkpoint.step - 1, planned)
    after = experiment.optimization.lr_at(checkpoint.step, experiment.steps)
    if experiment.steps <= planned or checkpoint.step <= old.warmup or after <= before:
        return None
    return (
        f"The learning rate jumps from {before:.2g} to {after:.2g}. Only a run that had "
        "--config wsd from its start can be extended without that."
    )


def _is_newest(checkpoint: Checkpoint, run: Run) -> bool:
    if run.last.exists():
        return checkpoint.step >= Checkpoint(run.last).step
    numbered = (re.fullmatch(r"step-(\d+)", file.stem) for file in run.checkpoints.glob("*.ckpt"))
    newest = max((int(match[1]) for match in numbered if match), default=0)
    return checkpoint.step >= newest and (run.record() or {})["status"] != "finished"


def own_run(experiment: Experiment, scoring: bool = False) -> Run | None:
    """For `--ckpt_path last`: the newest run of this name that has this experiment's identity."""
    doubtful = None
    for run in Run.existing(experiment.root, experiment.name):
        if (record := run.record()) is None:
            continue
        changed = identity.differences(record, experiment.facts)
        same_settings = not _changed_settings(record, experiment)
        for key, (old, _) in list(changed.items()):
            unrecorded = same_settings and str(old).startswith(UNKNOWN)
            if unrecorded or (scoring and key in identity.ALL_CODE):
                del changed[key]
        finished = record["status"] == "finished"
        # Without last.ckpt it would start over, which must erase nothing of worth.
        nothing_to_lose = not finished and not any(run.checkpoints.glob("*.ckpt"))
        if not changed and (run.last.exists() or nothing_to_lose):
            return run
        unintended = same_settings and not finished  # its text, weights or code have changed
        if run.last.exists() and (unintended or list(changed) == ["trainer.max_steps"]):
            doubtful = doubtful or (run, changed)
    if doubtful:
        run, changed = doubtful
        raise ZooError(
            f"{run.logs} is this run, except that {identity.describe(changed)}. To continue it, "
            f"pass --ckpt_path {run.last}. To start another run, give another name."
        )
    return None


def defaults_to_keep(experiment: Experiment) -> Recipe:
    """For `--ckpt_path last`: an overlay of the defaults that have changed since the run began."""
    for run in Run.existing(experiment.root, experiment.name):
        if (record := run.record()) is None:
            continue
        changed = _changed_settings(record, experiment)
        if changed <= {"data.split_rules", *record["predates"]}:
            overlay = {k: v for k, v in recipes.leaves(record["recipe"]) if k in changed}
            as_then = Experiment(recipes.merge([experiment.recipe, overlay]))
            same_text = as_then.fingerprint == record["data"]["fingerprint"]
            return overlay if same_text or record["status"] != "finished" else {}
    return {}


def _changed_settings(record: Recipe, experiment: Experiment) -> set[str]:
    """Those that differ in the recipes themselves, whatever their paths now hold."""
    old, new = identity.settings(record["recipe"]), identity.settings(experiment.recipe)
    return set(identity.between(old, new))


def initial_weights(checkpoint: Checkpoint) -> str | None:
    """The digest of the weights that its run began with. Their file may be gone by now."""
    if record := checkpoint.header["record"]:
        return record["initial_weights"]
    source = checkpoint.header["recipe"]["model"]["init_from"]
    return source and f"{UNKNOWN} ({source})"


def earlier_choice(checkpoint: Checkpoint | None, recipe: Recipe, fact: str, *settings: str) -> Any:
    """A fact of the resumed run's record, unless its settings or the kind of device changed."""
    if checkpoint is None or (record := checkpoint.header["record"]) is None:
        return None
    old, new = dict(recipes.leaves(record["recipe"])), dict(recipes.leaves(recipe))
    device = machine.device_type(recipe["trainer"]["accelerator"])
    same = record["device_type"] == device and all(old[key] == new[key] for key in settings)
    return record[fact] if same else None
