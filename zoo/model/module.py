"""The one LightningModule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from zoo.model.architecture import Architecture
from zoo.model.metrics import TokenLoss
from zoo.model.optimizers import Optimization
from zoo.model.transformer import Transformer

DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class ModelSettings(Architecture):
    """The model, and how it is run.

    Args:
        init_from: Start from the weights of anything that `zoo.load` reads, with its shape and
            tokenizer as the defaults.
        kernel: `auto`, a back end's name, or a list of them in order of preference.
        compile: Use torch.compile. `auto` does so when the run is long enough to repay it.
        recompute: Activation checkpointing: less memory for about a third more time.
    """

    init_from: str | None = None
    kernel: str | list[str] = "auto"
    compile: bool | Literal["auto"] = "auto"
    recompute: bool = False

    def architecture(self) -> Architecture:
        return Architecture(**{f.name: getattr(self, f.name) for f in fields(Architecture)})


class LanguageModel(LightningModule):
    """Trains a `Transformer`. One batch is one optimiser step, whatever the micro-batch size.

    Steps therefore mean the same to the schedule, the logs, validation and checkpoints on any
    number of devices.

    Attributes:
        kernels: The back end for `full` layers and for `routed` ones, set before training.
        scores: By set, the last validation's or test's metrics. The set "" is all of them.
    """

    model: Transformer

    def __init__(
        self,
        architecture: Architecture,
        optimization: Optimization,
        *,
        seq_len: int,
        held_out: Sequence[str],
        micro_batch_size: int | None = None,
        seed: int = 0,
        compiled: bool = False,
        recompute: bool = False,
        accuracy: bool = False,
    ) -> None:
        super().__init__()
        self.architecture, self.optimization = architecture, optimization
        self.micro_batch_size, self.seed = micro_batch_size, seed
        self.compiled, self.recompute = compiled, recompute
        self.kernels: dict[str, str] = {}
        self.train_loss = TokenLoss(seq_len)
        self.held_out = list(held_out)
        self.held_out_loss: Any = nn.ModuleList(
            TokenLoss(seq_len, accuracy) for _ in range(len(held_out) + 1)
        )
        self.scores: dict[str, dict[str, Tensor]] = {}
        self.grad_norm = torch.zeros(())
        self.first_bad_step = torch.zeros((), dtype=torch.long)  # 0 while all is finite

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[str(self.trainer.precision).partition("-")[0]]

    def configure_model(self) -> None:
        with torch.device("cpu"):  # so that a seed gives the same weights on any device
            self.model = Transformer(self.architecture, self.seed, place=self._place)
        self._place(self.model)
        self.model.kernel = self.kernels.get("full", "auto")
        self.model.routed_kernel = self.kernels.get("routed")
        self.model.recompute = self.recompute
        if self.compiled:
            self.model.compile_blocks()

    def _place(self, part: nn.Module) -> None:
        if self.device_mesh is not None:
            from torch.distributed.fsdp import fully_shard

            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(self.model, self.compute_dtype)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        step, steps = self.global_step, self.trainer.max_steps
        self.trainer.optimizers[0].zero_grad()
        self.optimization.prepare(self.trainer.optimizers[0], step, steps)
        if policy := self.architecture.routing:
            self.model.routed = policy.full_after is None or step < round(policy.full_after * steps)
        # A variant with dropout draws the same numbers after a resume, with no state to save.
        seed = hash((self.seed, step, self.global_rank))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def training_step(self, batch: Mapping[str, Tensor]) -> Tensor:
        rows = len(batch["tokens"])
        size, count = self.micro_batch_size or rows, (batch["targets"] >= 0).sum()
        for first in range(0, rows, size):
            part = {key: value[first : first + size] for key, value in batch.items()}
            loss = self._score(part, self.train_loss) / count
            self._note_unless_finite(loss)
            if first + size < rows:  # Lightning runs the last one, and only then syncs the ranks
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(loss, None)
        return loss

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Lightning calls this after `training_step`, which would erase the micro-batches."""

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        params = [p for group in optimizer.param_groups for p in group["params"]]
        grads = [p.grad for p in params if p.grad is not None]
        norm: Any = nn.utils.get_total_norm(grads, foreach=True)
        if gradient_clip_val:
            nn.utils.clip_grads_with_norm_(params, gradient_clip_val, norm, foreach=True)
        self.grad_norm = norm if self.device_mesh is None else norm.full_tensor()
        if getattr(self.trainer.precision_plugin, "scaler", None) is None:  # else it skips the step
            self._note_unless_finite(self.grad_norm)

    def _note_unless_finite(self, value: Tensor) -> None:
        """Stays on the device, so that the host need not wait for each step."""
        first = self.first_bad_step.to(value.device)
        self.first_bad_step = first.where(value.isfinite() | (first > 0), self.global_step + 1)

    def validation_step(self, batch: Mapping[str, Tensor], _: int, dataloader_idx: int = 0) -> None:
        # Compiling a second graph would take longer than the evaluations that it speeds up.
        with torch.compiler.set_stance("force_eager"):
            self._score(batch, self.held_out_loss[0], self.held_out_loss[1 + dataloader_idx])

    def on_validation_epoch_end(self) -> None:
        self.scores = {}
        for name, metric in zip(["", *self.held_out], self.held_out_loss, strict=True):
            self.scores[name] = metric.compute()
            metric.reset()
        prefix = "test" if self.trainer.testing else "val"
        for name in ("loss", "perplexity", "bits_per_byte"):  # for callbacks that monitor them
            self.log(f"{prefix}/{name}", self.scores[""][name], logger=False)

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def _score(self, batch: Mapping[str, Tensor], *metrics: TokenLoss) -> Tensor:
        total, each = self.model(batch["tokens"], batch.get("positions"), batch["targets"])
        guesses = self.model(batch["tokens"]).argmax(dim=-1) if metrics[0].accuracy else None
        for metric in metrics:
            metric.update(each, batch["targets"], batch.get("target_bytes"), guesses)
        return total
