"""Fill in the settings and facts that are newer than a stored run.

Every new setting gets an entry here, which a test enforces. Its value is what the zoo did before
the setting existed, which need not be the setting's default.
"""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

AS_RELEASED, UNKNOWN = "as released", "unknown"
_RELEASED_SOURCE = "d5f19a820be57121"  # what 0.2.0 recorded for its own variants
_RELEASED_VARIANTS = "eg_mla", "grouped", "gta", "latent", "mfa", "moba", "tpa"
BEFORE_IT_EXISTED: dict[str, Any] = {
    "convert.keep_layers": 0,
    "convert.rate": None,
    "convert.step_tokens": None,
    "convert.together": None,
    "convert.tokens": None,
    "data.split_rules": 1,
    "model.conv": None,
    "model.layers": None,
    "model.rope": True,
    "model.rope_scaling.attention_factor": None,
    "model.rope_scaling.beta_fast": 32.0,
    "model.rope_scaling.beta_slow": 1.0,
    "model.rope_scaling.mscale": 0.0,
    "model.rope_scaling.truncate": True,
    "model.rope_scaling.yarn": False,
    "model.routing.router": "moba",
    "model.routing.router_args": {},
    "model.routing.warmup": None,
    "model.sink": False,
    "model.teacher": None,
    "model.teacher_weight": 1.0,
    "model.trainable": None,
    "model.window": None,
    "optimizer.by_head": False,
    "optimizer.cooldown": None,
    "trainer.accumulate_grad_batches": 1,
    "trainer.check_val_every_n_epoch": None,
    "trainer.enable_model_summary": None,
    "trainer.fast_dev_run": False,
    "trainer.gradient_clip_algorithm": None,
    "trainer.limit_train_batches": None,
    "trainer.max_epochs": None,
    "trainer.min_epochs": None,
    "trainer.num_sanity_val_steps": None,
    "trainer.overfit_batches": 0.0,
}
# In a recipe's `model`, but no part of an architecture.
_HOW_IT_TRAINS = "trainable", "teacher", "teacher_weight"


def filled_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A setting is added only where its section is there, so routing that is off stays off."""
    filled: dict[str, Any] = {"convert": {}} | copy.deepcopy(dict(recipe))
    for name, value in BEFORE_IT_EXISTED.items():
        *parents, key = name.split(".")
        section: Any = filled
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.setdefault(key, copy.deepcopy(value))
    return filled


def filled_architecture(architecture: Mapping[str, Any]) -> dict[str, Any]:
    filled = filled_recipe({"model": architecture})["model"]
    return {key: value for key, value in filled.items() if key not in _HOW_IT_TRAINS}


def filled_record(record: Mapping[str, Any]) -> dict[str, Any]:
    if "code" not in record:
        source, weights = record.get("source"), record["recipe"]["model"]["init_from"]
        named = re.search(
            r'"class_path": "(?!lightning\.)', json.dumps(record["recipe"]["trainer"])
        )
        record = {
            **record,
            "code": AS_RELEASED,
            "trainer_code": UNKNOWN if named else AS_RELEASED,
            # Which of them it used was not recorded.
            "modules": {f"zoo.attention.{name}": AS_RELEASED for name in _RELEASED_VARIANTS},
            "source": AS_RELEASED if source == _RELEASED_SOURCE else f"{UNKNOWN} ({source})",
            "initial_weights": weights and f"{UNKNOWN} ({weights})",
        }
    # Settings whose default is not what the run did. `--ckpt_path last` keeps the run's value.
    predates = [] if "by_head" in record["recipe"]["optimizer"] else ["optimizer.by_head"]
    absent = {"plugin_files": {}, "decodes": True, "teacher": None, "predates": predates}
    return with_filled_settings({**absent, **record})


def with_filled_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """For anything that holds a `recipe` and the `architecture` that it gave."""
    recipe, architecture = record["recipe"], record["architecture"]
    if architecture["routing"] and not recipe["model"]["routing"]:
        # Null once meant the variant's default, and its block size followed from the length.
        routing = architecture["routing"] | {"block_size": None}
        recipe = recipe | {"model": recipe["model"] | {"routing": routing}}
    filled = {"recipe": filled_recipe(recipe), "architecture": filled_architecture(architecture)}
    # Without a plan, a device ran its whole share or the given micro-batch, and synced after each.
    plan = {"rows": recipe.get("data", {}).get("micro_batch_size"), "syncs_once": False}
    return {"plan": plan, **record, **filled}
