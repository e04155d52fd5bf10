"""The gated delta rule: a memory of fixed size that each token decays, corrects and reads."""

from zoo.kernels.delta.front import delta_rule

__all__ = ["delta_rule"]
