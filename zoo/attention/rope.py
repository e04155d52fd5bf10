"""Rotary position embedding (Su et al., arXiv 2104.09864), pairing columns i and i + width/2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import ZooError

Angles = tuple[Tensor, Tensor]  # [cos | cos] and [-sin | sin], as [batch or 1, time, 1, width]


@dataclass(frozen=True)
class RopeScaling:
    """Slower rotation, for contexts longer than a model was first trained on.

    Args:
        factor: How many times slower.
        original_length: If set, Llama 3's rule applies: pairs that turn more than `high_turns`
            times in this length keep their speed, those under `low_turns` are slowed fully, and
            those in between are blended. Otherwise all pairs are slowed.
        low_turns: Llama 3's low_freq_factor.
        high_turns: Llama 3's high_freq_factor.
    """

    factor: float
    original_length: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        if not (self.factor > 0 and self.low_turns < self.high_turns):
            raise ZooError("rope_scaling needs a factor above 0, and low_turns below high_turns.")

    def apply(self, frequency: Tensor) -> Tensor:
        if self.original_length is None:
            return frequency / self.factor
        turns = self.original_length * frequency / math.tau
        kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0, 1)
        return torch.lerp(frequency / self.factor, frequency, kept)


@dataclass(frozen=True)
class Rope:
    """The frequencies. It holds no tensor, so casting a model cannot round them."""

    base: float = 10_000.0
    scaling: RopeScaling | None = None

    def angles(self, positions: Tensor, width: int) -> Angles:
        require_even("the width given to ctx.rope", width)
        pair = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device)
        frequency = self.base ** (-pair / width)
        if self.scaling is not None:
            frequency = self.scaling.apply(frequency)
        angle = positions[..., None, None] * frequency
        cos, sin = angle.cos().float(), angle.sin().float()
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
