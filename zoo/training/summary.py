"""A run's record in brief: for the console, and as a row of TensorBoard's HParams tab."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.storage.records import kernel_names
from zoo.training import recipes

_COLUMNS = {
    "lr": "optimizer.lr",
    "run.name": "name",
    "run.seed": "seed_everything",
    "training.steps": "trainer.max_steps",
    "training.optimizer": "optimizer.name",
    "training.batch_size": "data.batch_size",
    "training.seq_len": "data.seq_len",
}
_SIZES = "d_model", "n_layers", "n_heads", "head_dim", "ffn_dim"


def describe(record: Mapping[str, Any], logs: Path) -> str:
    cost, recipe, architecture = record["cost"], record["recipe"], record["architecture"]
    tables = f" and {cost['table_parameters']:,} in tables" if cost["table_parameters"] else ""
    tokens = (
        recipe["trainer"]["max_steps"] * recipe["data"]["batch_size"] * recipe["data"]["seq_len"]
    )
    passes = tokens / record["data"]["splits"]["train"]["tokens"]
    cache = f"{_cache_bytes(record):,.0f} bytes of cache per token"
    lines = [
        f"{record['label']}: {cost['parameters']:,} parameters{tables}, ffn_dim "
        f"{architecture['ffn_dim']}, {cache if record['decodes'] else 'no working cache'}",
        f"  data     {tokens:,} tokens, {passes:.2f} passes over the training text",
        f"  device   {record['devices']} × {record['device']}, {record['precision']}"
        + (", compiled" if record["compiled"] else ""),
    ]
    share, plan = recipe["data"]["batch_size"] // record["devices"], record["plan"]
    if plan["rows"] < share:
        lines.append(f"  memory   {plan['rows']} of a device's {share} sequences at a time")
    for kind, choice in record["kernels"].items():
        others = "; ".join(f"not {name}: {why}" for name, why in choice["passed_over"].items())
        layers = {"full": "", "routed": " for routed layers"}.get(kind, f" for {kind}")
        lines.append(f"  kernel   {choice['name']}{layers}" + (others and f" ({others})"))
    resumed = f", from step {record['step']}" if record["step"] else ""
    return "\n".join([*lines, f"  run      {logs}{resumed}"])


def columns(record: Mapping[str, Any]) -> dict[str, Any]:
    """The same for every variant. TensorBoard opens with the first five in the alphabet."""
    settings = dict(recipes.leaves(record["recipe"])) | {"name": record["name"]}
    return {
        "attention": record["label"],
        "kernel": kernel_names(record),
        "parameters": record["cost"]["parameters"],
        "cache_bytes_per_token": _cache_bytes(record),
        **{f"shape.{key}": record["architecture"][key] for key in _SIZES},
        **{column: settings[key] for column, key in _COLUMNS.items()},
        "training.precision": record["precision"],
    }


def _cache_bytes(record: Mapping[str, Any]) -> float:
    return record["cost"]["sequence_cache_bytes"] / record["recipe"]["data"]["seq_len"]
