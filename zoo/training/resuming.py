"""The rules of resuming: what a checkpoint may set, what may change, and which run goes on."""

import re
from glob import glob
from pathlib import Path
from typing import Any

from zoo.data.prepare import cache_folder, setting_for
from zoo.data.tokenizer import STATE_SUFFIX, restore_tokenizer
from zoo.errors import ZooError
from zoo.training import recipes
from zoo.training.checkpoints import Checkpoint
from zoo.training.recipes import Recipe, differences
from zoo.training.runs import Run

_FIXED = "seed_everything", "data.seq_len", "data.batch_size", "optimizer.name", "model.init_from"
_PATHS = "data.path", "data.val", "data.test", "data.tokenizer", "data.cache_dir"


def stored_layer(checkpoint: Checkpoint, scoring: bool) -> tuple[Recipe, list[str]]:
    """The checkpoint's recipe as a layer, and the settings left out because they name code."""
    layer, left_out = {}, []
    started_in = Path(checkpoint.header["record"]["directory"])
    for key, value in recipes.leaves(checkpoint.header["recipe"]):
        if key in ("ckpt_path", "trainer.default_root_dir"):
            continue
        if key.startswith("trainer.") and not _inert(key, value):
            left_out.append(key)
        else:
            layer[key] = recipes.literal(_anchored(value, started_in) if key in _PATHS else value)
    header, named = checkpoint.header, layer.get("data.tokenizer", "")
    if named.endswith(STATE_SUFFIX) and not Path(named).exists():  # it was in a cache
        setting = setting_for(restore_tokenizer(header["tokenizer"]), cache_folder())
        layer["data.tokenizer"] = recipes.literal(setting)
    if scoring and (routing := header["architecture"]["routing"]):
        layer["model.routing.block_size"] = routing["block_size"]  # or it would follow seq_len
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
        }
        typed = key in (
            "trainer.precision",
            "trainer.devices",
            "trainer.max_time",
            "trainer.val_check_interval",
        )
        return typed or (key in plain and bool(re.fullmatch(plain[key], value)))
    return not isinstance(value, dict)


def _anchored(value: Any, folder: Path) -> Any:
    """Paths that were relative to where the run started, made to work from here."""
    if isinstance(value, dict):
        return {key: _anchored(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [_anchored(each, folder) for each in value]
    if isinstance(value, str) and value not in ("stdlib", "bytes") and not _found(value, Path()):
        return str(folder / value) if _found(value, folder) else value
    return value


def _found(path: str, folder: Path) -> bool:
    return (folder / path).exists() or bool(glob(path, root_dir=folder, recursive=True))  # noqa: PTH207


def run_around(checkpoint: Checkpoint) -> Run | None:
    """The run whose folder the checkpoint still lies in."""
    record, folder = checkpoint.header["record"], checkpoint.path.absolute().parent
    depth = len(Path(record["name"]).parts) + 1
    if depth >= len(folder.parents):
        return None
    root = folder.parents[depth]
    root = root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root
    run = Run(root, record["name"], record["version"])
    ours = run.checkpoints.absolute() == folder and (run.record() or {}).get("id") == record["id"]
    return run if ours else None


def run_to_continue(checkpoint: Checkpoint, root: Path, name: str) -> Run | None:
    """The checkpoint's own run, if it is that run's newest and the recipe still points there."""
    run = run_around(checkpoint)
    if run is None or (run.root.resolve(), run.name) != (root.resolve(), name):
        return None
    numbered = (re.fullmatch(r"step-(\d+)", file.stem) for file in run.checkpoints.glob("*.ckpt"))
    steps = [int(match[1]) for match in numbered if match]
    if run.last.exists():
        steps.append(Checkpoint(run.last).step)
    return run if checkpoint.step >= max(steps, default=0) else None


def own_run(recipe: Recipe, root: Path, name: str) -> Run | None:
    """For `--ckpt_path last`: the newest run of this name that was given this very recipe."""
    other_length = None
    for run in Run.existing(root, name):
        if record := run.record():
            changed = differences(record["recipe"], recipe)
            # Without last.ckpt it would start over, which must erase nothing of worth.
            spent = record["status"] == "finished" or any(run.checkpoints.glob("*.ckpt"))
            if not changed and (run.last.exists() or not spent):
                return run
            if list(changed) == ["trainer.max_steps"] and run.last.exists():
                other_length = other_length or run
    if other_length:
        raise ZooError(
            f"{other_length.logs} differs from this recipe only in trainer.max_steps. To continue "
            f"it, pass --ckpt_path {other_length.last}. To start another run, give another name."
        )
    return None


def earlier_choice(
    checkpoint: Checkpoint | None, recipe: Recipe, device: str, fact: str, *settings: str
) -> Any:
    """A fact of the resumed run's record, unless its settings or the kind of device changed."""
    if checkpoint is None:
        return None
    record = checkpoint.header["record"]
    old, new = dict(recipes.leaves(record["recipe"])), dict(recipes.leaves(recipe))
    same = record["device_type"] == device and all(old[key] == new[key] for key in settings)
    return record[fact] if same else None


def require_resumable(checkpoint: Checkpoint, recipe: Recipe, fingerprint: str) -> None:
    changed = differences(checkpoint.header["recipe"], recipe)
    for key in changed.keys() & _FIXED:
        old, new = changed[key]
        raise ZooError(
            f"{key} is {old} in {checkpoint.path}, and cannot become {new} in the same run. "
            "To start a new run from its weights, set model.init_from."
        )
    if fingerprint != checkpoint.header["record"]["data"]["fingerprint"]:
        raise ZooError(
            f"data: the tokens differ from those that {checkpoint.path} was trained on. "
            "To start a new run from its weights, set model.init_from."
        )
    if recipe["trainer"]["max_steps"] > checkpoint.step and "optimizer" not in checkpoint.contents:
        raise ZooError(f"{checkpoint.path} holds only weights. Use it as model.init_from.")
    if recipe["trainer"]["max_steps"] < checkpoint.step:
        raise ZooError(
            f"trainer.max_steps is below {checkpoint.step}, the step of {checkpoint.path}."
        )
