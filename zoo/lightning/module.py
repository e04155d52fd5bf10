"""The LightningModule. It runs the same in anyone's Trainer as under `zoo fit`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from zoo.data.datamodule import TextData
from zoo.errors import ZooError
from zoo.lightning import choices, precision, refusals, resuming, schedule
from zoo.lightning.base import LanguageModelBase
from zoo.lightning.checkpoint_io import AtomicIO
from zoo.lightning.ranks import on_first_rank
from zoo.lightning.scores import HeldOutScores, TrainingLoss
from zoo.lightning.settings import require_room_for_tokens, require_sparse
from zoo.lightning.sharding import unsynced
from zoo.lightning.teacher import Teacher, read_teacher, require_same_tokens
from zoo.model import Architecture
from zoo.model.checking import soundness
from zoo.model.measuring.cost import measure
from zoo.model.metrics import TokenLoss
from zoo.model.optimizers import clip, unsaid_divisions
from zoo.model.weights import require_matches
from zoo.storage import saved


class LanguageModel(LanguageModelBase):
    """A transformer around any attention, trained on a `zoo.TextData`.

    The other keywords are a recipe's `model` section. The weights are made when the module first
    meets its data, which brings the vocabulary, the tokenizer and the length.

    Args:
        optimizer: A recipe's `optimizer` section. On resuming, it overrides the checkpoint's.
        seed: Decides the initial weights and any dropout. Default: `seed_everything`'s, or 0.

    Attributes:
        model: The transformer, as `zoo.load` would give it.
        latest: The newest value of each logged scalar.
        loss_by_position: The mean loss at each position, in the newest validation or test.
        kernels: The back end of each kind of layer.
        decodes: Whether its cache gives the logits of a full pass, so that its size is a cost.
        plan: The micro-batch that suits the device's memory, and how often shards sync.
        kept_kernels: Back ends to use without a new choice, such as a resumed run's.
        shows_every_loss: Whether callbacks get `train/loss`, which costs a millisecond a step.
    """

    shows_every_loss = True
    decodes = True
    _teacher: Teacher | None = None  # during a fit

    @property
    def compute_dtype(self) -> torch.dtype:
        return precision.compute_dtype(self.trainer)

    @property
    def _ddp(self) -> DistributedDataParallel | None:
        wrapper = self.trainer.strategy.model
        return wrapper if isinstance(wrapper, DistributedDataParallel) else None

    @property
    def tokens_per_step(self) -> int:
        return self.data.batch_size * self.trainer.accumulate_grad_batches * self.data.seq_len

    def setup(self, stage: str) -> None:
        trainer, fitting = self.trainer, stage == "fit"
        refusals.require_supported(trainer, self)
        refusals.require_ranks_as_asked(trainer)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicIO()
        self.configure_model()
        if stage == "predict":
            return
        data, architecture = self.data, self.model.architecture
        self._share_tokenizer(data)
        self.plan = self._require_room(architecture).plan(trainer.strategy)
        if fitting:
            require_sparse(architecture, data.seq_len)
            if self.settings.trainable is not None:
                require_matches(self.model, self.settings.trainable)
            self._train_loss, self._kept_warmup = TrainingLoss(self.device), None
            self._step_under_way = self._step_applied = None
            self.latest, self.loss_by_position = {}, []
            self._auxiliary: dict[str, list[Tensor]] = {}  # each micro-batch's share of a step
            self._teacher = self._load_teacher()
        else:
            data.require_held_out("test" if stage == "test" else "val")
        self._require_sound(fitting)
        if fitting or not self._conditions:
            self._conditions = resuming.conditions(trainer, data, self.steps if fitting else 0)
        self._choose_how_to_run(fitting)

    def _share_tokenizer(self, data: TextData) -> None:
        own = self.model.tokenizer
        if default := own or self._teachers_tokenizer():
            data.default_to(default)
        saved.require_same_tokenizer("the model", own, data.tokenizer)
        require_room_for_tokens(self.model.architecture, data.tokenizer)
        self.model.tokenizer = data.tokenizer

    def _load_teacher(self) -> Teacher | None:
        settings, device = self.settings, self.trainer.strategy.root_device
        if not settings.teacher:
            return None
        stored = read_teacher(settings.teacher)
        require_same_tokens(stored, self.data.tokenizer)
        self._require_true_scores(stored.as_it_ended)
        dtype = precision.weight_dtype(self.trainer)
        return Teacher(settings.teacher, settings.teacher_weight, settings.kernel, device, dtype)

    def _require_true_scores(self, architecture: Architecture) -> None:
        """Refuse a design whose loss would mislead, as one that reads the future.

        It is checked on the run's own device, which may be the only kind that a plugin supports.
        """
        device, data = self.trainer.strategy.root_device, self.data
        cast = precision.autocast_dtype(self.trainer) is None
        soundness.require_for_scores(
            architecture,
            device,
            data.seq_len,
            self.compute_dtype,
            cast=cast,
            masked=data.mask_documents,
        )

    def _require_sound(self, fitting: bool) -> None:
        architecture = self.model.architecture
        self._require_true_scores(architecture)
        if not fitting:
            return
        device, dtype = self.trainer.strategy.root_device, self.compute_dtype
        if self.plan.rows and not self.data.micro_batch_size:
            soundness.require_for_any_micro_batch(architecture, device, dtype)
        notes = soundness.slow_paths(architecture, device, dtype)
        fault = soundness.decoding_fault(architecture, device, self.data.seq_len, dtype)
        self.decodes = fault is None
        if fault:
            notes.append(f"{fault} It will not generate, and reports will give it no cache size.")
        if self.optimization.name == "muon" and self.optimization.by_head:
            notes += unsaid_divisions(self.model)
        if self.trainer.is_global_zero:
            for note in notes:
                logging.getLogger("zoo").warning(note)

    def _choose_how_to_run(self, fitting: bool) -> None:
        data, model, ranks = self.data, self.model, self.trainer.world_size
        self.cost = measure(
            model.architecture, data.seq_len, self.settings.trainable if fitting else None
        )
        choose = partial(
            choices.choose_kernels,
            self.settings.kernel,
            model.architecture,
            self.cost,
            self.kept_kernels,
            batch=self.rows_at_once,
            length=data.seq_len,
            device=self.device,
            dtype=self.compute_dtype,
            documents=data.mask_documents,
            inference=not fitting,
        )
        self.kernels = on_first_rank(self.trainer.strategy, choose)
        if fitting and not model.compiled:
            flops = self.cost.flops_per_token * self.tokens_per_step * self.steps / ranks
            if choices.compiles(self.settings.compile, self.device, flops):
                model.compile_blocks()
        model.kernels = {kind: choice.name for kind, choice in self.kernels.items()}

    def teardown(self, stage: str) -> None:
        """Forget the kernels, which were chosen for training and need not suit decoding."""
        self.model.kernels, self.model.progress = {}, 1.0
        self._teacher = self._budget = None

    # Training

    def configure_optimizers(self) -> OptimizerLRScheduler:
        replicas = self._ddp and self._ddp.process_group
        optimizer = self.optimization.build(self, self.compute_dtype, replicas)
        scheduler = schedule.Schedule(optimizer, self._schedule)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _schedule(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimization_in_effect.prepare(optimizer, self.global_step, self.steps)

    def _begin_step(self) -> None:
        """`training_step` calls this, as a subclass may replace `on_train_batch_start`."""
        trainer, step = self.trainer, self.global_step
        if not self._conditions:
            raise ZooError("A subclass's setup must call super().setup(stage).")
        if self._step_under_way is None:
            self.data.require_own(trainer.train_dataloader, "train")
            refusals.require_on_course(trainer)
        if step == 0:  # LearningRateFinder leaves its last rate in the optimiser
            for config in trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, schedule.Schedule):
                    config.scheduler.step()
        self._step_under_way = step
        self._clear_gradients()
        self._auxiliary = {}
        architecture = self.model.architecture
        full_after = architecture.routing and architecture.routing.full_after
        self.model.routed = architecture.routed and step < round(self.steps * (full_after or 1))
        self.model.progress = step / self.steps
        # A variant with dropout draws the same numbers after a resume, with no state to save.
        seed = hash((self.seed, step, self.global_rank))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _clear_gradients(self) -> None:
        """Views of DDP's buckets are kept, or the micro-batches would allocate a second set."""
        ddp = self._ddp
        views = ddp is not None and ddp.gradient_as_bucket_view and not ddp.find_unused_parameters
        self.trainer.optimizers[0].zero_grad(set_to_none=not views)
        if views:
            for weight in self.parameters():
                if not weight.requires_grad:  # frozen since the last step, so it must not decay
                    weight.grad = None

    def training_step(self, batch: Mapping[str, Tensor]) -> Tensor:
        if self._step_under_way != self.global_step:
            self._begin_step()
        trainer, accumulated = self.trainer, self.trainer.accumulate_grad_batches
        rows_of_step = self.data.batch_size * accumulated // trainer.world_size
        targets = batch["targets"]
        # This rank's targets in the whole step. Every row has equally many.
        count = (targets >= 0).sum() * rows_of_step // len(targets)
        *earlier, last = self._micro_batches(batch)
        with unsynced(self.model) if self.plan.syncs_once else nullcontext():
            for part in earlier:  # Lightning runs the last one backward, and only then syncs DDP
                loss = self._total_loss(part) / count
                with torch.autocast(self.device.type, enabled=False):
                    trainer.strategy.backward(loss, None)
            return self._total_loss(last) / count * accumulated  # which Lightning divides by

    def _micro_batches(self, batch: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        size = self.rows_at_once
        for first in range(0, len(batch["tokens"]), size):
            yield {key: value[first : first + size] for key, value in batch.items()}

    def _total_loss(self, part: Mapping[str, Tensor]) -> Tensor:
        tokens, positions = part["tokens"], part.get("positions")
        lesson = self._teacher and self._teacher.lesson(tokens, positions)
        loss = self.model(tokens, positions, part["targets"], lesson=lesson)
        self._train_loss.add(loss.each, part["targets"])
        share = tokens.numel() * self.trainer.world_size / self.tokens_per_step
        for name, value in loss.auxiliary.items():
            self._auxiliary.setdefault(name, []).append(value.float() * share)
        return loss.total

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Lightning calls this after `training_step`, where it would erase the micro-batches."""
        if self._step_under_way != self.global_step:  # a subclass has its own training step
            super().optimizer_zero_grad(*args, **kwargs)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        params = [p for group in optimizer.param_groups for p in group["params"]]
        self._step_applied = self.global_step
        self._grad_norm = clip(params, gradient_clip_val, gradient_clip_algorithm or "norm")
        if self.trainer.scaler is None:  # a loss scaler would skip such a step
            self._train_loss.note_unless_finite(self._grad_norm, self.global_step + 1)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Logs here, so that callbacks and checkpoints see a step together with its numbers."""
        super().optimizer_step(*args, **kwargs)
        trainer, step = self.trainer, self.global_step + 1
        loss = self._train_loss.end_step(step, trainer.world_size)
        if self.shows_every_loss:
            self._show({"train/loss": loss})
        if not self.logs_at(step):
            return
        self._train_loss.require_finite()
        self._train_loss.totals.zero_()
        tokens = step * self.tokens_per_step
        scalars = {
            "train/loss": loss.item(),
            "train/lr": trainer.optimizers[0].param_groups[0]["lr"],
            "train/grad_norm": self._grad_norm.item(),
            "train/tokens": tokens,
            "train/passes": tokens / self.data.train_tokens,
        }
        for name, values in sorted(self._auxiliary.items()):
            mean = trainer.strategy.reduce(torch.stack(values).sum())
            scalars[f"train/auxiliary/{name}"] = float(mean)
        self.report(scalars, step)
        self._show({key: value for key, value in scalars.items() if key != "train/loss"})
        self._show({"loss": scalars["train/loss"]}, prog_bar=True)

    def logs_at(self, step: int) -> bool:
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return step == self.steps or (every > 0 and step % every == 0)

    def report(self, scalars: Mapping[str, float], step: int) -> None:
        """Send to every logger. `log` counts steps from 0, and can lose count on resuming."""
        self.latest |= scalars
        for logger in self.loggers:
            logger.log_metrics(dict(scalars), step)
            logger.save()

    def _show(self, scalars: Mapping[str, Tensor | float], **options: Any) -> None:
        """Give to callbacks and progress bars, and by default to no logger."""
        if not self.trainer.barebones:
            tensors = {k: torch.as_tensor(v, dtype=torch.float64) for k, v in scalars.items()}
            self.log_dict(tensors, **{"logger": False, **options})

    # Validation and test

    def on_validation_epoch_start(self) -> None:
        trainer, data = self.trainer, self.data
        if trainer.state.fn == "fit":
            self._train_loss.require_finite()
        role, sets = ("test", data.test_names) if trainer.testing else ("val", data.val_names)
        data.require_own(getattr(trainer, f"{role}_dataloaders"), *(f"{role}/{s}" for s in sets))
        with trainer.precision_plugin.forward_context():
            soundness.require_causal_as_trained(self.model, data.seq_len, self.compute_dtype)
        metric = partial(TokenLoss, data.seq_len, bool(data.probe), trainer.world_size)
        self._scores = HeldOutScores(role, sets, lambda: metric().to(self.device))

    def validation_step(
        self, batch: Mapping[str, Tensor], _: int, dataloader_idx: int = 0
    ) -> Tensor:
        """Gives each token's loss."""
        each = []
        for part in self._micro_batches(batch):
            # Weights that FSDP2 gathers in inference mode, as under NCCL, could never train again.
            with torch.inference_mode(False), torch.no_grad():
                losses = self.model(part["tokens"], part.get("positions"), part["targets"]).each
                guesses = self.model(part["tokens"]).argmax(dim=-1) if self.data.probe else None
            self._scores.add(dataloader_idx, part, losses, guesses)
            each.append(losses)
        return torch.cat(each)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        scalars, by_range, self.loss_by_position = self._scores.compute()
        if self.trainer.state.fn == "fit":
            self.report(scalars | by_range, self.global_step)
            self._show({"val": scalars["val/loss"]}, prog_bar=True)
            self._show(scalars)
        else:  # what `log` gives the loggers is what `validate` and `test` return
            self.latest |= scalars | by_range
            self._show(scalars, logger=None)

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end
