"""An estimate of the memory that a model takes on one device, made without allocating it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from zoo.attention.indexing import loss_bytes
from zoo.model.architecture import Architecture
from zoo.model.loss import head_bytes
from zoo.model.measuring.rehearsal import Rehearsal, rehearse
from zoo.model.network import Network
from zoo.model.optimizers import by_role
from zoo.model.weights import freeze_all_but


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes, if it runs uncompiled.

    Args:
        architecture: The model's, already resolved.
        seq_len: Tokens in a row.
        most_rows: The largest micro-batch that will be asked about.
        device: Where it will run.
        dtype: The dtype of its matrix products.
        weight_dtype: The dtype of its weights and the optimiser's state.
        masked: Whether rows hold several documents.
        trainable: Patterns of the weights that learn. None is all, and an empty list is inference.
        recompute: Whether activation checkpointing is on.
        muon: Whether matrices have one moment, not two.
        taught: Whether the head reads a teacher's logits too.
    """

    architecture: Architecture
    seq_len: int
    most_rows: int
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    masked: bool = False
    trainable: Sequence[str] | None = None
    recompute: bool = False
    muon: bool = False
    taught: bool = False

    @property
    def at_a_glance(self) -> int:
        """A generous bound from the sizes alone, which spares the estimate if memory is ample."""
        sizes = self.architecture
        attention = sizes.n_heads * (sizes.head_width + self.seq_len)
        width = sizes.n_layers * (sizes.d_model + int(sizes.ffn_dim) + attention)
        rows = self.most_rows * self.seq_len + sizes.d_model
        return 64 * rows * (width + (sizes.vocab_size or 0))

    @property
    def weights(self) -> int:
        return _bytes(self._skeleton)

    @property
    def gradients(self) -> int:
        return sum(p.nbytes for p in self._skeleton.parameters() if p.requires_grad)

    @property
    def state(self) -> int:
        """The weights, their gradients and the optimiser's moments."""
        matrices = by_role(self._skeleton)["matrix"] if self.muon else []
        return (
            self.weights
            + 3 * self.gradients
            - sum(p.nbytes for _, p in matrices if p.requires_grad)
        )

    @property
    def largest_block(self) -> int:
        return max(map(_bytes, self._skeleton.blocks))

    @property
    def outside_blocks(self) -> int:
        return self.weights - _bytes(self._skeleton.blocks)

    def passes(self, rows: int) -> int:
        """What a micro-batch needs while it runs: activations, cast weights and the head's room."""
        found, weight = self._rehearsed, self._skeleton.head_weight
        one, many = found[1], found[max(found)]
        along = (rows - 1) / max(1, max(found) - 1)
        peak = one.peak_bytes + (many.peak_bytes - one.peak_bytes) * along
        kept = one.kept_bytes + (many.kept_bytes - one.kept_bytes) * along
        head = head_bytes(weight, rows * self.seq_len, self.device, self.dtype, self.taught)
        indexer = loss_bytes(rows * one.index_scores, self.device) if self._learns else 0
        return round(max(peak + indexer, kept + head))

    @property
    def _learns(self) -> bool:
        return self.trainable is None or bool(self.trainable)

    @cached_property
    def _skeleton(self) -> Network:
        try:
            return self._built(self.architecture, torch.device("meta"))
        except Exception:  # a plugin looks at its weights as it draws them. Other faults recur
            return self._built(self.architecture, torch.device("cpu"))

    @cached_property
    def _rehearsed(self) -> dict[int, Rehearsal]:
        """By the number of rows: one and more, between which `passes` interpolates."""
        if self._skeleton.device.type == "meta":
            try:
                return self._rehearse(self._skeleton, self.most_rows)
            except Exception:  # it needs data, so a few of its layers get some
                pass
        few = replace(self.architecture.shallow(2), vocab_size=256)
        return self._rehearse(self._built(few, self.device), min(2, self.most_rows))

    def _rehearse(self, model: Network, most: int) -> dict[int, Rehearsal]:
        """If `model` has only some of the layers, what it keeps is scaled up to all of them."""
        found = {n: rehearse(model, n, self.seq_len, self.dtype, self.masked) for n in {1, most}}
        if not self._learns:
            return found
        for each in found.values():
            more = round(each.kept_bytes * (self.architecture.n_layers / len(model.blocks) - 1))
            each.peak_bytes += more
            each.kept_bytes += more
        return found

    def _built(self, architecture: Architecture, device: torch.device) -> Network:
        with torch.device("meta" if device.type == "meta" else "cpu"):
            model = Network(architecture).to(device, self.weight_dtype)
        if self.trainable is not None:
            freeze_all_but(model, self.trainable)
        model.recompute = self.recompute
        return model.train(self._learns)


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
