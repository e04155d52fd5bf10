"""Fit each new layer to what the old one gives. No gradient passes between layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.conversion.passes import Exercise, Text, exercises
from zoo.errors import ZooError
from zoo.model import Transformer
from zoo.model.network import Block
from zoo.progress import tracked

Autocast = Callable[[], AbstractContextManager[object]]

_BETAS = 0.8, 0.95  # short memories, for a fit of a hundred steps
_WARMUP = 3
_UNTRAINED = 8  # how much faster a weight moves that has no trained start


def fit(
    old: Transformer,
    new: Transformer,
    rates: Mapping[int, Mapping[nn.Parameter, float]],
    text: Iterator[Text],
    steps: int,
    autocast: Autocast,
    routers_only: bool = False,
) -> None:
    """`rates` has the weights to fit, by layer. Routers alone learn from full attention."""
    optimizers = {
        number: torch.optim.Adam(
            [{"params": [weight], "peak": rate} for weight, rate in weights.items()],
            betas=_BETAS,
            eps=1e-15,  # gradients of a mean over so many numbers are small
            fused=True,
        )
        for number, weights in rates.items()
    }
    new.requires_grad_(False).train()
    for weight in (weight for weights in rates.values() for weight in weights):
        weight.requires_grad_()
    for step in tracked(range(steps), "Fitting the routers" if routers_only else "Fitting"):
        share = min((step + 1) / _WARMUP, 1 - step / steps)
        with autocast():
            for exercise in exercises(old, new, next(text)):
                if optimizer := optimizers.get(exercise.number):
                    _step(exercise, optimizer, share, routers_only)
    new.requires_grad_(False).eval()
    if not all(weight.isfinite().all() for weights in rates.values() for weight in weights):
        raise ZooError("The fit diverged. Try a lower convert.lr.")


def _step(exercise: Exercise, optimizer: torch.optim.Optimizer, share: float, dense: bool) -> None:
    auxiliary: dict[str, Tensor] = {}
    given = exercise.attempt(losses=auxiliary, warming_up=dense)
    loss = sum(auxiliary.values(), F.mse_loss(given.float(), exercise.wanted.float()))
    with torch.autocast(given.device.type, enabled=False):
        if loss.requires_grad:
            loss.backward()
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share
        optimizer.step()
    optimizer.zero_grad()


def rates_for(block: Block, drawn: Mapping[str, Tensor], lr: float) -> dict[nn.Parameter, float]:
    """A rate for each weight of its attention and router. `drawn` has their random starts."""
    rates = {}
    for name, weight in block.named_parameters():
        if name.startswith(("attention.", "attention_conv.", "router.")):
            usual = weight.size(-1) ** -0.5 if weight.dim() > 1 else 1.0
            untrained = name in drawn and torch.equal(weight, drawn[name])
            size = _UNTRAINED * usual if untrained else float(weight.square().mean().sqrt())
            rates[weight] = lr * (size or usual)
    return rates
