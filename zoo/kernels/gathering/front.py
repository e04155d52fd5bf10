"""The public functions for gathered keys: validate a call, pick its back end, and run it."""

import torch
from torch import Tensor

from zoo.kernels.backends import run
from zoo.kernels.call import Call, Operands, ScoreMod
from zoo.kernels.front import backend_for
from zoo.kernels.selection import Kernel
from zoo.kernels.validation import check_index, describe_operands


def attend_gathered(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    *,
    scale: float,
    k_shared: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    kernel: Kernel = "auto",
) -> tuple[Tensor, Tensor]:
    """Softmax attention over the keys that each query names, in memory linear in the length.

    It is not causal, and there may be fewer keys than queries. With one query in a row, keys that
    are not named may hold anything. Otherwise they must be finite.

    Args:
        q: As for `attention`, like `k`, `v`, `scale`, `k_shared` and `kernel`.
        index: `[batch, queries, picks]` integers: each query's keys, for all its heads, in any
            order and without repeats. An entry outside the keys, such as -1, names none.
        score_mod: As for `attention`, but `query` indexes `q`, and `key` the keys.

    Returns:
        `[batch, queries, heads, v_width]`, and the natural log-sum-exp `[batch, queries, heads]` in
        float32 or wider. Both are differentiable. A query without keys gets zeros and minus
        infinity, as `merge` expects.
    """
    device = q.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        k, v = (v.to(dtype),) * 2 if k is v else (k.to(dtype), v.to(dtype))
        k_shared = None if k_shared is None else k_shared.to(dtype)
        with torch.autocast(device, enabled=False):
            return attend_gathered(
                q.to(dtype), k, v, index,
                scale=scale, k_shared=k_shared, score_mod=score_mod, kernel=kernel,
            )  # fmt: skip
    call = describe_gathered(q, k, v, index, k_shared=k_shared, score_mod=score_mod)
    x = Operands(q, k, v, k_shared, scale=scale, score_mod=score_mod, needs_lse=True, named=index)
    call = call._replace(inference=not x.may_learn)
    name = backend_for(kernel, call, len(q), max(q.size(1), k.size(1)))
    out, lse = run(name, _never_empty(x, index))
    assert lse is not None
    return out, lse


def describe_gathered(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    *,
    k_shared: Tensor | None = None,
    score_mod: ScoreMod | None = None,
) -> Call:
    """The `Call` that these arguments of `attend_gathered` make, or an error if they do not fit."""
    call = describe_operands(q, k, v, k_shared, score_mod)
    check_index(q, k, index)
    # Picks may grow with the context. Rounded up, they seldom need a new check or compilation.
    picks = 16
    while picks < index.size(2):
        picks *= 2
    call = call._replace(gathered=picks, lse=True)
    if q.size(1) == 1 and not Operands(q, k, v, k_shared).learns:
        return call._replace(decoding=True)
    return call


def _never_empty(x: Operands, index: Tensor) -> Operands:
    """An equivalent call with at least one key and one pick, which back ends rely on."""
    if x.k.size(1) and index.size(2):
        return x
    if not x.k.size(1):  # a sum over no keys is one key of zeros, and still has a gradient
        k, v = x.k.sum(1, keepdim=True), x.v.sum(1, keepdim=True)
        k_shared = None if x.k_shared is None else x.k_shared.sum(1, keepdim=True)
        x = x._replace(k=k, v=v, k_shared=k_shared, score_mod=None)  # which may index by key
    return x._replace(named=index.new_full((*index.shape[:2], 1), -1, dtype=torch.int32))
