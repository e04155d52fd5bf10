"""The gated delta rule: a memory of fixed size that each token decays, corrects and reads.

`front.py` has the function, and `reference.py` the rule in a few lines. `chunks.py` and
`decays.py` compute it a chunk of tokens at a time.
"""

from zoo.kernels.delta.front import delta_rule

__all__ = ["delta_rule"]
