"""Which runs may be ranked together: those whose identity is the same, but for the design."""

from collections.abc import Collection, Mapping
from typing import Any

from zoo import registered
from zoo.studies.judging.results import RecordedRun
from zoo.training import identity
from zoo.training.identity import TEXT

DESIGN = tuple(f"model.{key}" for key in (*registered.DESIGN, "layers"))
_FREE = *DESIGN, identity.VARIANT, "convert", "model.kernel", "seed_everything"
_LENGTH = "trainer.max_steps", "data.batch_size", "data.seq_len"
_DERIVED = {"model.head_dim": ("model.d_model", "model.n_heads"), "model.vocab_size": TEXT}


def held_equal(run: RecordedRun, axes: Collection[str] = ()) -> dict[str, Any]:
    """All that shaped a run's score, but for its attention, kernel, seed and the given axes."""
    record, free = run.record, [*_FREE, *axes]
    shaped = identity.of(record) | {"trainer.precision": record["precision"]}
    for key, sources in _DERIVED.items():
        if shaped[key] is None and not any(within(source, axes) for source in sources):
            shaped[key] = run.facts[key]
    if within("model.init_from", axes):
        free.append(identity.WEIGHTS)
    if within("trainer.callbacks", axes):
        free += [identity.NAMED, *(f"trainer.{key}" for key in identity.FOR_CALLBACKS)]
    held = {k: v for k, v in shaped.items() if v is not None and not within(k, free)}
    if any(within(key, axes) for key in TEXT):
        del held[identity.DATA]
        held |= _scored_text(run, axes)
    if any(within(key, axes) for key in _LENGTH):
        planned = shaped["trainer.max_steps"] * run.tokens_per_step
        held["share of training done"] = run.facts["tokens"] / planned if planned else 1.0
    else:
        held["tokens seen"] = run.facts["tokens"]
    changes = [c for c in record["changes"] if not within(c["setting"], (*TEXT, "model.kernel"))]
    if changes:
        held["changed on resuming"] = "; ".join(
            f"{c['setting']} from {c['from']} at step {c['step']}" for c in changes
        )
    return held


def unequal_settings(
    recipe: Mapping[str, Any], other: Mapping[str, Any], axes: Collection[str]
) -> identity.Differences:
    """Those that are sure to keep two runs apart. Two spellings of a path or size may be equal."""
    free = [*_FREE, *axes, *TEXT, "model.init_from", "model.teacher", "trainer.precision"]
    if within("trainer.callbacks", axes):
        free += [f"trainer.{key}" for key in identity.FOR_CALLBACKS]
    changed = identity.between(identity.settings(other), identity.settings(recipe))
    free += [key for key in _DERIVED if None in changed.get(key, ())]
    return {key: pair for key, pair in changed.items() if not within(key, free)}


def _scored_text(run: RecordedRun, axes: Collection[str]) -> dict[str, Any]:
    """Arms may train on different text, but scores on different text say nothing."""
    if within("data.tokenizer", axes):  # the tokens then differ, so the sources must not
        return {key: run.facts[key] for key in TEXT if key != "data.tokenizer"}
    data = run.record["data"]
    return {"the held-out text": data.get("held_out") or data["fingerprint"]}


def clash(run: RecordedRun, other: RecordedRun) -> str:
    """Why two variants cannot be ranked together, if a file that both use was edited."""
    ours, theirs = run.record["modules"], other.record["modules"]
    edited = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    differ = run.variants != other.variants
    return f"{edited[0]} changed between the runs" if edited and differ else ""


def within(key: str, sections: Collection[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def describe(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Each setting that differs, with both values."""
    return identity.describe(identity.between(theirs, ours))
