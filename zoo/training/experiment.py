"""A recipe, checked as far as it can be without a trainer, and what follows from it."""

import copy
import logging
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from zoo import interop
from zoo.conversion.settings import Conversion
from zoo.data.datamodule import TextData
from zoo.errors import ZooError, require_positive
from zoo.lightning.settings import ModelSettings, require_sparse, resolved_for_data
from zoo.lightning.teacher import read_teacher
from zoo.model import Architecture
from zoo.model.layer import default_routing
from zoo.model.measuring.cost import Cost, measure
from zoo.model.optimizers import Optimization
from zoo.storage.records import Run
from zoo.training import cluster, code, identity, machine
from zoo.training.recipes import Recipe
from zoo.training.settings import Saving

_LONG_ON_A_CPU = 1e14  # training FLOPs: about twenty times the quickstart's


class Experiment:
    """What a run is to train. Construction reads no data, unless the recipe counts in epochs.

    Attributes:
        recipe: With accumulation and epochs restated as whole batches and steps, so that the same
            run has the same recipe however it was asked for.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe = copy.deepcopy(recipe)
        self.seed = int(recipe["seed_everything"])
        self.settings = ModelSettings(**recipe["model"])
        self.optimization = Optimization(**recipe["optimizer"])
        self.conversion = Conversion(**recipe["convert"])
        self.saving = Saving(**recipe["checkpoint"])
        self.seq_len: int = recipe["data"]["seq_len"]
        trainer = recipe["trainer"]
        self.root = Path(trainer["default_root_dir"] or ".").expanduser()
        sketch = self.sized(256)  # a wrong option is reported before hours of tokenising
        with torch.device("meta"):
            for layer in sketch.all_layers()[: len(sketch.layers) if sketch.layers else 1]:
                layer.build_router(layer.build_attention())
        self.name: str = recipe["name"] or _default_name(sketch)
        Run(self.root, self.name, 0)  # refuses a bad name
        self._restate_accumulation()
        self._restate_epochs()
        require_positive(**{"trainer.log_every_n_steps": trainer["log_every_n_steps"]})
        if trainer["max_steps"] != 0 or not self.settings.init_from:
            require_positive(**{"trainer.max_steps": trainer["max_steps"]})
        if isinstance(interval := trainer["val_check_interval"], int | float):
            require_positive(**{"trainer.val_check_interval": interval})
        self.steps: int = trainer["max_steps"]

    @cached_property
    def data(self) -> TextData:
        return TextData(**self.recipe["data"], seed=self.seed)

    @property
    def converts(self) -> bool:
        return self.conversion.tokens is not None

    def sized(self, vocab_size: int) -> Architecture:
        """The architecture for a given vocabulary, which spares reading the data."""
        return self.settings.architecture().resolved(self.seq_len, vocab_size)

    @cached_property
    def architecture(self) -> Architecture:
        return resolved_for_data(self.settings.architecture(), self.seq_len, self.data.tokenizer)

    @cached_property
    def cost(self) -> Cost:
        return measure(self.architecture, self.seq_len, self.settings.trainable)

    @cached_property
    def fingerprint(self) -> str:
        return self.data.fingerprint

    @cached_property
    def initial_weights(self) -> str | None:
        """A digest, as `teacher` is."""
        source = self.settings.init_from
        return interop.read(source).digest() if source else None

    @cached_property
    def teacher(self) -> str | None:
        if not self.settings.teacher:
            return None
        stored = read_teacher(self.settings.teacher)
        design = stored.as_it_ended.to_dict()
        return identity.of_teacher(stored.digest(), design, code.of_design(design))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The part of its run's record from which the run's identity follows."""
        return {
            "recipe": self.recipe | {"ckpt_path": None},
            "data": {"fingerprint": self.fingerprint},
            "initial_weights": self.initial_weights,
            "teacher": self.teacher,
            **code.facts(self.recipe),
        }

    def require_sparse(self) -> None:
        """Refuse a window or routing that would read every token."""
        architecture, resumed = self.sized(256), self.recipe["ckpt_path"] not in (None, "last")
        require_sparse(architecture, self.seq_len)
        if resumed or self.settings.init_from:
            return
        window = max(layer.site.window or 0 for layer in architecture.all_layers())
        if window >= self.seq_len:
            raise ZooError(
                f"model.window is {window}, and data.seq_len only {self.seq_len}, which would be "
                "full attention under another name. Lower the window."
            )
        name = architecture.attention
        limited = architecture.layers or architecture.routing or window
        if default_routing(name) and not limited:
            raise ZooError(
                f"model.routing is null, which would make {name} full attention under "
                "another name. Set it to auto."
            )

    def require_no_gpu_overlooked(self) -> None:
        trainer = self.recipe["trainer"]
        if trainer["accelerator"] != "auto" or not (why := machine.unusable_gpu()):
            return
        fact = f"This machine has a GPU that PyTorch cannot use: {why}."
        steps = 1 if trainer["fast_dev_run"] else self.steps
        tokens = steps * self.data.batch_size * self.seq_len + (self.conversion.tokens or 0)
        if tokens * self.cost.flops_per_token >= _LONG_ON_A_CPU:
            raise ZooError(
                f"{fact} Install a PyTorch that suits its driver, or set trainer.accelerator to "
                "cpu."
            )
        logging.getLogger("zoo").warning(f"{fact} This run is small, and goes on on the CPU.")

    def _restate_accumulation(self) -> None:
        data, trainer = self.recipe["data"], self.recipe["trainer"]
        batches, trainer["accumulate_grad_batches"] = trainer["accumulate_grad_batches"], 1
        require_positive(**{"trainer.accumulate_grad_batches": batches})
        if batches == 1:
            return
        ranks = cluster.devices(trainer, data["batch_size"]) * trainer["num_nodes"]
        data["micro_batch_size"] = TextData(**data).rows_at_once(ranks)
        data["batch_size"] *= batches
        for key in ("limit_train_batches", "overfit_batches"):
            if isinstance(trainer[key], int):
                trainer[key] = math.ceil(trainer[key] / batches)

    def _restate_epochs(self) -> None:
        trainer = self.recipe["trainer"]
        for in_epochs, in_steps, of_both in (
            ("max_epochs", "max_steps", min),
            ("min_epochs", "min_steps", max),
            ("check_val_every_n_epoch", "val_check_interval", None),
        ):
            epochs, trainer[in_epochs] = trainer[in_epochs], None
            if epochs in (None, -1):
                continue
            require_positive(**{f"trainer.{in_epochs}": epochs})
            steps, given = epochs * self._steps_per_epoch(), trainer[in_steps]
            if given in (None, -1):
                trainer[in_steps] = steps
            elif of_both is None:
                raise ZooError(f"Set trainer.{in_epochs} or trainer.{in_steps}, not both.")
            else:
                trainer[in_steps] = of_both(steps, given)

    def _steps_per_epoch(self) -> int:
        whole, trainer = self.data.steps_per_epoch(), self.recipe["trainer"]
        limit = trainer["overfit_batches"] or trainer["limit_train_batches"]
        if limit is None:
            return whole
        return min(whole, limit) if isinstance(limit, int) else int(whole * limit)


def _default_name(architecture: Architecture) -> str:
    name, layers = "-".join(architecture.variants), architecture.all_layers()
    added = any(layer.routing and not default_routing(layer.attention) for layer in layers)
    return f"{name}-routed" if added else name
