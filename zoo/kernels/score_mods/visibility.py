"""Which keys a query reads, as a function of indices."""

from collections.abc import Callable

from torch import Tensor

from zoo.kernels.call import Operands

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""`f(batch, head, query, key)`, as in FlexAttention: `query` counts from the first query."""


def mask_mod_of(x: Operands) -> MaskMod:
    firsts, past, size = x.first_keys()[:, x.past :].contiguous(), x.past, x.block_size
    picks = [] if x.chosen is None else [pick.contiguous() for pick in x.chosen.unbind(3)]

    def reads(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        keep = (key >= firsts[batch, query]) & (key <= query + past)
        for pick in picks:
            start = pick[batch, query, head]
            keep = keep | ((start >= 0) & (key >= start) & (key < start + size))
        return keep

    return reads


def key_ranges(x: Operands) -> tuple[Tensor, Tensor]:
    """`[B, T]` each: the first key that each query may read, and the first of those it must."""
    surely = x.first_keys()[:, x.past :]
    return surely if x.chosen is None else x.query_places()[0], surely
