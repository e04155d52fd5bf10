"""`zoo.convert`: a trained model with another design, and what the change cost."""

import logging
import os
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from zoo import interop
from zoo.data.datamodule import TextData
from zoo.errors import ZooError
from zoo.interop.folders import require_new
from zoo.interop.scoring import score_batches
from zoo.model import Transformer
from zoo.model.checking import soundness
from zoo.model.measuring.cost import measure
from zoo.training import converted, recipes, resolving, scoring
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe
from zoo.training.settings import recipe_parser

_LONGEST, _SCORED = 1024, 32_768  # default tokens, in a sequence and in all that is scored
_FOR_TRAINING = "optimizer.", "checkpoint.", "trainer.", "model.trainable", "model.teacher"
_USED = "trainer.accelerator", "trainer.precision"


class Measured(NamedTuple):
    """A model on the held-out text.

    Attributes:
        label: Its design, in words.
        loss: In nats for each token.
        cache_bytes: For each token of a whole sequence, in bf16. None if it cannot decode.
        attended_share: What its queries read, of all causal pairs.
    """

    label: str
    loss: float
    cache_bytes: float | None
    attended_share: float


class Report(NamedTuple):
    """What a conversion did.

    Attributes:
        before: The original.
        after: The new model.
        tokens: How many were scored.
        harm: With `convert.keep_layers`, each layer's KL divergence when it alone is replaced.
    """

    before: Measured
    after: Measured
    tokens: int
    harm: dict[int, float]


def convert(
    source: str | PathLike[str],
    folder: str | PathLike[str],
    *overlays: str | PathLike[str] | Mapping[str, Any],
) -> Report:
    """Convert as `zoo convert` does.

    Args:
        source: Anything that `zoo.load` reads.
        folder: A new or empty one, for the new model.
        overlays: Recipes and settings, as `zoo.fit` takes them: the design, the data and `convert`.
    """
    return convert_with(source, folder, recipe_parser().overlays(overlays))


def convert_with(
    source: str | PathLike[str],
    folder: str | PathLike[str],
    overlays: Sequence[Recipe],
    flags: Sequence[str] = (),
) -> Report:
    experiment, out = _experiment(os.fspath(source), overlays, flags), Path(folder).expanduser()
    _require_writable(out)
    experiment.require_sparse()
    experiment.require_no_gpu_overlooked()
    experiment.data.require_held_out("val")
    scoring.require_unseen_at_the_start(experiment)
    old, (new, harm) = converted.carry_out(experiment)
    converted.write(new, experiment, out)
    (before, tokens), (after, _) = (_measured(model, experiment.data) for model in (old, new))
    return Report(before, after, tokens, harm)


def _experiment(source: str, overlays: Sequence[Recipe], flags: Sequence[str]) -> Experiment:
    given = dict(recipes.leaves(recipes.merge(overlays)))
    if given.get("ckpt_path") or given.get("model.init_from", source) != source:
        raise ZooError(
            f"zoo convert starts from {source}. Leave out ckpt_path and model.init_from."
        )
    if given.get("convert.tokens", 0) is None:
        raise ZooError("convert.tokens must be a number. 0 fits nothing.")
    if idle := [key for key in given if key.startswith(_FOR_TRAINING) and key not in _USED]:
        logging.getLogger("zoo").warning(f"Only zoo fit uses {', '.join(idle)}.")
    stored = interop.read(source)
    data = {"seq_len": min(stored.seq_len, _LONGEST), "mask_documents": stored.mask_documents}
    defaults = recipes.load(f"{recipes.BUNDLED}convert") | {"data": data | {"eval_tokens": _SCORED}}
    start = {"model.init_from": recipes.literal(source)}
    resolved = resolving.resolve("convert", [defaults, *overlays, start], flags)
    experiment = Experiment(resolved.recipe)
    if not experiment.converts:
        raise ZooError(f"{source} has this design already. Name another, as in --config mla.")
    return experiment


def _require_writable(folder: Path) -> None:
    """Now, and not after the work."""
    require_new(folder)
    home = next(parent for parent in folder.resolve().parents if parent.exists())
    if not (home.is_dir() and os.access(home, os.W_OK | os.X_OK)):
        raise ZooError(f"Cannot write {folder}: {home} is not a folder that you can write in.")


def _measured(model: Transformer, data: TextData) -> tuple[Measured, int]:
    model.require_scoring(data.seq_len, data.mask_documents)
    loaders, design = data.val_dataloader(), model.design.warmed_up()
    batches = (batch for loader in loaders for batch in loader)
    scores = score_batches(model, batches, sum(map(len, loaders)), data.seq_len)
    cost = measure(design, data.seq_len)
    decodes = soundness.decoding_fault(design, model.device, data.seq_len, model.dtype) is None
    cache = cost.sequence_cache_bytes / data.seq_len if decodes else None
    return Measured(design.label, scores.loss, cache, cost.attended_share), scores.tokens
