"""How the `torch` back end runs a `score_mod`, in memory linear in the length.

On a GPU, `flex.py` hands it to FlexAttention. On a CPU that has no backward pass, so the function
is recorded (`recording.py`) and replayed on tiles of scores (`tiled.py`). Read those two first.
"""

from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.score_mods import tiled
from zoo.kernels.score_mods.operator import score_mod_operator

_attend_in_tiles = score_mod_operator("modified_attention", tiled.forward, tiled.backward)


def attend(x: Operands) -> tuple[Tensor, Tensor | None]:
    if x.q.is_cpu:
        return _attend_in_tiles(x._replace(k=x.joined_keys(), k_shared=None))
    from zoo.kernels.score_mods import flex  # which imports the compiler

    return flex.attend(x)
