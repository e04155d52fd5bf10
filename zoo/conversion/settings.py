"""A recipe's `convert` section."""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

from zoo.errors import ZooError, require_positive

_STEP_TOKENS, _RATE, _TOGETHER = 1024, 0.03, 0.4
_ROUTERS = 0.4  # the share of the steps in which routers learn alone


class Steps(NamedTuple):
    """The number of steps in each stage of the fit."""

    routers: int
    layers: int
    together: int


@dataclass(frozen=True)
class Conversion:
    """How the weights of `model.init_from` take on the recipe's design.

    Args:
        tokens: How much text the new layers are fitted on. 0 keeps their closed-form start, and
            null converts nothing.
        step_tokens: The tokens in each step of that fit, rounded up to whole sequences.
            Default: 1,024.
        rate: The fit's peak learning rate, relative to a weight's RMS and its layer's error.
            Default: 0.03.
        together: The share of the steps that fit all new layers at once, to the original's logits.
            Steps that train only routers are not counted. Default: 0.4.
        keep_layers: This many layers keep the original's attention: those where the new design
            does most harm, measured one at a time.
    """

    tokens: int | None = None
    step_tokens: int | None = None
    rate: float | None = None
    together: float | None = None
    keep_layers: int = 0

    def __post_init__(self) -> None:
        require_positive(**{"convert.step_tokens": self.step_tokens, "convert.rate": self.rate})
        if not 0 <= (self.together or 0) <= 1:
            raise ZooError(f"convert.together is a share from 0 to 1, not {self.together}.")
        for name in "tokens", "keep_layers":
            if (value := getattr(self, name) or 0) < 0:
                raise ZooError(f"convert.{name} must be at least 0, not {value}.")
        for each in fields(self):
            if self.tokens is None and getattr(self, each.name) != each.default:
                raise ZooError(f"convert.{each.name} has no effect without convert.tokens.")

    @property
    def peak_rate(self) -> float:
        return self.rate or _RATE

    def rows(self, seq_len: int) -> int:
        """The sequences in one step."""
        return math.ceil((self.step_tokens or _STEP_TOKENS) / seq_len)

    def steps(self, seq_len: int, routers_learn: bool) -> Steps:
        total = math.ceil((self.tokens or 0) / self.rows(seq_len) / seq_len)
        routers = math.ceil(total * _ROUTERS) if routers_learn else 0
        share = _TOGETHER if self.together is None else self.together
        together = round((total - routers) * share)
        return Steps(routers, total - routers - together, together)
