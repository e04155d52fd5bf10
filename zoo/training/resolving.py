"""From layers of settings to a whole recipe, with what stored models bring to it."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning.pytorch import seed_everything

from zoo import interop
from zoo.data.prepare import cache_folder, setting_for
from zoo.lightning.teacher import read_teacher
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.saved import Saved
from zoo.training import converted, recipes, resuming, scoring
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe
from zoo.training.settings import recipe_parser


class Request(NamedTuple):
    recipe: Recipe
    checkpoint: Checkpoint | None  # if `ckpt_path` gives a file


def parse(command: str, args: Sequence[str]) -> Request:
    return resolve(command, *recipe_parser(command).split(args))


def resolve(command: str, layers: Sequence[Recipe], flags: Sequence[str] = ()) -> Request:
    """The whole recipe. A checkpoint's own, or the shape of `model.init_from`, lies lowest."""
    parser, given = recipe_parser(command), recipes.layer(layers)
    checkpoint, left_out = None, list[str]()
    if given.get("ckpt_path") not in (None, "last"):
        checkpoint = Checkpoint(given["ckpt_path"])
        stored, left_out = resuming.stored_layer(checkpoint, scoring=command != "fit")
        layers = [parser.checked(stored, checkpoint.path), *layers]
    elif given["model"].get("init_from") or given["model"].get("teacher"):
        layers = [*_pretrained_layers(parser.resolve(layers)), *layers]
    if given.get("ckpt_path") == "last":
        layers = [resuming.rules_layer(Experiment(parser.resolve(layers, flags))), *layers]
    recipe = parser.resolve(layers, flags)
    if checkpoint is None:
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
    return Request(recipe, checkpoint)


def _pretrained_layers(recipe: Recipe) -> list[Recipe]:
    """The teacher's tokenizer and split, under those of `model.init_from` and its shape."""
    layers, data = [], recipe["data"]
    if source := recipe["model"]["teacher"]:
        layers.append({"data": _text_settings(source, read_teacher(source), data)})
    if source := recipe["model"]["init_from"]:
        saved = interop.read(source)
        shape = saved.as_it_ended.to_dict()
        layers.append({"model": shape, "data": _text_settings(source, saved, data)})
    return recipes.literal(layers)


def _text_settings(source: str, saved: Saved, data: Recipe) -> Recipe:
    settings = scoring.same_split_layer(source, data)
    if (tokenizer := saved.tokenizer()) is not None:
        settings["tokenizer"] = setting_for(tokenizer, cache_folder(data["cache_dir"]))
    return settings
