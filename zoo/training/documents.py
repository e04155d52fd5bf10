"""Each document's validation loss, to compare models that do not vary with the seed."""

from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer


class DocumentLosses(Callback):
    """`latest` has the nats and the tokens of each document, in an order that all runs share."""

    def __init__(self) -> None:
        self.latest: list[list[float]] = []

    def on_validation_epoch_start(self, trainer: Trainer, module: Any, /) -> None:
        self._parts: list[tuple[int, float, int]] = []

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, losses: Any, batch: Any, /, *_: Any
    ) -> None:
        if "documents" not in batch:  # a probe has none
            return
        counted = batch["targets"] >= 0
        documents, places, tokens = torch.unique(
            batch["documents"][counted], return_inverse=True, return_counts=True
        )
        nats = torch.zeros_like(tokens, dtype=torch.float64)
        nats.index_add_(0, places, losses[counted].double())
        self._parts += zip(documents.tolist(), nats.tolist(), tokens.tolist(), strict=True)

    def on_validation_epoch_end(self, trainer: Trainer, module: Any, /) -> None:
        of_ranks: list[Any] = [self._parts] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(of_ranks, self._parts)
        totals: dict[int, list[float]] = defaultdict(lambda: [0.0, 0])
        for document, nats, tokens in (part for parts in of_ranks for part in parts):
            totals[document][0] += nats
            totals[document][1] += tokens
        if not trainer.sanity_checking:
            self.latest = [totals[key] for key in sorted(totals)]
