"""What `zoo validate` and `zoo test` may score a checkpoint on."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.data.store import Prepared
from zoo.errors import ZooError
from zoo.storage.checkpoints import Checkpoint
from zoo.training import identity, recipes
from zoo.training.experiment import Experiment
from zoo.training.resuming import anchored
from zoo.training.settings import recipe_parser

log = logging.getLogger(__name__)

_ONLY_TRAIN = re.compile(
    r"seed_everything|(optimizer|checkpoint)\..*|model\.(init_from|routing\.full_after)"
    r"|trainer\.(m(ax|in)_steps|gradient_clip_.*|val_check_interval|(limit_train|overfit)_batches)"
)


def require_in_effect(command: str, experiment: Experiment, checkpoint: Checkpoint) -> None:
    """The run's own recipe may be repeated, but no score is of weights trained some other way."""
    stored = dict(recipes.leaves(checkpoint.header["recipe"]))
    for key, value in recipes.leaves(experiment.recipe):
        if _ONLY_TRAIN.fullmatch(key) and stored.get(key, value) != value:
            raise ZooError(
                f"{key} has no effect on zoo {command}: the checkpoint was trained with "
                f"{stored[key]}, not {value}."
            )


def on_own_split(command: str, experiment: Experiment, checkpoint: Checkpoint) -> Experiment:
    """The experiment on the text that the run held out, unless it names other text."""
    header, data = checkpoint.header, experiment.recipe["data"]
    role, fingerprint = "val" if command == "validate" else "test", header["order"]["fingerprint"]
    began_in = Path(header["directory"])
    stored = {key: anchored(value, began_in) for key, value in header["recipe"]["data"].items()}
    text = [key.removeprefix("data.") for key in identity.TEXT]
    changed = {key for key in text if _located(data[key]) != _located(stored[key])}
    if experiment.data.probe or (role in changed and data[role]):
        return experiment
    if "path" in changed:
        if experiment.fingerprint != fingerprint:
            log.warning("This is not the run's own text. Nothing shows that it was held out.")
        return experiment
    if not changed and header["prepared"]:
        with suppress(ZooError):  # the cache may be gone
            if Prepared(Path(header["prepared"])).fingerprint == fingerprint:
                as_prepared = {key: recipe_parser().defaults["data"][key] for key in text}
                as_prepared["path"] = header["prepared"]
                return Experiment(experiment.recipe | {"data": data | as_prepared})
    if experiment.fingerprint != fingerprint:
        raise ZooError(
            f"data: the tokens differ from those of {checkpoint.path}, so some of what is held out "
            f"now may have been trained on. Name the text to score as data.{role}."
        )
    return experiment


def _located(value: Any) -> Any:
    """So that two spellings of a path are equal."""
    if isinstance(value, dict):
        return {key: _located(each) for key, each in value.items()}
    if isinstance(value, str | list):
        paths = [value] if isinstance(value, str) else value
        return sorted({Path(path).expanduser().resolve() for path in paths})
    return value
