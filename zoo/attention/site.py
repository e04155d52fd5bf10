"""`site`, the first argument of every variant's constructor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """A layer's sizes and number, and the options that the base class applies for any variant."""

    d_model: int
    n_heads: int
    head_dim: int
    vocab_size: int = 256
    layer: int = 0
    output_gate: bool = False
    window: int | None = None
    sink: bool = False
    rope: bool = True
    norm_eps: float = 1e-6
