"""Turn a checkpoint of format 1, which only `zoo fit` could resume, into one of Lightning's.

    zoo          format, architecture, routed, tokenizer, recipe, record, train_loss, loss_scaler,
                 callbacks, and for a sharded run `shards`
    global_step  optimiser steps taken, which were also the batches
    state_dict   "model.NAME" -> weight
    optimizer    "model.NAME/STATE" -> tensor

A sharded run's files had the same two sections of tensors, with each rank's rows.
"""

from collections import defaultdict
from typing import Any

from zoo.model.optimizers import Optimization
from zoo.model.weights import Rows


def header(old: dict[str, Any]) -> dict[str, Any]:
    recipe, record = old["recipe"], old["record"]
    steps = recipe["trainer"]["max_steps"]
    return {
        key: old[key] for key in ("architecture", "routed", "tokenizer", "recipe", "record")
    } | {
        "format": 2,
        "directory": record["directory"],
        "prepared": record["data"]["prepared"],
        "order": {
            "fingerprint": record["data"]["fingerprint"],
            "seed": recipe["seed_everything"],
            "seq_len": recipe["data"]["seq_len"],
            "batch_size": recipe["data"]["batch_size"],
        },
        "warmup_steps": Optimization(warmup=recipe["optimizer"]["warmup"]).warmup_steps(steps),
        "train_loss": [old["train_loss"][key].sum().item() for key in ("nats", "tokens")],
    }


def contents(old: dict[str, Any], ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """All but the header."""

    def tensors(section: str) -> dict[str, Any]:
        names = ranks[0][section] if ranks else []
        return old[section] | {n: Rows([rank[section][n] for rank in ranks]) for n in names}

    new = {key: value for key, value in old.items() if key != "optimizer"} | {
        "pytorch-lightning_version": "2.6.6",
        "epoch": 0,
        "state_dict": tensors("state_dict"),
        "hyper_parameters": {"seed": old["zoo"]["recipe"]["seed_everything"]},
        "loops": _loops(old["global_step"]),
    }
    if "optimizer" not in old:
        return new
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in tensors("optimizer").items():
        weight, _, key = name.removeprefix("model.").rpartition("/")
        state[weight][key] = value
    group = {"params": list(state), "param_names": list(state)}
    scaler = old["zoo"]["loss_scaler"]
    return new | {
        "optimizer_states": [{"state": dict(state), "param_groups": [group]}],
        "lr_schedulers": [{}],
        "callbacks": old["zoo"]["callbacks"],
        **({"MixedPrecision": scaler} if scaler else {}),
    }


def _loops(step: int) -> dict[str, Any]:
    """Lightning's account of that many batches, at the start of an epoch."""

    def progress(*stages: str) -> dict[str, Any]:
        return {"total": dict.fromkeys(stages, step), "current": dict.fromkeys(stages, 0)}

    batches = progress("ready", "started", "processed", "completed") | {"is_last_batch": False}
    optimizer = {
        "step": progress("ready", "completed"),
        "zero_grad": progress("ready", "started", "completed"),
    }
    fit_loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": batches,
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
    }
    return {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}
