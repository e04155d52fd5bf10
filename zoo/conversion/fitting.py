"""Fit the new layers to the original: each to its own old layer, and then all to its logits."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.conversion.passes import Text, divergence, layer_pairs
from zoo.errors import ZooError
from zoo.model import Transformer
from zoo.model.network import Block
from zoo.progress import tracked

Rates = Mapping[int, Mapping[str, float]]
"""By layer, the peak rate of each weight that is fitted."""

_WARMUP = 4  # steps
_UNTRAINED = 8  # how much faster a weight moves that has no trained start
_ALONE_BETAS, _TOGETHER_BETAS = (0.6, 0.95), (0.9, 0.99)
_TOGETHER = 0.06  # of the rates: the logits give a far noisier gradient than a layer's output


def rates_for(block: Block, initial: Mapping[str, Tensor], rate: float) -> dict[str, float]:
    """The peak rate of each attention and router weight, in proportion to its size.

    `initial` has the random weights from before the start. One still equal to those moves faster.
    """
    rates = {}
    for name, weight in block.named_parameters():
        if name.startswith(("attention.", "attention_conv.", "router.")):
            usual = weight.size(-1) ** -0.5 if weight.dim() > 1 else 1.0
            untrained = torch.equal(weight, initial[name])
            size = _UNTRAINED * usual if untrained else float(weight.square().mean().sqrt())
            rates[name] = rate * (size or usual)
    return rates


def of_routers(rates: Rates) -> Rates:
    return {
        number: theirs
        for number, own in rates.items()
        if (theirs := {name: rate for name, rate in own.items() if name.startswith("router.")})
    }


@dataclass(frozen=True)
class Fit:
    """The stages of a fit. `layers` and `together` are undone if a spare batch gets no better.

    Attributes:
        text: Batches, without end.
        autocast: Makes the context in which the forward passes run.
    """

    old: Transformer
    text: Iterator[Text]
    autocast: Callable[[], AbstractContextManager[object]]

    def routers(self, new: Transformer, rates: Rates, steps: int) -> None:
        """Train only the routers, to predict full attention."""
        self._each_alone(new, of_routers(rates), steps, "Fitting the routers", warming_up=True)

    def layers(self, new: Transformer, rates: Rates, steps: int) -> Rates:
        """Train each layer on its old layer's output, at a rate that grows with its error.

        Returns the rates for `together`, scaled by the error that remains.
        """
        trial = next(self.text)
        before, starts = self._errors(new, rates, trial), _copies(new, rates)
        scaled = {n: _scaled(own, min(1, before[n]) ** 0.5) for n, own in rates.items()}
        self._each_alone(new, scaled, steps, "Fitting each layer", warming_up=False)
        after = self._errors(new, rates, trial)
        for number, error in after.items():
            if _finite(error) >= before[number]:
                new.blocks[number].load_state_dict(starts[number], strict=False)
        return {n: _scaled(own, min(1, before[n], after[n]) ** 0.5) for n, own in rates.items()}

    def together(self, new: Transformer, rates: Rates, steps: int) -> None:
        """Train all new layers on the old logits, so that each can make up for the others."""
        trial = next(self.text)
        before, starts = float(divergence(self.old, new, trial)), _copies(new, rates)
        slower = {number: _scaled(own, _TOGETHER) for number, own in rates.items()}
        with _training(new, slower, _TOGETHER_BETAS) as optimizers:
            for share in _schedule(steps, "Fitting the whole"):
                with self.autocast():
                    loss = divergence(self.old, new, next(self.text))
                _step(loss, share, *optimizers.values())
        if _finite(float(divergence(self.old, new, trial))) >= before:
            for number, weights in starts.items():
                new.blocks[number].load_state_dict(weights, strict=False)

    def _each_alone(
        self, new: Transformer, rates: Rates, steps: int, description: str, warming_up: bool
    ) -> None:
        with _training(new, rates, _ALONE_BETAS) as optimizers:
            for share in _schedule(steps, description):
                with self.autocast():
                    for each in layer_pairs(self.old, new, next(self.text)):
                        if each.number in optimizers:
                            losses: dict[str, Tensor] = {}
                            error = each.error(losses=losses, warming_up=warming_up)
                            _step(error + sum(losses.values()), share, optimizers[each.number])

    def _errors(self, new: Transformer, rates: Rates, text: Text) -> dict[int, float]:
        found = layer_pairs(self.old, new, text)
        return {each.number: each.error().item() for each in found if each.number in rates}


@contextmanager
def _training(
    model: Transformer, rates: Rates, betas: tuple[float, float]
) -> Iterator[dict[int, torch.optim.Optimizer]]:
    """Unfreeze the weights in `rates`, and yield an optimiser for each layer."""
    optimizers: dict[int, torch.optim.Optimizer] = {}
    for number, own in rates.items():
        weights = dict(model.blocks[number].named_parameters())
        groups = [{"params": weights[n].requires_grad_(), "peak": r} for n, r in own.items()]
        # The loss is a mean over so many numbers that gradients fall below Adam's usual epsilon.
        optimizers[number] = torch.optim.Adam(groups, betas=betas, eps=1e-15, fused=True)
    model.train()
    with torch.enable_grad():
        yield optimizers
    model.requires_grad_(False).eval()


def _schedule(steps: int, description: str) -> Iterator[float]:
    """Each step's share of the peak rate."""
    return (min((n + 1) / _WARMUP, 1 - n / steps) for n in tracked(range(steps), description))


def _step(loss: Tensor, share: float, *optimizers: torch.optim.Optimizer) -> None:
    with torch.autocast(loss.device.type, enabled=False):
        if loss.requires_grad:
            loss.backward()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share
        optimizer.step()
        optimizer.zero_grad()


def _scaled(rates: Mapping[str, float], factor: float) -> dict[str, float]:
    return {name: rate * factor for name, rate in rates.items()}


def _copies(model: Transformer, rates: Rates) -> dict[int, dict[str, Tensor]]:
    return {
        number: {name: model.blocks[number].get_parameter(name).clone() for name in own}
        for number, own in rates.items()
    }


def _finite(error: float) -> float:
    if not math.isfinite(error):
        raise ZooError("The fit diverged. Try a lower convert.rate.")
    return error
