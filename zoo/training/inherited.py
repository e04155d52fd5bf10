"""The settings that a run inherits from its checkpoint, its starting weights or its teacher."""

import re
from pathlib import Path
from typing import Any

from zoo import interop
from zoo.data.prepare import cache_folder, setting_for
from zoo.data.tokenizer import STATE_SUFFIX, restore_tokenizer
from zoo.errors import ZooError
from zoo.lightning.teacher import read_teacher
from zoo.model import pattern
from zoo.registered import DESIGN, entries_of
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.saved import Saved
from zoo.training import recipes, scoring
from zoo.training.recipes import Recipe, anchored
from zoo.training.resuming import run_around

_PATHS = "data.path", "data.val", "data.test", "data.tokenizer", "data.cache_dir", "model.teacher"
# For each trainer setting that may be text, the values that cannot name code.
_SAFE_TEXT = {
    "trainer.accelerator": "auto|cpu|gpu|cuda",
    "trainer.strategy": r"auto|fsdp2?|ddp\w*",
    "trainer.gradient_clip_algorithm": "norm|value",
    "trainer.precision": ".*",
    "trainer.devices": ".*",
    "trainer.max_time": ".*",
    "trainer.val_check_interval": ".*",
}


def from_checkpoint(checkpoint: Checkpoint, for_scoring: bool) -> tuple[Recipe, list[str]]:
    """The checkpoint's recipe as an overlay, and the settings left out because they name code."""
    overlay, left_out = {}, []
    started_in = Path(checkpoint.header["directory"])
    for key, value in recipes.leaves(checkpoint.header["recipe"]):
        if key in ("ckpt_path", "trainer.default_root_dir"):
            continue
        if key.startswith("trainer.") and _may_name_code(key, value):
            left_out.append(key)
        else:
            overlay[key] = recipes.literal(anchored(value, started_in) if key in _PATHS else value)
    header, named = checkpoint.header, overlay.get("data.tokenizer", "")
    if named.endswith(STATE_SUFFIX) and not Path(named).exists():  # it was in a cache
        setting = setting_for(restore_tokenizer(header["tokenizer"]), cache_folder())
        overlay["data.tokenizer"] = recipes.literal(setting)
    if for_scoring:  # or sizes that default to a share of seq_len would change with it
        design = {
            key: header["architecture"][key] for key in ("attention_args", "routing", "layers")
        }
        overlay |= recipes.leaves(recipes.literal({"model": design}))
    if run := run_around(checkpoint):
        overlay["trainer.default_root_dir"] = recipes.literal(str(run.root))
    return overlay, left_out


def _may_name_code(key: str, value: Any) -> bool:
    """Whether the parser could take a trainer's value for an import path, or a file of them."""
    if isinstance(value, list):
        return any(type(each) is not int for each in value)
    if isinstance(value, str):
        return not (key in _SAFE_TEXT and re.fullmatch(_SAFE_TEXT[key], value))
    return isinstance(value, dict)


def from_stored_models(recipe: Recipe) -> list[Recipe]:
    """Overlays with the teacher's tokenizer and split, then `init_from`'s and its architecture."""
    overlays, data = [], recipe["data"]
    if source := recipe["model"]["teacher"]:
        overlays.append({"data": _text_settings(source, read_teacher(source), data)})
    if source := recipe["model"]["init_from"]:
        saved = interop.read(source)
        model = saved.as_it_ended.to_dict()
        overlays.append({"model": model, "data": _text_settings(source, saved, data)})
    return recipes.literal(overlays)


def changes_to_layers(recipe: Recipe, given: Recipe) -> Recipe:
    """An overlay that writes given settings into a stored model's `layers`, whose entries win."""
    source = recipe["model"]["init_from"]
    stored = interop.read(source).as_it_ended if source else None
    if stored is None or not stored.layers or given.keys() & {"attention", "layers"}:
        return {}
    changes = {}
    for key in given.keys() & {*DESIGN, *pattern.GEOMETRY}:
        value, typed = recipe["model"][key], given[key]  # the first has its `${...}` resolved
        changes[key] = {k: value[k] for k in typed} if isinstance(typed, dict) else value
    changed = stored.overridden(changes).to_dict()
    for key, value in changes.items():
        if all(_overrules(entry, key, value) for entry in entries_of(changed)):
            raise ZooError(
                f"model.{key} reaches no layer of {source}, whose model.layers each set their own. "
                "Give new model.layers."
            )
    model = {key: changed[key] for key in (*changes, "layers")}
    return recipes.literal({"model": model}) if changes else {}


def _overrules(entry: Recipe, key: str, value: Any) -> bool:
    own = entry.get(key, value)
    if isinstance(own, dict) and isinstance(value, dict):
        return any(own.get(name, each) != each for name, each in value.items())
    return own != value


def _text_settings(source: str, saved: Saved, data: Recipe) -> Recipe:
    settings = scoring.same_split(source, data)
    if (tokenizer := saved.tokenizer()) is not None:
        settings["tokenizer"] = setting_for(tokenizer, cache_folder(data["cache_dir"]))
    return settings
