"""The rules of resuming: what a checkpoint may set, and which run goes on from where."""

import re
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Any

from zoo.data.prepare import cache_folder, setting_for
from zoo.data.tokenizer import STATE_SUFFIX, restore_tokenizer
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

_PATHS = "data.path", "data.val", "data.test", "data.tokenizer", "data.cache_dir", "model.teacher"


def stored_layer(checkpoint: Checkpoint, scoring: bool) -> tuple[Recipe, list[str]]:
    """The checkpoint's recipe as a layer, and the settings left out because they name code."""
    layer, left_out = {}, []
    started_in = Path(checkpoint.header["directory"])
    for key, value in recipes.leaves(checkpoint.header["recipe"]):
        if key in ("ckpt_path", "trainer.default_root_dir"):
            continue
        if key.startswith("trainer.") and not _inert(key, value):
            left_out.append(key)
        else:
            layer[key] = recipes.literal(anchored(value, started_in) if key in _PATHS else value)
    header, named = checkpoint.header, layer.get("data.tokenizer", "")
    if named.endswith(STATE_SUFFIX) and not Path(named).exists():  # it was in a cache
        setting = setting_for(restore_tokenizer(header["tokenizer"]), cache_folder())
        layer["data.tokenizer"] = recipes.literal(setting)
    if scoring:  # or some sizes would follow seq_len
        design = {
            key: header["architecture"][key] for key in ("attention_args", "routing", "layers")
        }
        layer |= recipes.leaves(recipes.literal({"model": design}))
    if run := run_around(checkpoint):
        layer["trainer.default_root_dir"] = recipes.literal(str(run.root))
    return layer, left_out


def _inert(key: str, value: Any) -> bool:
    """Whether the parser cannot take a trainer's value for an import path or a file of them."""
    if isinstance(value, list):
        return all(type(each) is int for each in value)
    if isinstance(value, str):
        plain = {
            "trainer.accelerator": "auto|cpu|gpu|cuda",
            "trainer.strategy": r"auto|fsdp2?|ddp\w*",
            "trainer.gradient_clip_algorithm": "norm|value",
        }
        typed = key in (
            "trainer.precision",
            "trainer.devices",
            "trainer.max_time",
            "trainer.val_check_interval",
        )
        return typed or (key in plain and bool(re.fullmatch(plain[key], value)))
    return not isinstance(value, dict)


def anchored(value: Any, folder: Path) -> Any:
    """Paths that were relative to where the run started, made to work from here."""
    if isinstance(value, dict):
        return {key: anchored(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [anchored(each, folder) for each in value]
    if isinstance(value, str) and value not in ("stdlib", "bytes") and not _found(value, Path()):
        return str(folder / value) if _found(value, folder) else value
    return value


def _found(path: str, folder: Path) -> bool:
    return (folder / path).exists() or bool(glob(path, root_dir=folder, recursive=True))  # noqa: PTH207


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
        same = source and experiment.initial_weights == initial_weights(checkpoint)
        require_unchanged(
            "model.init_from", source if same else stored["model"]["init_from"], source
        )
    if checkpoint.header["order"]["seed"] != stored["seed_everything"]:
        raise ZooError(
            f"{checkpoint.path} has one seed for its weights and another for its data, and zoo fit "
            "has one for both. Resume it in your own Trainer."
        )
    run = run_around(checkpoint)
    checkpoint, planned = _before_decay(experiment, checkpoint, run), stored["trainer"]["max_steps"]
    if run is None or (run.root.resolve(), run.name) != (root.resolve(), name):
        return checkpoint, None
    status = (run.record() or {})["status"]
    extends = steps > planned and (checkpoint.step == planned or status == "finished")
    # A failure stays on record, or its arm would be judged by the seeds that survived.
    experiment.initial_weights = initial_weights(checkpoint)
    retried = status == "failed" and changes(checkpoint.header, checkpoint.step, experiment)
    return checkpoint, run if _is_newest(checkpoint, run) and not (extends or retried) else None


def _require_same_conversion(stored: Recipe, recipe: Recipe) -> None:
    """It is over, and only the checkpoint says which layers it kept."""
    for key, value in stored["convert"].items():
        require_unchanged(f"convert.{key}", value, recipe["convert"][key])
    for key in (*DESIGN, "layers") if stored["convert"]["keep_layers"] else ():
        require_unchanged(f"model.{key}", stored["model"][key], recipe["model"][key])


def _before_decay(experiment: Experiment, checkpoint: Checkpoint, run: Run | None) -> Checkpoint:
    """Where a run with a cooldown goes on from. The experiment takes over its warm-up."""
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
    """What sets a resumed run apart from one that had its present identity throughout."""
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
    """What a longer run does to a rate that has been decaying."""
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
        as_typed = not _retyped(record, experiment)
        for key, (old, _) in list(changed.items()):
            if (as_typed and str(old).startswith(UNKNOWN)) or (
                scoring and key in identity.ALL_CODE
            ):
                del changed[key]
        finished = record["status"] == "finished"
        # Without last.ckpt it would start over, which must erase nothing of worth.
        if not changed and (
            run.last.exists() or not (finished or any(run.checkpoints.glob("*.ckpt")))
        ):
            return run
        unintended = as_typed and not finished
        if run.last.exists() and (unintended or list(changed) == ["trainer.max_steps"]):
            doubtful = doubtful or (run, changed)
    if doubtful:
        run, changed = doubtful
        raise ZooError(
            f"{run.logs} is this run, except that {identity.describe(changed)}. To continue it, "
            f"pass --ckpt_path {run.last}. To start another run, give another name."
        )
    return None


def rules_layer(experiment: Experiment) -> Recipe:
    """For `--ckpt_path last`: a run keeps how its text was split, and the defaults of its day."""
    for run in Run.existing(experiment.root, experiment.name):
        if (record := run.record()) is None:
            continue
        if (retyped := _retyped(record, experiment)) <= {"data.split_rules", *record["predates"]}:
            layer = {k: v for k, v in recipes.leaves(record["recipe"]) if k in retyped}
            as_then = Experiment(recipes.layer([experiment.recipe, layer]))
            same_text = as_then.fingerprint == record["data"]["fingerprint"]
            return layer if same_text or record["status"] != "finished" else {}
    return {}


def _retyped(record: Recipe, experiment: Experiment) -> set[str]:
    """The settings that differ in the recipes themselves."""
    return set(identity.between(*map(identity.settings, (record["recipe"], experiment.recipe))))


def initial_weights(checkpoint: Checkpoint) -> str | None:
    """Those that its run began with, which may be gone by now."""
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
