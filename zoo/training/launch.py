"""From the arguments of `zoo fit`, `validate` or `test` to a job."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import seed_everything

from zoo.errors import ZooError
from zoo.training import pretrained, recipes, resuming
from zoo.training.checkpoints import Checkpoint
from zoo.training.experiment import Experiment
from zoo.training.job import Job
from zoo.training.pretrained import Reader, Saved
from zoo.training.recipes import Recipe
from zoo.training.settings import recipe_cli


class Request(NamedTuple):
    recipe: Recipe
    checkpoint: Checkpoint | None  # if `--ckpt_path` gives a file
    initial: Saved | None  # what `model.init_from` names


def parse(command: str, args: Sequence[str], read: Reader | None = None) -> Request:
    cli = recipe_cli(command)
    layers, flags = cli.split(args)
    given = recipes.layer(layers)
    checkpoint, initial, left_out = None, None, list[str]()
    if given.get("ckpt_path") not in (None, "last"):
        checkpoint = Checkpoint(Path(given["ckpt_path"]).expanduser())
        stored, left_out = resuming.stored_layer(checkpoint, scoring=command != "fit")
        layers.insert(0, cli.checked(stored, checkpoint.path))
    elif read is not None and given["model"].get("init_from"):
        asked = cli.resolve(layers)
        initial = read(asked["model"]["init_from"])
        layers.insert(0, pretrained.base_layer(initial, asked["data"]["cache_dir"]))
    recipe = cli.resolve(layers, flags)
    resolved, defaults = dict(recipes.leaves(recipe)), dict(recipes.leaves(cli.defaults))
    for key in left_out:
        if resolved[key] == defaults[key]:
            print(
                f"{key} names code, so it is not taken from a checkpoint. Pass it again to keep it."
            )
    if isinstance(recipe["seed_everything"], bool):  # true draws a seed, which all ranks share
        recipe["seed_everything"] = (
            seed_everything(verbose=False) if recipe["seed_everything"] else 0
        )
    return Request(recipe, checkpoint, initial)


def job(command: str, args: Sequence[str], read: Reader) -> Job:
    quieten_lightning()
    recipe, checkpoint, initial = parse(command, args, read)
    experiment, run = Experiment(recipe), None
    if checkpoint is not None:
        run = resuming.run_to_continue(checkpoint, experiment.root, experiment.name)
    elif recipe["ckpt_path"] == "last":
        run = resuming.own_run(recipe, experiment.root, experiment.name)
        checkpoint = Checkpoint(run.last) if run and run.last.exists() else None
    if checkpoint is None and initial is None and command != "fit":
        raise ZooError(f"zoo {command} needs a checkpoint to score. Give it as --ckpt_path.")
    return Job(experiment, command, checkpoint, run, None if checkpoint else initial)


def quieten_lightning() -> None:
    """A run prints its own summary, and Lightning's advice about loaders does not apply to ours."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
