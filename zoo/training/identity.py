"""A run's identity: everything that shaped its score, by content.

Sweeps, `--ckpt_path last`, resuming and the fairness check all go by it. A setting counts unless
it is listed here as harmless, so a new one can never be overlooked.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from zoo.storage.history import BEFORE_IT_EXISTED
from zoo.training import recipes

DATA, WEIGHTS = "data fingerprint", "the starting weights"
CODE, VARIANT, NAMED = "the shared code", "the variant's code", "the callbacks' code"
ALL_CODE = CODE, VARIANT, NAMED
UNREAD = "unread"  # in place of a digest that a dry run could not take
TEXT = tuple(
    f"data.{key}"
    for key in (
        *("path", "tokenizer", "text_field", "val", "test"),
        *("val_share", "test_share", "split_rules"),
    )
)
_HARMLESS = re.compile(
    r"name|ckpt_path|checkpoint\..*|model\.(compile|recompute)"
    r"|data\.(micro_batch_size|num_workers|cache_dir)"
    r"|trainer\.(accelerator|devices|num_nodes|default_root_dir|logger|profiler|max_time|enable_.*)"
    r"|trainer\.(benchmark|deterministic|detect_anomaly|inference_mode|num_sanity_val_steps)"
)
# These say only when things are looked at, unless a callback acts on what it sees.
FOR_CALLBACKS = "val_check_interval", "log_every_n_steps", "min_steps", "limit_train_batches"
_ONLY_WATCH = re.compile(
    r"lightning\.pytorch\.callbacks\.(\w*Checkpoint|\w*Monitor|\w*ProgressBar|\w*Summary|Timer)"
)

Differences = dict[str, tuple[Any, Any]]  # the old and the new value of each key


def settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Those that can change a run's results, with paths as they were spelt."""
    found = {key: value for key, value in recipes.leaves(recipe) if not _HARMLESS.fullmatch(key)}
    if isinstance(found.get("trainer.strategy"), str):
        del found["trainer.strategy"]  # a class's arguments, though, may compress the gradients
    if found.get("optimizer.name") == "adamw":
        found.pop("optimizer.by_head", None)
    given = found.pop("trainer.callbacks", None) or []
    callbacks = given if isinstance(given, list) else [given]
    if acting := [each for each in callbacks if not _ONLY_WATCH.fullmatch(each["class_path"])]:
        return found | {"trainer.callbacks": acting}
    return {k: v for k, v in found.items() if k.removeprefix("trainer.") not in FOR_CALLBACKS}


def of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's record, or of `Experiment.facts`."""
    by_path = *TEXT, "model.init_from"
    return {k: v for k, v in settings(record["recipe"]).items() if k not in by_path} | {
        DATA: record["data"]["fingerprint"],
        WEIGHTS: record["initial_weights"],
        "model.teacher": record["teacher"],
        CODE: record["code"],
        VARIANT: record["source"],
        NAMED: record["trainer_code"],
    }


def of_teacher(weights: str, architecture: Mapping[str, Any], source: str) -> str:
    """A digest of its weights, design and code. Settings that a release adds do not change it."""
    design = {
        key: value
        for key, value in recipes.leaves({"model": dict(architecture)})
        if value != BEFORE_IT_EXISTED.get(key, ...)
    }
    content = json.dumps([weights, design, source], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def differences(record: Mapping[str, Any], wanted: Mapping[str, Any]) -> Differences:
    """What a recorded run had, and what is wanted now, wherever the two differ."""
    changed = between(of(record), of(wanted))
    if wanted["recipe"]["trainer"]["precision"] == record["precision"]:  # the machine had chosen it
        changed.pop("trainer.precision", None)
    return changed


def between(old: Mapping[str, Any], new: Mapping[str, Any]) -> Differences:
    return {k: (old.get(k), new.get(k)) for k in {**new, **old} if old.get(k) != new.get(k)}


def describe(changed: Differences) -> str:
    def shown(value: Any) -> str:
        return "none" if value is None else str(value)

    return "; ".join(f"{k} is {shown(new)}, not {shown(old)}" for k, (old, new) in changed.items())
