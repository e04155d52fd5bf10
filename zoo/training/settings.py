"""From a command line to a checked recipe, through Lightning's parser."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from zoo.conversion.settings import Conversion
from zoo.data.datamodule import TextData
from zoo.errors import ZooError, one_line, require_positive
from zoo.lightning.settings import ModelSettings
from zoo.model.architecture import SUBSECTIONS
from zoo.model.layer import RoutingPolicy, default_routing
from zoo.model.optimizers import Optimization
from zoo.registered import PLUGIN_HELP
from zoo.storage.checkpoints import LAST
from zoo.training import recipes
from zoo.training.keys import NOT_OFFERED, require_setting
from zoo.training.recipes import Recipe

OBJECT_SETTINGS = "trainer.callbacks", "trainer.logger", "trainer.plugins", "trainer.profiler"
"""Settings that name classes. The parser's own syntax applies to their flags."""

_TRAINER_DEFAULTS = {
    "max_steps": 1000,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "check_val_every_n_epoch": None,
}


@dataclass(frozen=True)
class Saving:
    """When to save, besides at the end and on a signal.

    Args:
        every_minutes: How often to replace last.ckpt.
        every_steps: Also save at each multiple of this step, and keep those as step-N.ckpt.
    """

    every_minutes: float = 5.0
    every_steps: int | None = None

    def __post_init__(self) -> None:
        require_positive(**{f"checkpoint.{key}": value for key, value in vars(self).items()})


def _to_the_point(message: str) -> str:
    """The parser lists every type that it tried, and why each failed."""
    noise = r"^\s*(Does not validate|Subtypes:|Errors:|Given value type:|Given value: Namespace).*"
    return one_line(re.sub(noise, "", message.replace("Parser key ", ""), flags=re.MULTILINE))


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ZooError(_to_the_point(message)) from ex


class RecipeParser:
    """Lightning's flags, help and type checks, with the zoo's way of merging recipes."""

    def __init__(self, command: str = "fit") -> None:
        self.parser = _Parser(
            prog=f"zoo {command}",
            allow_abbrev=False,
            description="--config takes a file or a bundled recipe's name, and can be repeated. "
            "Later recipes and flags override earlier ones.",
            epilog=f"--plugin FILE: {PLUGIN_HELP}.",
        )
        self._add_arguments(self.parser)
        self.defaults = self._as_recipe(self.parser.get_defaults())
        nested = (
            f"model.{k}.{f.name}" for k, section in SUBSECTIONS.items() for f in fields(section)
        )
        self.known = {*dict(recipes.leaves(self.defaults)), *nested}

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("-c", "--config", action="config", help="A recipe.")
        parser.add_argument(
            "--seed_everything",
            type=bool | int,
            default=0,
            help="Decides the initial weights and the order of the data.",
        )
        parser.add_argument(
            "--name", type=str | None, help="The run's folder. Default: the variant's name."
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, whose recipe then comes first; or `last`, for this recipe's run.",
        )
        parser.add_class_arguments(ModelSettings, "model")
        parser.add_class_arguments(TextData, "data", skip={"seed"})
        parser.add_class_arguments(Optimization, "optimizer")
        parser.add_class_arguments(Conversion, "convert")
        parser.add_class_arguments(Saving, "checkpoint")
        parser.add_class_arguments(
            Trainer, "trainer", skip=set(NOT_OFFERED), fail_untyped=False, instantiate=False
        )
        parser.set_defaults({f"trainer.{k}": v for k, v in _TRAINER_DEFAULTS.items()})

    def split(self, args: Sequence[str]) -> tuple[list[Recipe], list[str]]:
        """The command line's overlays, and the flags that only the parser understands."""
        overlays: list[Recipe] = [{}]
        rest: list[str] = []
        words = list(args)
        while words:
            word = words.pop(0)
            flag, equals, value = word.partition("=")
            key = "config" if flag == "-c" else flag.removeprefix("--")
            if key in ("-h", "help", "print_config") or (
                key.endswith(".help") and key.startswith("model.")
            ):
                rest.append(word)
            elif not word.startswith("-"):
                raise ZooError(
                    f"'{word}' has no flag. Write {_flag_for(word)} {shlex.quote(word)}."
                )
            elif key.startswith((*OBJECT_SETTINGS, "trainer.strategy.")) or key.endswith("+"):
                rest += [word] if equals or not words else [word, words.pop(0)]
            else:
                if key != "config" and key not in recipes.MERGED_BY_KEY:
                    require_setting(key, self.known)
                if not equals and (not words or words[0].startswith("--")):
                    raise ZooError(f"{flag} needs a value.")
                value = value if equals else words.pop(0)
                if key == "config":
                    overlays += [self.checked(recipes.load(value), value), {}]
                else:
                    given = self.checked({key: self._typed(key, value)}, flag)
                    for name, leaf in recipes.leaves(given):
                        overlays[-1].pop(name, None)  # a repeat goes last, so that it wins
                        overlays[-1][name] = leaf
        return overlays, rest

    def overlays(self, given: Sequence[Any]) -> list[Recipe]:
        """The overlays of a Python call: recipes by name or path, and mappings of settings."""
        overlays = []
        for each in given:
            if isinstance(each, str | os.PathLike):
                overlays.append(self.checked(recipes.load(os.fspath(each)), os.fspath(each)))
            elif isinstance(each, Mapping):
                plain = json.loads(json.dumps(dict(each), default=_as_plain))
                overlays.append(self.checked(plain, "the settings"))
            else:
                raise ZooError(f"{each!r} is neither a recipe's name nor a dict of settings.")
        return overlays

    def checked(self, overlay: Recipe, source: str | Path) -> Recipe:
        """The overlay, if all its keys are settings."""
        for key, value in recipes.leaves(overlay):
            whole = value is None or (key, value) == ("model.routing", "auto")
            if key in recipes.MERGED_BY_KEY and not (whole or isinstance(value, dict)):
                raise ZooError(f"{source}: {key} takes settings as `key: value`, not {value!r}.")
            require_setting(key, self.known, f"{source}: ")
        return overlay

    def resolve(self, overlays: Sequence[Mapping[str, Any]], flags: Sequence[str] = ()) -> Recipe:
        """The complete recipe, with every value checked against its type."""
        recipe = recipes.interpolate(recipes.merge([self.defaults, recipes.merge(overlays)]))
        if type(recipe["name"]) is int:
            recipe["name"] = str(recipe["name"])
        model = recipe["model"]
        model.setdefault("attention_args", {})
        if model["routing"] == "auto":
            model["routing"] = {} if default_routing(str(model["attention"])) else None
        if model["routing"] == {}:
            model["routing"] = vars(RoutingPolicy())
        elif isinstance(routing := model["routing"], dict) and routing.get("top_k") is None:
            routing["top_k"] = RoutingPolicy(router=str(routing.get("router", "moba"))).top_k
        for section in filter(None, [*map(recipe.get, recipes.SECTIONS), model["routing"]]):
            section |= {key: _whole_if_it_is(value) for key, value in section.items()}
        config = self.parser.parse_object(recipe)
        return self._as_recipe(self.parser.parse_args(flags, config) if flags else config)

    def trainer_arguments(self, recipe: Recipe) -> dict[str, Any]:
        """The `trainer` section, with the classes that it names instantiated."""
        config = self.parser.parse_object({"trainer": deepcopy(recipe["trainer"])}, defaults=False)
        try:
            built = self.parser.instantiate(config, instantiate_groups=False)
        except Exception as error:  # the classes are anyone's
            raise ZooError(f"trainer: {_to_the_point(str(error))}") from error
        return dict(vars(built["trainer"]))

    def _as_recipe(self, config: Namespace) -> Recipe:
        return yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))

    def _typed(self, key: str, text: str) -> Any:
        """A flag's value. The parser knows most settings' types, so a name can be `007`."""
        if key in recipes.SECTIONS and not text.lstrip().startswith("{"):
            return recipes.read(recipes.locate(text, {}))
        if key.startswith((*recipes.SUBSECTIONS, "model.layers")) or key in recipes.SECTIONS:
            return recipes.parse_value(text, f"--{key}")
        if "${" in text or key not in self.known:
            return text
        if re.fullmatch(r"[\d.]+e\+?\d+", text) and key.partition(".")[0] in recipes.SECTIONS:
            with suppress(ValueError):  # which ZooError is: the setting may be a path
                return self.parser.parse_object(
                    {key: _whole_if_it_is(float(text))}, defaults=False
                )[key]
        return self.parser.parse_object({key: text}, defaults=False)[key]


def _whole_if_it_is(value: Any) -> Any:
    """People write 1e5 steps. Up to 1, a float can mean a share where an integer is a count."""
    return int(value) if isinstance(value, float) and value > 1 and value.is_integer() else value


def _as_plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    raise ZooError(
        f"A run's settings are stored, so they cannot hold a {type(value).__name__}. Name a class "
        "as {'class_path': ..., 'init_args': ...}, or use zoo.LanguageModel in your own Trainer."
    )


def _flag_for(word: str) -> str:
    path = Path(word)
    if path.suffix == ".ckpt" or (path / LAST).exists():
        return "--ckpt_path"
    return "--data.path" if path.exists() and path.suffix not in (".yaml", ".yml") else "--config"


@cache
def recipe_parser(command: str = "fit") -> RecipeParser:
    return RecipeParser(command)
