"""From layers of settings to a whole recipe, with what stored models bring to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning.pytorch import seed_everything

from zoo import interop
from zoo.data.prepare import cache_folder, setting_for
from zoo.errors import ZooError
from zoo.lightning.teacher import read_teacher
from zoo.model import pattern
from zoo.registered import DESIGN, entries_of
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
        alone = parser.resolve(layers)
        layers = [*_pretrained_layers(alone), *layers, _pattern_layer(alone, given["model"])]
    if given.get("ckpt_path") == "last":
        layers = [resuming.rules_layer(Experiment(parser.resolve(layers, flags))), *layers]
    recipe = parser.resolve(layers, flags)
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


def _pattern_layer(recipe: Recipe, given: Recipe) -> Recipe:
    """Where the entries of a stored model's `layers` have a setting, a new value goes there."""
    source = recipe["model"]["init_from"]
    stored = interop.read(source).as_it_ended if source else None
    if stored is None or not stored.layers or given.keys() & {"attention", "layers"}:
        return {}
    changes = {}
    for key in given.keys() & {*DESIGN, *pattern.GEOMETRY}:
        value, typed = recipe["model"][key], given[key]  # the first has its `${...}` resolved
        changes[key] = {k: value[k] for k in typed} if isinstance(typed, dict) else value
    shape = stored.overridden(changes)
    for key, value in changes.items():
        if all(_overrules(entry, key, value) for entry in entries_of(shape.to_dict())):
            raise ZooError(
                f"model.{key} reaches no layer of {source}, whose model.layers each set their own. "
                "Give new model.layers."
            )
    model = {key: shape.to_dict()[key] for key in (*changes, "layers")}
    return recipes.literal({"model": model}) if changes else {}


def _overrules(entry: Recipe, key: str, value: Any) -> bool:
    own = entry.get(key, value)
    if isinstance(own, dict) and isinstance(value, dict):
        return any(own.get(name, each) != each for name, each in value.items())
    return own != value


def _text_settings(source: str, saved: Saved, data: Recipe) -> Recipe:
    settings = scoring.same_split_layer(source, data)
    if (tokenizer := saved.tokenizer()) is not None:
        settings["tokenizer"] = setting_for(tokenizer, cache_folder(data["cache_dir"]))
    return settings
