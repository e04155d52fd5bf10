"""Which runs may be ranked together: those whose conditions are the same."""

from collections.abc import Collection, Mapping
from typing import Any

from zoo.studies.results import Result
from zoo.training import recipes

DESIGN = "model.attention", "model.attention_args", "model.routing", "model.output_gate"
_FREE = *DESIGN, "model.kernel", "seed_everything"
# The fingerprint covers these, and is the same wherever the text lies.
_TEXT = tuple(
    f"data.{key}"
    for key in ("path", "tokenizer", "text_field", "val", "test", "val_share", "test_share")
)
_LENGTH = "trainer.max_steps", "data.batch_size", "data.seq_len"
_DERIVED = {"model.head_dim": ("model.d_model", "model.n_heads"), "model.vocab_size": _TEXT}


def conditions(run: Result, axes: Collection[str] = ()) -> dict[str, Any]:
    """All that shaped a run's score, but for its attention, kernel, seed and the given axes."""
    record, free = run.record, (*_FREE, *axes)
    settings = recipes.decisive(record["recipe"]) | {"trainer.precision": record["precision"]}
    for key, sources in _DERIVED.items():
        if settings[key] is None and not any(within(source, axes) for source in sources):
            settings[key] = run.facts[key]
    held = {k: v for k, v in settings.items() if v is not None and not within(k, (*free, *_TEXT))}
    if not any(within(key, axes) for key in _TEXT):
        held["data fingerprint"] = record["data"]["fingerprint"]
    if any(within(key, axes) for key in _LENGTH):
        planned = settings["trainer.max_steps"] * run.tokens_per_step
        held["share of training done"] = run.facts["tokens"] / planned
    else:
        held["tokens seen"] = run.facts["tokens"]
    changes = [c for c in record["changes"] if not within(c["setting"], (*_TEXT, "model.kernel"))]
    if changes:
        held["changed on resuming"] = "; ".join(
            f"{c['setting']} from {c['from']} at step {c['step']}" for c in changes
        )
    return held


def within(key: str, sections: Collection[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def describe(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Each condition that differs, with both values."""
    keys = (key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key))
    return "; ".join(f"{k} is {ours.get(k, 'none')}, not {theirs.get(k, 'none')}" for k in keys)
