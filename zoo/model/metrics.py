"""Language-modelling metrics, weighted by token however batches and ranks divide the text."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric


class TokenLoss(Metric):
    """Loss, perplexity, bits per byte, and loss at each position of the sequence."""

    full_state_update = False
    nats: Tensor
    tokens: Tensor
    text_bytes: Tensor
    hits: Tensor

    def __init__(self, seq_len: int, accuracy: bool = False, ranks: int = 1) -> None:
        # One device may score alone while a process group from an earlier fit still exists.
        super().__init__(compute_with_cache=False, sync_on_compute=ranks > 1)
        self.accuracy = accuracy
        shapes = {"nats": [seq_len], "tokens": [seq_len], "text_bytes": [], "hits": []}
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(
        self,
        losses: Tensor,
        targets: Tensor,
        target_bytes: Tensor | None = None,
        guesses: Tensor | None = None,
    ) -> None:
        if guesses is not None:
            self.hits += (guesses == targets).sum()
        self.nats += losses.sum(dim=0, dtype=torch.float64)
        self.tokens += (targets >= 0).sum(dim=0)
        if target_bytes is not None:
            self.text_bytes += target_bytes.sum()

    def compute(self) -> dict[str, Tensor]:
        loss = self.nats.sum() / self.tokens.sum()
        return {
            **({"accuracy": self.hits / self.tokens.sum()} if self.accuracy else {}),
            "loss": loss,
            "perplexity": loss.exp(),
            "bits_per_byte": self.nats.sum() / math.log(2) / self.text_bytes,
            "nats_by_position": self.nats.clone(),
            "tokens_by_position": self.tokens.clone(),
        }
