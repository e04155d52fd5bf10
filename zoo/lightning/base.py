"""The half of `LanguageModel` that builds the transformer, and saves and loads checkpoints."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from zoo import interop
from zoo.data.datamodule import TextData, seed_or_lightnings
from zoo.data.tokenizer import Tokenizer, restore_tokenizer
from zoo.errors import ZooError
from zoo.kernels import Choice
from zoo.lightning import precision, refusals, resuming, schedule
from zoo.lightning.budget import Budget, Plan
from zoo.lightning.checkpoint_io import is_remote
from zoo.lightning.scores import TrainingLoss
from zoo.lightning.settings import (
    ARCHITECTURE,
    ModelSettings,
    from_lightning_cli,
    optimization_of,
    refusing_wrong_types,
    resolved_for_data,
    with_stored_defaults,
)
from zoo.lightning.sharding import Sharder
from zoo.lightning.teacher import read_teacher
from zoo.model import Architecture, Transformer
from zoo.model.optimizers import Optimization
from zoo.model.weights import freeze_all_but, load_weights, unused_routers
from zoo.storage import checkpoints, saved
from zoo.storage.checkpoints import Checkpoint

# Left out of a checkpoint's hyperparameters, which LightningCLI would prefer to the command line.
_FREE_ON_RESUMING = "optimizer", "init_from", "kernel", "compile", "recompute"


class LanguageModelBase(LightningModule):
    """Settings, weights and checkpoints. `LanguageModel` adds the steps."""

    model: Transformer

    def __init__(
        self,
        *,
        optimizer: dict[str, bool | float | Sequence[float] | str | None] | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if checkpoints.CLI_INSTANTIATOR in self.hparams:
            settings = from_lightning_cli({**settings})
        with refusing_wrong_types("model", {**settings}):
            settings = with_stored_defaults({**settings})
            self.settings = ModelSettings(**settings)  # LightningCLI finds its flags by this call
        self.seed = seed_or_lightnings(seed)
        self.optimization = optimization_of(optimizer or {})
        self._optimizer_given: dict[str, Any] = dict(optimizer or {})
        self.latest: dict[str, float] = {}
        self.loss_by_position: list[float] = []
        self.kernels: dict[str, Choice] = {}
        self.kept_kernels: dict[str, Choice] = {}
        self.plan = Plan()
        self._budget: Budget | None = None  # of the Trainer's present call
        self._gathers_in: torch.dtype | None = None  # FSDP2's dtype, once sharded under autocast
        self._conditions: dict[str, Any] = {}  # what the header says of the trainer and the data
        self._kept_warmup: int | None = None  # a resumed run's, in steps, if it must not move
        self._step_under_way: int | None = None
        self._step_applied: int | None = None  # the last whose update began to change the weights
        self._train_loss = TrainingLoss(torch.device("cpu"))
        # Strategies that spawn their ranks bring back only the state dict.
        self.register_state_dict_post_hook(_attach_header)
        self.register_load_state_dict_pre_hook(_build_from_header)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """The `[batch, time, vocab]` logits of `[batch, time]` tokens."""
        if not hasattr(self, "model"):
            self.configure_model()
        if self._gathers_in is None:
            return self.model(tokens, positions)
        with torch.autocast(tokens.device.type, self._gathers_in):
            return self.model(tokens, positions)

    @property
    def _datamodule(self) -> object | None:
        try:
            return getattr(self.trainer, "datamodule", None)
        except RuntimeError:  # no Trainer has the module yet
            return None

    @property
    def data(self) -> TextData:
        data = self._datamodule
        if not isinstance(data, TextData):
            raise ZooError(
                "LanguageModel takes its vocabulary and length from its data. Give the Trainer a "
                "zoo.TextData as its datamodule."
            )
        return data

    @property
    def steps(self) -> int:
        """The optimiser steps of the whole fit."""
        return refusals.planned_steps(self.trainer)

    @property
    def rows_at_once(self) -> int:
        """The sequences in a micro-batch on each device."""
        return self.plan.rows_at_once(self.data, self.trainer.world_size)

    @property
    def lr(self) -> float:
        """The peak rate, where Lightning's Tuner looks for it."""
        return self.optimization.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._optimizer_given["lr"] = lr
        self.optimization = replace(self.optimization, lr=lr)
        self.hparams["optimizer"] = self.optimization.to_dict()

    @property
    def _fitting(self) -> bool:
        return self._datamodule is not None and self.trainer.state.fn == "fit"

    # Building

    def configure_callbacks(self) -> list[Callback]:
        """Builds the model: some callbacks copy its weights in `setup`, and only this is sooner."""
        refusals.require_supported(self.trainer, self)
        self._budget = None
        if not isinstance(self.trainer.strategy, ModelParallelStrategy):
            self.configure_model()
        return []

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            self._build_for_data()
        elif isinstance(self.model, FSDPModule):
            self.model.reshard()  # inference leaves some weights gathered, where no step sees them
            if self._gathers_in not in (None, precision.autocast_dtype(self.trainer)):
                raise ZooError(
                    f"This module is sharded for {self._gathers_in}. Load its checkpoint to use "
                    "another precision."
                )
        elif sharder := self._sharder(self.model.architecture):
            for block in self.model.blocks:
                sharder.block(block)
            sharder.root(self.model)

    def _build_for_data(self) -> None:
        architecture, init_from = self.settings.architecture(), self.settings.init_from
        source = interop.read(init_from) if init_from else None
        tokenizer = source.tokenizer() if source else None
        needs_data = not architecture.vocab_size or architecture.needs_length
        if needs_data or self._datamodule:
            if default := tokenizer or self._teachers_tokenizer():
                self.data.default_to(default)
            architecture = resolved_for_data(architecture, self.data.seq_len, self.data.tokenizer)
        architecture = architecture.resolved()
        if source:
            saved.require_same_weights("model.init_from", source.architecture, architecture)
            saved.require_same_architecture(
                "model.init_from", source.architecture, architecture, saved.TUNABLE
            )
        if self._datamodule:
            self._require_room(architecture)
        self._build(architecture, source.weights_for(architecture) if source else None)
        self.model.tokenizer = tokenizer

    def _require_room(self, architecture: Architecture) -> Budget:
        if self._budget is None:
            budget = Budget(
                self.trainer, self.data, self.settings, architecture, self.optimization.name
            )
            budget.require_fit()
            self._budget = budget
        return self._budget

    def _teachers_tokenizer(self) -> Tokenizer | None:
        try:
            return read_teacher(source).tokenizer() if (source := self.settings.teacher) else None
        except ZooError:
            if self._fitting:
                raise
            return None  # a checkpoint is scored without its teacher, which may be gone

    def _build(
        self, architecture: Architecture, weights: Iterable[tuple[str, Tensor]] | None = None
    ) -> None:
        sharder = self._sharder(architecture)
        place = sharder.block if sharder else lambda block: None
        with torch.device("cpu"):  # so that a seed gives the same weights on any device
            model = Transformer(architecture, self.seed, self.settings.kernel, place)
        if sharder:
            sharder.root(model)
        if weights is not None:
            load_weights(model, weights, new_routers=True)
        if self.settings.trainable is not None:
            freeze_all_but(model, self.settings.trainable)
        model.recompute = self.settings.recompute
        self.model = model
        self._update_hyperparameters()

    def _sharder(self, architecture: Architecture) -> Sharder | None:
        if self.device_mesh is None:
            return None
        mesh, device = self.device_mesh["data_parallel"], self.trainer.strategy.root_device
        self._gathers_in = precision.autocast_dtype(self.trainer)
        return Sharder(mesh, architecture, device, self._gathers_in)

    def _update_hyperparameters(self) -> None:
        """Give the loggers and checkpoints the settings with every default filled in."""
        settings = self.settings.to_dict() | self.model.architecture.to_dict()
        optimizer = self.optimization.to_dict()
        self.save_hyperparameters(settings | {"optimizer": optimizer, "seed": self.seed})

    @property
    def _optimization_in_effect(self) -> Optimization:
        kept = self._kept_warmup
        return self.optimization if kept is None else replace(self.optimization, warmup=kept)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._train_loss.require_finite()
        if self._step_applied == checkpoint["global_step"]:  # an exception cut the update short
            for key in ("optimizer_states", "lr_schedulers"):
                checkpoint.pop(key, None)
        checkpoint["zoo"] = self._header() | checkpoint.get("zoo", {})
        arguments = checkpoints.without_class_names(checkpoint["hyper_parameters"])
        checkpoint["hyper_parameters"] = {
            key: value for key, value in arguments.items() if key not in _FREE_ON_RESUMING
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "zoo" not in checkpoint:
            raise ZooError("This is not a checkpoint of zoo.LanguageModel.")
        header = checkpoints.filled_header(checkpoint["zoo"])
        self._train_loss = TrainingLoss(self.device, *header["train_loss"])
        self._step_applied = None
        if self._fitting:
            self._resume(header, checkpoint)
        elif self._datamodule:
            stored = restore_tokenizer(header["tokenizer"]) if header["tokenizer"] else None
            saved.require_same_tokenizer("the checkpoint", stored, self.data.tokenizer)
        if self._budget:
            self.plan = self._budget.plan(self.trainer.strategy, kept=Plan(**header["plan"]))
        self._adopt(header)

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: str | Path | IO, *args: Any, **kwargs: Any
    ) -> Self:
        """Lightning's, for any zoo checkpoint or a run's folder. Keywords replace its settings."""
        if not isinstance(checkpoint_path, str | Path) or is_remote(checkpoint_path):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        checkpoint = Checkpoint(checkpoint_path)
        contents, stored = checkpoint.joined(only_weights=True), saved.from_checkpoint(checkpoint)
        changes = {key: kwargs.pop(key) for key in kwargs.keys() & set(ARCHITECTURE)}
        architecture = stored.architecture.overridden(changes).resolved(stored.seq_len)
        optimizer = checkpoint.header["recipe"]["optimizer"] | (kwargs.pop("optimizer", None) or {})
        contents["hyper_parameters"] |= architecture.to_dict() | {"optimizer": optimizer}
        torch.save(contents, upgraded := io.BytesIO())
        upgraded.seek(0)
        return super().load_from_checkpoint(upgraded, *args, **kwargs)

    def _header(self) -> dict[str, Any]:
        if self._fitting and self._conditions:  # BatchSizeFinder may have changed them
            self._conditions = resuming.conditions(self.trainer, self.data, self.steps)
        model, conditions = self.model, self._conditions
        recipe = conditions.get("recipe", {}) | {
            "seed_everything": self.seed,
            "model": self.settings.to_dict() | model.architecture.to_dict(),
            "optimizer": self.optimization.to_dict(),
        }
        steps = recipe.get("trainer", {}).get("max_steps", 0)
        return conditions | {
            "format": checkpoints.FORMAT,
            "architecture": model.architecture.to_dict(),
            "routed": model.routed,
            "tokenizer": model.tokenizer and model.tokenizer.state(),
            "recipe": recipe,
            "record": None,
            "warmup_steps": self._optimization_in_effect.warmup_steps(steps),
            "plan": self.plan._asdict(),
            "train_loss": self._train_loss.totals.tolist(),
        }

    def _adopt(self, header: Mapping[str, Any]) -> None:
        """Check a header against the model, and take its tokenizer and whether routing is on."""
        stored, model = Architecture.from_dict(header["architecture"]), self.model
        saved.require_same_architecture("the checkpoint", stored, model.architecture, ["routing"])
        if [layer.blocks for layer in stored.all_layers()] == [x.blocks for x in model.layers]:
            model.routed = header["routed"]
        if model.tokenizer is None and header["tokenizer"]:
            model.tokenizer = restore_tokenizer(header["tokenizer"])
        if not self._fitting:
            self._conditions = {
                k: header[k] for k in ("directory", "prepared", "order", "recipe") if k in header
            }

    def _resume(self, header: dict[str, Any], checkpoint: Mapping[str, Any]) -> None:
        if "lr_schedulers" not in checkpoint:
            raise ZooError("The checkpoint holds only weights. Use it as model.init_from.")
        stored = header["recipe"]["optimizer"]
        resuming.require_same_order(header["order"], self._conditions["order"])
        resuming.require_unchanged(
            "seed_everything", header["recipe"]["seed_everything"], self.seed
        )
        if not self.trainer.strategy.restore_checkpoint_after_setup:  # else the optimiser exists
            self.optimization = replace(self.optimization, name=stored["name"])
        name = self._optimizer_given.get("name", self.optimization.name)
        resuming.require_unchanged("optimizer.name", stored["name"], name)
        self.optimization = optimization_of(stored | self._optimizer_given)
        step = checkpoint["global_step"]
        self._kept_warmup = schedule.warmup_on_resuming(self.optimization, header, step, self.steps)
        self._update_hyperparameters()


def _attach_header(module: LanguageModelBase, _: Any, __: str, metadata: dict[str, Any]) -> None:
    if hasattr(module, "model"):
        metadata["zoo"] = module._header()


def _build_from_header(
    module: LanguageModelBase,
    weights: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *rest: Any,
) -> None:
    header = metadata.get("zoo")
    if not hasattr(module, "model"):
        if header is None:
            module.configure_model()
        else:
            length = header["order"]["seq_len"] if "order" in header else 2048
            vocab_size = header["architecture"]["vocab_size"]
            module._build(module.settings.architecture().resolved(length, vocab_size))
    for name in unused_routers(module, [name.removeprefix(prefix) for name in weights]):
        weights.pop(prefix + name, None)
    if header and header["architecture"] == module.model.architecture.to_dict():
        module._adopt(header)
