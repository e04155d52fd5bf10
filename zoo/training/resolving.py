"""Merge a command's overlays, and those that it inherits, into a whole recipe."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning.pytorch import seed_everything

from zoo.storage.checkpoints import Checkpoint
from zoo.training import converted, inherited, recipes, resuming
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe
from zoo.training.settings import recipe_parser


class Resolved(NamedTuple):
    recipe: Recipe
    checkpoint: Checkpoint | None  # if `ckpt_path` gives a file


def parse(command: str, args: Sequence[str]) -> Resolved:
    return resolve(command, *recipe_parser(command).split(args))


def resolve(command: str, overlays: Sequence[Recipe], flags: Sequence[str] = ()) -> Resolved:
    """The given overlays win over a checkpoint's recipe and `model.init_from`'s architecture."""
    parser, given = recipe_parser(command), recipes.merge(overlays)
    checkpoint, left_out = None, list[str]()
    if given.get("ckpt_path") not in (None, "last"):
        checkpoint = Checkpoint(given["ckpt_path"])
        stored, left_out = inherited.from_checkpoint(checkpoint, for_scoring=command != "fit")
        overlays = [parser.checked(stored, checkpoint.path), *overlays]
    elif given["model"].get("init_from") or given["model"].get("teacher"):
        alone = parser.resolve(overlays)
        overlays = [*inherited.from_stored_models(alone), *overlays]
        overlays.append(inherited.changes_to_layers(alone, given["model"]))
    if given.get("ckpt_path") == "last":
        as_given = Experiment(parser.resolve(overlays, flags))
        overlays = [resuming.defaults_to_keep(as_given), *overlays]
    recipe = parser.resolve(overlays, flags)
    if checkpoint is None and command not in ("prepare", "bench"):  # which read no weights
        recipe = converted.settled(command, recipe)
    resolved, defaults = dict(recipes.leaves(recipe)), dict(recipes.leaves(parser.defaults))
    for key in left_out:
        if resolved[key] == defaults[key]:
            print(
                f"{key} names code, so it is not taken from a checkpoint. Pass it again to keep it."
            )
    if isinstance(recipe["seed_everything"], bool):  # true draws a seed, which all ranks share
        recipe["seed_everything"] = (
            seed_everything(verbose=False) if recipe["seed_everything"] else 0
        )
    return Resolved(recipe, checkpoint)
