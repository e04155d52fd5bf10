"""Check that a call's arguments fit together, and describe it. No tensor's values are read."""

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.kernels.blocks import Blocks
from zoo.kernels.call import Call, Routing, ScoreMod, require_count


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    k_shared: Tensor | None = None,
    positions: Tensor | None = None,
    window: int | None = None,
    chosen: Blocks | None = None,
    sink: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
) -> Call:
    """The `Call` that these arguments of `attention` make, or an error if they do not fit."""
    call = describe_operands(q, k, v, k_shared, score_mod)
    check_reading(q, k, positions, window, chosen)
    heads = call.heads
    if sink is not None:
        if not isinstance(sink, Tensor) or sink.shape != (heads,) or not sink.is_floating_point():
            raise ZooError(f"sink must be [{heads}] floating-point logits, not {_shown(sink)}.")
        _require_beside(q, "sink", sink)
    return call._replace(
        documents=positions is not None,
        routing=None if chosen is None else Routing(chosen.size, chosen.numbers.size(3) + 1),
        window=window,
        lse=return_lse or sink is not None,
    )


def describe_operands(
    q: Tensor, k: Tensor, v: Tensor, k_shared: Tensor | None, score_mod: ScoreMod | None
) -> Call:
    """The part of a `Call` that does not depend on which keys each query reads."""
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ZooError("q, k and v must each be [batch, time, heads, width].")
    heads, (batch, length, kv_heads, k_dim) = q.size(2), k.shape
    shared_dim = 0 if k_shared is None else k_shared.size(-1)
    if v.shape[:3] != k.shape[:3] or v.size(3) == 0:
        raise ZooError(
            f"k {list(k.shape)} and v {list(v.shape)} do not fit: they need the same batch, time "
            "and heads, and v at least one column."
        )
    if kv_heads == 0 or heads % kv_heads:
        raise ZooError(f"{kv_heads} key heads do not divide {heads} query heads.")
    if k_shared is not None and k_shared.shape != (batch, length, 1, shared_dim):
        raise ZooError(
            f"k_shared must be [{batch}, {length}, 1, width], not {list(k_shared.shape)}."
        )
    if q.size(3) != k_dim + shared_dim:
        raise ZooError(f"Queries are {q.size(3)} wide, but keys are {k_dim + shared_dim}.")
    if q.device.type != "meta" and any(
        x is not None and (x.dtype != q.dtype or x.device != q.device) for x in (k, v, k_shared)
    ):
        raise ZooError("Queries, keys and values must have the same dtype and device.")
    if score_mod is not None and not callable(score_mod):
        raise ZooError("score_mod must be a function of (score, batch, head, query, key).")
    sizes = heads, kv_heads, k_dim, shared_dim, v.size(3)
    return Call(q.device, q.dtype, *sizes, score_mod=score_mod is not None)


def check_index(q: Tensor, k: Tensor, index: Tensor) -> None:
    """Check the argument of `attend_gathered` that names each query's keys."""
    batch, queries = q.shape[:2]
    if k.size(0) != batch or 0 in (batch, queries):
        raise ZooError(
            f"q {list(q.shape)} and k {list(k.shape)} do not fit: they need the same batch, "
            "and q at least one token."
        )
    if not _is_integer(index) or index.dim() != 3 or index.shape[:2] != (batch, queries):
        raise ZooError(f"index must be [{batch}, {queries}, picks] integers, not {_shown(index)}.")
    _require_beside(q, "index", index)


def check_reading(
    q: Tensor, k: Tensor, positions: Tensor | None, window: int | None, chosen: Blocks | None
) -> None:
    """Check the arguments that decide which keys each query reads."""
    if not q.dim() == k.dim() == 4:
        raise ZooError("q and k must each be [batch, time, heads, width].")
    (batch, queries, heads, _), length = q.shape, k.size(1)
    if k.size(0) != batch or not 0 < queries <= length:
        raise ZooError(
            f"q {list(q.shape)} and k {list(k.shape)} do not fit: they need the same batch, "
            "and q from 1 token to as many as k."
        )
    if positions is not None:
        _require_indices(q, "positions", positions, length)
    if window is not None:
        require_count("window", window)
    if chosen is None:
        return
    if window is not None:
        raise ZooError("A window cannot be combined with routing or chosen blocks.")
    if not isinstance(chosen, Blocks):
        raise ZooError(f"chosen must be Blocks(numbers, size), not {_shown(chosen)}.")
    require_count("chosen.size", chosen.size)
    numbers = chosen.numbers
    shaped = _is_integer(numbers) and numbers.dim() == 4 and numbers.shape[:2] == (batch, queries)
    if not shaped or numbers.size(2) == 0 or heads % numbers.size(2):
        raise ZooError(
            f"chosen.numbers must be [{batch}, {queries}, a divisor of {heads}, picks] integers, "
            f"not {_shown(numbers)}."
        )
    _require_beside(q, "chosen.numbers", numbers)


def check_ranking(
    q: Tensor, summaries: Tensor, size: int, picks: int, starts: Tensor, positions: Tensor
) -> None:
    """Check the arguments of `top_blocks`."""
    if q.dim() != 4 or not q.is_floating_point():
        raise ZooError(f"q must be floating-point [batch, time, heads, width], not {_shown(q)}.")
    batch, queries, heads, width = q.shape
    shaped = summaries.dim() == 4 and summaries.size(0) == batch and summaries.size(3) == width
    if not shaped or summaries.size(2) == 0 or heads % summaries.size(2):
        raise ZooError(
            f"summaries must be [{batch}, slots, a divisor of {heads}, {width}], "
            f"not {list(summaries.shape)}."
        )
    _require_beside(q, "summaries", summaries)
    require_count("size", size)
    require_count("picks", picks, least=0)
    _require_indices(q, "starts", starts, queries)
    _require_indices(q, "positions", positions, queries)


def _require_indices(q: Tensor, name: str, x: Tensor, length: int) -> None:
    if not _is_integer(x) or x.shape not in ((len(q), length), (1, length)):
        raise ZooError(f"{name} must be [{len(q)}, {length}] integers, not {_shown(x)}.")
    _require_beside(q, name, x)


def _require_beside(q: Tensor, name: str, x: Tensor) -> None:
    if q.device.type != "meta" and x.device != q.device:
        raise ZooError(f"{name} is on {x.device}, but the queries are on {q.device}.")


def _is_integer(x: object) -> bool:
    return isinstance(x, Tensor) and not x.is_floating_point() and x.dtype != torch.bool


def _shown(x: object) -> str:
    return f"{list(x.shape)} of {x.dtype}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
