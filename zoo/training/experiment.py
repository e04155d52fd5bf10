"""A recipe, checked as far as it can be without a trainer, and what follows from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from zoo import attention, kernels
from zoo.data.datamodule import TextData
from zoo.errors import ZooError, require_positive
from zoo.kernels import Choice
from zoo.kernels.selection import candidates
from zoo.model import Architecture
from zoo.model.causality import leak, miniature, randomised
from zoo.model.cost import Cost, measure
from zoo.model.module import ModelSettings
from zoo.model.optimizers import Optimization
from zoo.model.survey import require_masks
from zoo.training.recipes import Recipe
from zoo.training.runs import Run
from zoo.training.settings import Saving


@dataclass
class Experiment:
    """Construction checks all that needs no data. `architecture` and `cost` prepare the data."""

    recipe: Recipe

    def __post_init__(self) -> None:
        recipe, trainer = self.recipe, self.recipe["trainer"]
        self.seed = int(recipe["seed_everything"])
        self.settings = ModelSettings.from_dict(recipe["model"])
        self.optimization = Optimization(**recipe["optimizer"])
        self.saving = Saving(**recipe["checkpoint"])
        self.steps: int = trainer["max_steps"]
        require_positive(**{f"trainer.{k}": trainer[k] for k in ("max_steps", "log_every_n_steps")})
        candidates(self.settings.kernel)
        self.seq_len: int = recipe["data"]["seq_len"]
        self.tokens_per_step: int = recipe["data"]["batch_size"] * self.seq_len
        self.root = Path(trainer["default_root_dir"] or ".").expanduser()
        sketch = self.sized(256)  # a wrong option is reported before hours of tokenising
        with torch.device("meta"):
            sketch.build_attention(0)
        added = sketch.routing and not attention.variant(sketch.attention).routed_by_default
        self.name: str = recipe["name"] or sketch.attention + ("-routed" if added else "")
        Run(self.root, self.name, 0)

    @cached_property
    def data(self) -> TextData:
        return TextData(**self.recipe["data"], seed=self.seed)

    def sized(self, vocab_size: int) -> Architecture:
        return self.settings.architecture().resolved(self.seq_len, vocab_size)

    @cached_property
    def architecture(self) -> Architecture:
        needed = self.data.tokenizer.vocab_size
        if (given := self.settings.vocab_size) is not None and given < needed:
            raise ZooError(f"model.vocab_size is {given}, but the tokenizer has {needed} tokens.")
        return self.sized(needed)

    @cached_property
    def cost(self) -> Cost:
        return measure(self.architecture, self.seq_len)

    def require_sparse(self) -> None:
        """Routing that keeps every block would be full attention under another name."""
        shape = self.sized(256)
        if (policy := shape.routing) is None or policy.block_size is None:
            return
        blocks = math.ceil(self.seq_len / policy.block_size)
        if policy.top_k >= blocks:
            raise ZooError(
                f"model.routing keeps every block: top_k is {policy.top_k}, and data.seq_len "
                f"{self.seq_len} has {blocks} of block_size {policy.block_size}. Lower either."
            )
        if not any(map(shape.routing_in, range(shape.n_layers))):
            raise ZooError("model.routing.full_layers leaves no layer routed.")

    def require_sound(self) -> None:
        """Refuse a variant that would ignore a mask or read the future, from a small copy of it."""
        model = randomised(miniature(self.architecture))
        if model.routed or self.data.mask_documents:
            require_masks(model, "model.routing" if model.routed else "data.mask_documents")
        if reason := leak(model):
            name = self.settings.attention
            raise ZooError(
                f"model.attention: {name} reads the future, so its loss would mean nothing: "
                f"{reason}. `zoo check {name}` tells more."
            )

    def choose_kernels(
        self, device: torch.device, dtype: torch.dtype, rows: int, pinned: Mapping[str, Any]
    ) -> dict[str, Choice]:
        """The back ends of `full` and `routed` layers. Those in `pinned` are kept."""
        calls = {
            call._replace(device=device, dtype=dtype, documents=self.data.mask_documents)
            for call in self.cost.calls
        }
        if (policy := self.architecture.routing) and policy.full_after is not None:
            calls |= {call._replace(routing=None) for call in calls}
        choices = {}
        for kind, routed in (("full", False), ("routed", True)):
            if alike := [call for call in calls if (call.routing is not None) == routed]:
                kernel = pinned[kind]["name"] if kind in pinned else self.settings.kernel
                choice = kernels.choose(kernel, alike, batch=rows, length=self.seq_len)
                choices[kind] = Choice(**pinned[kind]) if kind in pinned else choice
        return choices
