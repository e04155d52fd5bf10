"""One rule for all weights, drawn so that a variant's shapes never disturb the other weights."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

STD = 0.02


@contextmanager
def seeded(seed: int, part: str, device: torch.device | None = None) -> Iterator[None]:
    """Give a named part of the model a random stream of its own."""
    digest = hashlib.sha256(f"{seed} {part}".encode()).digest()
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(int.from_bytes(digest[:8]))
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(int.from_bytes(digest[:8]))
        yield


def initialise(module: nn.Module) -> None:
    """Matrices and tables are normal, biases are zero, and norms and vectors stay as built."""
    for part in module.modules():
        if isinstance(part, nn.RMSNorm | nn.LayerNorm):
            continue
        for name, weight in part.named_parameters(recurse=False):
            if name == "bias":
                nn.init.zeros_(weight)
            elif weight.dim() >= 2:
                nn.init.normal_(weight, std=STD)
