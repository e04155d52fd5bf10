"""The dtypes that a Trainer's precision means."""

import torch
from lightning.pytorch import Trainer

_DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


def compute_dtype(trainer: Trainer) -> torch.dtype:
    return _DTYPES[str(trainer.precision).partition("-")[0]]


def autocast_dtype(trainer: Trainer) -> torch.dtype | None:
    """None where the weights themselves are cast."""
    return None if str(trainer.precision).endswith("-true") else compute_dtype(trainer)


def weight_dtype(trainer: Trainer) -> torch.dtype:
    return torch.float32 if autocast_dtype(trainer) else compute_dtype(trainer)
