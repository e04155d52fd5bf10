"""From a command line to a checked recipe, through LightningCLI's parser."""

import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from zoo.data.datamodule import TextData
from zoo.errors import ZooError, require_positive
from zoo.model.architecture import SUBSECTIONS, RoutingPolicy
from zoo.model.module import ModelSettings
from zoo.model.optimizers import Optimization
from zoo.training import recipes
from zoo.training.checkpoints import LAST
from zoo.training.recipes import Recipe

OBJECT_SETTINGS = "trainer.callbacks", "trainer.logger", "trainer.plugins", "trainer.profiler"
"""Settings that name classes. The parser's own syntax applies to their flags."""

_IN_STEPS = "A run is measured in steps: set trainer.max_steps."
_INSTEAD = {
    "trainer.accumulate_grad_batches": "Set data.batch_size and data.micro_batch_size instead.",
    "trainer.check_val_every_n_epoch": "Set trainer.val_check_interval, in steps.",
    "trainer.gradient_clip_algorithm": "Gradients are clipped by their norm.",
    "trainer.max_epochs": _IN_STEPS,
    "trainer.min_epochs": _IN_STEPS,
    "trainer.limit_train_batches": _IN_STEPS,
    "trainer.overfit_batches": _IN_STEPS,
    "trainer.fast_dev_run": _IN_STEPS,
    "data.seed": "Set seed_everything, which seeds the weights and the order of the data.",
}
_NOT_OFFERED = {
    *(key.removeprefix("trainer.") for key in _INSTEAD),
    *("barebones", "enable_autolog_hparams", "enable_model_summary", "limit_predict_batches"),
    *("model_registry", "num_sanity_val_steps", "reload_dataloaders_every_n_epochs"),
    *("sync_batchnorm", "use_distributed_sampler"),
}
_TRAINER_DEFAULTS = {"max_steps": 1000, "gradient_clip_val": 1.0, "log_every_n_steps": 10}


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


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ZooError(message.replace("Parser key ", "")) from ex


class RecipeCLI(LightningCLI):
    """LightningCLI's flags, help and type checks. `Job` instantiates what they describe."""

    def __init__(self, command: str = "fit") -> None:
        self.seed_everything_default, self.auto_configure_optimizers = 0, False
        self.parser_class = _Parser
        options = {"prog": f"zoo {command}", "allow_abbrev": False, "dump_header": None}
        description = (
            "--config takes a file or a bundled recipe's name, and can be repeated. "
            "Later recipes and flags override earlier ones."
        )
        self.setup_parser(False, options | {"description": description}, {})
        self.defaults = self._as_recipe(self.parser.get_defaults())
        nested = (
            f"model.{k}.{f.name}" for k, section in SUBSECTIONS.items() for f in fields(section)
        )
        self.known = {*dict(recipes.leaves(self.defaults)), *nested}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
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
        parser.add_class_arguments(Saving, "checkpoint")
        parser.add_class_arguments(
            Trainer, "trainer", skip=set(_NOT_OFFERED), fail_untyped=False, instantiate=False
        )
        parser.set_defaults({f"trainer.{k}": v for k, v in _TRAINER_DEFAULTS.items()})

    def split(self, args: Sequence[str]) -> tuple[list[Recipe], list[str]]:
        """The command line's layers, and the flags that only the parser understands."""
        layers: list[Recipe] = [{}]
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
                    self._check_key(key, "")
                if not equals and (not words or words[0].startswith("--")):
                    raise ZooError(f"{flag} needs a value.")
                value = value if equals else words.pop(0)
                if key == "config":
                    layers += [self.checked(recipes.load(value), value), {}]
                else:
                    given = self.checked({key: self._typed(key, value)}, flag)
                    for name, leaf in recipes.leaves(given):
                        layers[-1].pop(name, None)  # a repeat goes last, so that it wins
                        layers[-1][name] = leaf
        return layers, rest

    def checked(self, layer: Recipe, source: str | Path) -> Recipe:
        """The layer, if all its keys are settings."""
        for key, value in recipes.leaves(layer):
            if key in recipes.MERGED_BY_KEY and not (value is None or isinstance(value, dict)):
                raise ZooError(f"{source}: {key} takes settings as `key: value`, not {value!r}.")
            self._check_key(key, f"{source}: ")
        return layer

    def resolve(self, layers: Sequence[Mapping[str, Any]], flags: Sequence[str] = ()) -> Recipe:
        """The complete recipe, with every value checked against its type."""
        recipe = recipes.interpolate(recipes.layer([self.defaults, recipes.layer(layers)]))
        if type(recipe["name"]) is int:
            recipe["name"] = str(recipe["name"])
        recipe["model"].setdefault("attention_args", {})
        if recipe["model"]["routing"] == {}:
            recipe["model"]["routing"] = vars(RoutingPolicy())
        config = self.parser.parse_object(recipe)
        return self._as_recipe(self.parser.parse_args(flags, config) if flags else config)

    def trainer_arguments(self, recipe: Recipe) -> dict[str, Any]:
        """The `trainer` section, with the classes that it names instantiated."""
        config = self.parser.parse_object({"trainer": deepcopy(recipe["trainer"])}, defaults=False)
        built = self.parser.instantiate(config, instantiate_groups=False)
        return dict(vars(built["trainer"]))

    def _as_recipe(self, config: Namespace) -> Recipe:
        return yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))

    def _typed(self, key: str, text: str) -> Any:
        """A flag's value. The parser knows most settings' types, so a name can be `007`."""
        if key in recipes.SECTIONS and not text.lstrip().startswith("{"):
            return recipes.read(recipes.locate(text, {}))
        if key.startswith(recipes.SUBSECTIONS) or key in recipes.SECTIONS:
            return recipes.parse_value(text, f"--{key}")
        if "${" in text or key not in self.known:
            return text
        return self.parser.parse_object({key: text}, defaults=False)[key]

    def _check_key(self, key: str, place: str) -> None:
        if key in self.known or key.startswith(
            ("model.attention_args.", "data.val.", "data.test.")
        ):
            return
        raise ZooError(f"{place}{key} is not a setting. {_INSTEAD.get(key) or self._nearest(key)}")

    def _nearest(self, key: str) -> str:
        """Prefer a setting of the same last word: it is usually in the wrong section."""
        known = sorted({*self.known, "model.attention_args", "config", "print_config"})
        word = key.rpartition(".")[2]
        same = [name for name in known if name.rpartition(".")[2] == word]
        near = same or get_close_matches(key.lower(), known, n=1, cutoff=0.75)
        if near:
            return f"Did you mean '{near[0]}'?"
        if key.startswith("model."):
            return "A variant's own options go under model.attention_args."
        return "`zoo fit --help` lists them."


def _flag_for(word: str) -> str:
    path = Path(word)
    if path.suffix == ".ckpt" or (path / LAST).exists():
        return "--ckpt_path"
    return "--data.path" if path.exists() and path.suffix not in (".yaml", ".yml") else "--config"


@cache
def recipe_cli(command: str = "fit") -> RecipeCLI:
    return RecipeCLI(command)
