"""Fit each new layer to what the old one gives. No gradient passes between layers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from zoo.conversion.passes import Exercise, Text, exercises
from zoo.errors import ZooError
from zoo.model import Transformer
from zoo.model.network import Block
from zoo.progress import tracked

Rates = Mapping[int, Mapping[nn.Parameter, float]]

_BETAS = 0.6, 0.95  # short memories, for a fit of a hundred steps
_WARMUP = 3
_UNTRAINED = 8  # how much faster a weight moves that has no trained start


class Fit:
    """Some weights of the new model, on their way to the original's outputs.

    Args:
        rates: By layer, each weight with its peak rate.
        text: Batches, without end.
        autocast: Gives the context of the passes.
    """

    def __init__(
        self,
        old: Transformer,
        new: Transformer,
        rates: Rates,
        text: Iterator[Text],
        autocast: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.old, self.new, self.rates, self.text, self.autocast = old, new, rates, text, autocast

    def routers(self, steps: int) -> None:
        """They learn alone, from full attention."""
        rates = {}
        for number, own in self.rates.items():
            router = self.new.blocks[number].router
            if weights := [] if router is None else list(router.parameters()):
                rates[number] = {weight: own[weight] for weight in weights}
        self._train(rates, steps, "Fitting the routers", warming_up=True)

    def layers(self, steps: int) -> None:
        """A layer that ends up worse on new text goes back to its start, which may be exact."""
        if not steps:
            return
        trial = next(self.text)
        before = self._errors(trial)
        starts = {weight: weight.clone() for own in self.rates.values() for weight in own}
        # The further a layer has to go, the longer its steps.
        rates = {
            number: {weight: rate * min(1, before[number]) ** 0.5 for weight, rate in own.items()}
            for number, own in self.rates.items()
        }
        self._train(rates, steps, "Fitting the layers", warming_up=False)
        for number, error in self._errors(trial).items():
            if not math.isfinite(error):
                raise ZooError(f"The fit of layer {number} diverged. Try a lower convert.rate.")
            for weight in self.rates[number] if error >= before[number] else ():
                weight.copy_(starts[weight])

    def _errors(self, text: Text) -> dict[int, float]:
        found = exercises(self.old, self.new, text)
        return {each.number: each.error().item() for each in found if each.number in self.rates}

    def _train(self, rates: Rates, steps: int, description: str, warming_up: bool) -> None:
        optimizers = {number: _adam(own) for number, own in rates.items()}
        self.new.train()
        for weight in (weight for own in rates.values() for weight in own):
            weight.requires_grad_()
        for step in tracked(range(steps), description):
            share = min((step + 1) / _WARMUP, 1 - step / steps)
            with self.autocast(), torch.enable_grad():
                for exercise in exercises(self.old, self.new, next(self.text)):
                    if optimizer := optimizers.get(exercise.number):
                        _step(exercise, optimizer, share, warming_up)
        self.new.requires_grad_(False).eval()


def _adam(rates: Mapping[nn.Parameter, float]) -> torch.optim.Optimizer:
    groups = [{"params": [weight], "peak": rate} for weight, rate in rates.items()]
    return torch.optim.Adam(groups, betas=_BETAS, eps=1e-15, fused=True)  # a mean's are small


def _step(exercise: Exercise, optimizer: torch.optim.Optimizer, share: float, dense: bool) -> None:
    auxiliary: dict[str, Tensor] = {}
    loss = exercise.error(losses=auxiliary, warming_up=dense) + sum(auxiliary.values())
    with torch.autocast(loss.device.type, enabled=False):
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
