"""Keep stored weights from being scored on text that they were trained on.

Text that the user names as `data.val` or `data.test` is taken on trust.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.data.corpus import HELD_OUT
from zoo.data.overlap import share_seen
from zoo.data.splits import TRAIN
from zoo.data.store import Prepared
from zoo.errors import ZooError
from zoo.storage.checkpoints import Checkpoint, is_checkpoint
from zoo.training import identity, recipes
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe, anchored
from zoo.training.settings import recipe_parser

MOST_SEEN = 0.1  # of the held-out text, as any two texts share some boilerplate
_TEXT = [key.removeprefix("data.") for key in identity.TEXT]
_ONLY_TRAIN = re.compile(
    r"seed_everything|(optimizer|convert|checkpoint)\..*|model\.(init_from|trainable|teacher|teacher_weight)"
    r"|model\.routing\.(full_after|warmup)"
    r"|trainer\.(m(ax|in)_steps|gradient_clip_.*|val_check_interval|(limit_train|overfit)_batches)"
)


def require_in_effect(command: str, experiment: Experiment, checkpoint: Checkpoint) -> None:
    """Refuse a training setting that differs from the checkpoint's, as scoring would ignore it."""
    stored = dict(recipes.leaves(checkpoint.header["recipe"]))
    stored["model.teacher"] = anchored(
        stored["model.teacher"], Path(checkpoint.header["directory"])
    )
    for key, value in recipes.leaves(experiment.recipe):
        if _ONLY_TRAIN.fullmatch(key) and stored.get(key, value) != value:
            raise ZooError(
                f"{key} has no effect on zoo {command}: the checkpoint was trained with "
                f"{stored[key]}, not {value}."
            )


def on_own_split(command: str, experiment: Experiment, checkpoint: Checkpoint) -> Experiment:
    """The experiment on the text that the run held out, unless it names other text."""
    role, data = "val" if command == "validate" else "test", experiment.recipe["data"]
    stored, own = _text_of(checkpoint), _prepared(checkpoint)
    changed = {key for key in _TEXT if _located(data[key]) != _located(stored[key])}
    if experiment.data.probe or (role in changed and data[role]):
        return experiment
    if own and not changed:
        as_prepared = {key: recipe_parser().defaults["data"][key] for key in _TEXT}
        as_prepared["path"] = str(own.folder)
        return Experiment(experiment.recipe | {"data": data | as_prepared})
    if experiment.fingerprint == checkpoint.header["order"]["fingerprint"]:
        return experiment
    if not (own and "path" in changed):
        raise ZooError(
            f"data: the tokens differ from those of {checkpoint.path}, so some of what is held out "
            f"now may have been trained on. Name the text to score as data.{role}."
        )
    _require_unseen(experiment, role, checkpoint, own)
    return experiment


def same_split(source: str, data: Recipe) -> Recipe:
    """The settings with which a checkpoint's run split its corpus, if `data` is that corpus."""
    if not is_checkpoint(source):
        return {}
    stored = _text_of(Checkpoint(source))
    keys = "text_field", "val_share", "test_share", "split_rules"
    same = _located(stored["path"]) == _located(data["path"])
    return {key: stored[key] for key in keys} if same else {}


def require_unseen_at_the_start(experiment: Experiment) -> None:
    """Check `model.init_from` and the teacher, if their runs' tokens are still in the cache."""
    for source in (experiment.settings.init_from, experiment.settings.teacher):
        if not source or not is_checkpoint(source) or experiment.data.probe:
            continue
        own = _prepared(checkpoint := Checkpoint(source))
        if own and own.fingerprint != experiment.fingerprint:
            for role in HELD_OUT:
                if not experiment.recipe["data"][role]:
                    _require_unseen(experiment, role, checkpoint, own)


def _require_unseen(
    experiment: Experiment, role: str, checkpoint: Checkpoint, own: Prepared
) -> None:
    held_out = experiment.data.prepared
    assert isinstance(held_out, Prepared)
    for name, split in held_out.splits.items():
        if (
            name.startswith(f"{role}/")
            and (seen := share_seen(split, own.splits[TRAIN])) > MOST_SEEN
        ):
            raise ZooError(
                f"data: {checkpoint.path} was trained on about {seen:.0%} of this {role} text. "
                f"Name other text as data.{role}."
            )


def _text_of(checkpoint: Checkpoint) -> Recipe:
    header = checkpoint.header
    return {
        key: anchored(header["recipe"]["data"][key], Path(header["directory"])) for key in _TEXT
    }


def _prepared(checkpoint: Checkpoint) -> Prepared | None:
    """The run's own tokens, unless the cache has lost them."""
    header = checkpoint.header
    if header["prepared"]:
        with suppress(ZooError):
            own = Prepared(Path(header["prepared"]))
            if own.fingerprint == header["order"]["fingerprint"]:
                return own
    return None


def _located(value: Any) -> Any:
    """So that two spellings of a path are equal."""
    if isinstance(value, dict):
        return {key: _located(each) for key, each in value.items()}
    if isinstance(value, str | list):
        paths = [value] if isinstance(value, str) else value
        return sorted({Path(path).expanduser().resolve() for path in paths})
    return value
