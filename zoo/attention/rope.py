"""Rotary position embedding (Su et al., arXiv 2104.09864), pairing columns i and i + width/2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import ZooError, require_positive

Angles = tuple[Tensor, Tensor]  # [cos | cos] and [-sin | sin], as [batch or 1, time, 1, width]


@dataclass(frozen=True)
class RopeScaling:
    """Slower rotation, for contexts longer than a model was first trained on.

    Args:
        factor: How many times slower.
        original_length: If set, pairs that turn often in this length keep their speed, those that
            turn seldom are slowed fully, and those in between are blended, by Llama 3's rule or
            YaRN's. Otherwise all pairs are slowed.
        low_turns: Llama 3's low_freq_factor: under this many turns is seldom.
        high_turns: Llama 3's high_freq_factor: over this many turns is often.
        yarn: Blend as YaRN does (arXiv 2309.00071), by a pair's number and not by its turns.
        beta_slow: YaRN's low_turns.
        beta_fast: YaRN's high_turns.
        truncate: Widen YaRN's blend to whole pairs.
        attention_factor: Multiplies the rotated columns of queries and keys. Default:
            1 + 0.1 ln(factor) for YaRN without `mscale`, and otherwise 1.
        mscale: DeepSeek's mscale_all_dim. Scores are multiplied by (1 + 0.1 mscale ln(factor))².
    """

    factor: float
    original_length: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0
    yarn: bool = False
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0

    def __post_init__(self) -> None:
        if not (self.factor > 0 and self.low_turns < self.high_turns):
            raise ZooError("rope_scaling needs a factor above 0, and low_turns below high_turns.")
        sizes = "original_length", "beta_slow", "attention_factor"
        require_positive(**{f"rope_scaling.{name}": getattr(self, name) for name in sizes})
        if self.yarn and not (self.original_length and self.beta_slow <= self.beta_fast):
            raise ZooError(
                "rope_scaling.yarn needs an original_length, and beta_slow at most beta_fast."
            )
        unused = (
            ("low_turns", "high_turns") if self.yarn else ("beta_slow", "beta_fast", "truncate")
        )
        for name in unused:
            if getattr(self, name) != getattr(RopeScaling, name):
                rule = "Llama 3's rule, and yarn is on" if self.yarn else "YaRN, and yarn is off"
                raise ZooError(f"rope_scaling.{name} is for {rule}.")

    @property
    def rotary_gain(self) -> float:
        """What the rotated columns of queries and of keys are multiplied by."""
        default = yarn_gain(self.factor) if self.yarn and not self.mscale else 1.0
        return self.attention_factor or default

    @property
    def score_gain(self) -> float:
        return yarn_gain(self.factor, self.mscale) ** 2

    def apply(self, frequency: Tensor, base: float) -> Tensor:
        if self.original_length is None:
            return frequency / self.factor
        if self.yarn:
            kept = 1 - self._yarn_ramp(frequency, self.original_length, base)
        else:
            turns = self.original_length * frequency / math.tau
            kept = (turns - self.low_turns) / (self.high_turns - self.low_turns)
        return torch.lerp(frequency / self.factor, frequency, kept.clamp(0, 1))

    def _yarn_ramp(self, frequency: Tensor, length: int, base: float) -> Tensor:
        """0 at the pair that turns `beta_fast` times in the length, and 1 at `beta_slow`."""
        pairs = len(frequency)
        first, last = (
            pairs * math.log(length / (turns * math.tau)) / math.log(base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # Published models were trained with the width as the bound, not the number of pairs.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        pair = torch.arange(pairs, dtype=frequency.dtype, device=frequency.device)
        return (pair - first) / (last - first or 1e-3)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """YaRN's inverse temperature, for a softmax over `factor` times as many tokens."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclass(frozen=True)
class Rope:
    """RoPE's frequencies. It holds no tensor, so casting a model cannot round them."""

    base: float = 10_000.0
    scaling: RopeScaling | None = None

    @property
    def gain(self) -> float:
        """What the rotated columns are multiplied by."""
        return 1.0 if self.scaling is None else self.scaling.rotary_gain

    def frequencies(self, width: int, device: torch.device) -> Tensor:
        """Each pair's turn for one token, in radians."""
        pair = torch.arange(0, width, 2, dtype=torch.float64, device=device)
        frequency = self.base ** (-pair / width)
        return frequency if self.scaling is None else self.scaling.apply(frequency, self.base)

    def angles(self, positions: Tensor, width: int) -> Angles:
        require_even("the width given to ctx.rope", width)
        angle = positions[..., None, None] * self.frequencies(width, positions.device)
        cos, sin = angle.cos().float(), angle.sin().float()
        if (gain := self.gain) != 1:
            cos, sin = cos * gain, sin * gain
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, angles: Angles) -> Tensor:
    cos, sin = angles
    if not torch.compiler.is_compiling():
        return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, dims=-1), sin).to(x.dtype)
    # By halves, which a compiler vectorises, as it cannot a roll.
    halves = zip(
        x.chunk(2, -1), x.chunk(2, -1)[::-1], cos.chunk(2, -1), sin.chunk(2, -1), strict=True
    )
    return torch.cat([(own * c + other * s).to(x.dtype) for own, other, c, s in halves], dim=-1)


def require_even(setting: str, width: int) -> None:
    if width % 2:
        raise ZooError(f"RoPE rotates pairs of columns, so {setting} must be even, not {width}.")
