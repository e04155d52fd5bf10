"""Carry out a recipe's `convert` section, and start a run from the converted weights."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from zoo import interop
from zoo.conversion import designs
from zoo.conversion.converting import Converted, convert
from zoo.conversion.settings import Conversion
from zoo.errors import ZooError
from zoo.files import locked
from zoo.interop import exported
from zoo.lightning.settings import ModelSettings
from zoo.model import Architecture, Transformer
from zoo.model.memory import retain_freed_memory
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.saved import Saved, require_same_tokenizer, require_same_weights
from zoo.training import identity, machine
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe


def settled(command: str, recipe: Recipe) -> Recipe:
    """Check a recipe against `model.init_from`, and fill in the options that suit a conversion.

    No weights are read. A conversion to the design that the model has already is turned off.
    """
    source, how = recipe["model"]["init_from"], Conversion(**recipe["convert"])
    if not source:
        if how.tokens is not None:
            raise ZooError("convert needs model.init_from: the model to convert.")
        return recipe
    old, seq_len = interop.read(source).as_it_ended, recipe["data"]["seq_len"]
    wanted = ModelSettings(**recipe["model"]).architecture()
    if how.tokens is not None:
        designs.require_convertible(old, wanted.resolved(seq_len), how.keep_layers)
        wanted = designs.with_suited_options(old, wanted)
    new = wanted.resolved(seq_len)
    untrained = command == "convert" or recipe["trainer"]["max_steps"] == 0
    if untrained and new.routing and new.routing.full_after and new.routing != old.routing:
        raise ZooError("model.routing.full_after is a share of training, and nothing here trains.")
    if (untrained or command != "fit") and not how.tokens:
        designs.require_trained_routers(old, new)
    if how.tokens is None or not designs.changed_layers(old, new):
        require_same_weights(source, old, new)
        recipe = recipe | {"convert": asdict(Conversion())}
    elif command in ("validate", "test"):
        raise ZooError(f"zoo {command} converts nothing. Give it what zoo convert has written.")
    options = {"attention_args": wanted.attention_args, "layers": wanted.layers}
    return recipe if how.tokens is None else recipe | {"model": recipe["model"] | options}


def carry_out(experiment: Experiment) -> tuple[Transformer, Converted]:
    """The original and its conversion, made on one device."""
    trainer, settings = experiment.recipe["trainer"], experiment.settings
    device = machine.device_type(trainer["accelerator"])
    if device == "cpu":
        retain_freed_memory()
    narrow = "bf16" in str(trainer["precision"] or machine.default_precision(device))
    design = experiment.architecture  # bad data is refused before any weights are read
    stored = interop.read(str(settings.init_from))
    require_same_tokenizer("the original", stored.tokenizer(), experiment.data.tokenizer)
    old = interop.load(str(settings.init_from), kernel=settings.kernel, device=device)
    old.recompute = settings.recompute
    dtype = torch.bfloat16 if narrow else torch.float32
    return old, convert(old, design, experiment.data, experiment.conversion, dtype)


def write(model: Transformer, experiment: Experiment, folder: Path) -> None:
    data = experiment.data
    saved = Saved(
        model.architecture,
        lambda: ((name, weight.cpu()) for name, weight in model.state_dict().items()),
        lambda: data.tokenizer,
        seq_len=data.seq_len,
        mask_documents=data.mask_documents,
        seed=experiment.seed,
    )
    exported.write(saved, folder)


@contextmanager
def as_start(experiment: Experiment) -> Iterator[None]:
    """One rank converts, and the others find its folder. That goes once the run has ended well."""
    folder = _folder(experiment)
    with locked(folder.with_name(".converting")):
        if not folder.exists():
            print(f"Converting {experiment.settings.init_from}", flush=True)
            write(carry_out(experiment)[1].model, experiment, folder)
    yield
    shutil.rmtree(folder, ignore_errors=True)


def settings_of(experiment: Experiment, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """What the module needs beyond the recipe: the weights, and any layers that were kept."""
    start = {} if checkpoint else {"init_from": str(_folder(experiment))}
    if not experiment.conversion.keep_layers:
        return start
    design = interop.read(checkpoint.path if checkpoint else start["init_from"]).architecture
    return start | {"attention_args": design.attention_args, "layers": design.layers}


def likely_design(experiment: Experiment) -> Architecture:
    """A stand-in for working out costs, until the conversion has chosen the layers to keep."""
    old, new = interop.read(str(experiment.settings.init_from)).as_it_ended, experiment.architecture
    kept = designs.changed_layers(old, new)[: experiment.conversion.keep_layers]
    return designs.keeping(old, new, kept)


def _folder(experiment: Experiment) -> Path:
    digest = hashlib.sha256(json.dumps(identity.of(experiment.facts), sort_keys=True).encode())
    return (
        experiment.root / "checkpoints" / experiment.name / f"converted-{digest.hexdigest()[:12]}"
    )
