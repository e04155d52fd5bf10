"""Softmax attention's public functions: validate a call, pick its back end, and run it."""

import operator
from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.kernels import reference
from zoo.kernels.backends import backend, run, run_step
from zoo.kernels.blocks import Blocks, mean_keys, ranking, within_row
from zoo.kernels.call import Call, Operands, Routing, ScoreMod, Step
from zoo.kernels.merging import with_sink
from zoo.kernels.selection import Kernel, choose, is_auto
from zoo.kernels.validation import check_ranking, check_reading, describe


class _Options(TypedDict, total=False):
    k_shared: Tensor | None
    positions: Tensor | None
    routing: Routing | None
    window: int | None
    sink: Tensor | None
    chosen: Blocks | None
    score_mod: ScoreMod | None
    kernel: Kernel


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, return_lse: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    k_shared: Tensor | None = None,
    positions: Tensor | None = None,
    routing: Routing | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    chosen: Blocks | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
    kernel: Kernel = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal softmax attention, in memory linear in the length.

    Args:
        q: `[batch, queries, heads, width]`. With more keys than queries, these are the last tokens.
        k: `[batch, keys, kv_heads, width]`. Consecutive query heads share a key head.
        v: `[batch, keys, kv_heads, v_width]`.
        scale: What the scores are multiplied by.
        k_shared: `[batch, keys, 1, shared_width]`: the last columns of every head's key.
            `k` then holds only the columns before them.
        positions: `[batch or 1, keys]`, counting up from 0 in each document. No query reads
            another document.
        routing: MoBA's rule: short for `chosen=choose_blocks(q, k, routing, ...)`.
        window: A query reads only this many tokens, itself included.
        sink: `[heads]` logits that join the softmax, and have no value.
        chosen: A query reads only these earlier blocks, and its own.
        score_mod: `f(score, batch, head, query, key)` changes the scaled float32 scores, as in
            FlexAttention. `query` and `key` both index the keys' time axis. Tensors that it uses
            get gradients.
        return_lse: Whether to return the scores' log-sum-exp too.
        kernel: `auto`, a back end's name, or a list of names in order of preference.

    Returns:
        `[batch, queries, heads, v_width]`. With `return_lse`, also the differentiable natural
        log-sum-exp `[batch, queries, heads]`, sink included, in float32 or wider.
    """
    device = q.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        k_shared = None if k_shared is None else k_shared.to(dtype)
    if routing is not None:
        if chosen is not None:
            raise ZooError("Give routing or chosen, not both: routing is one way to choose.")
        chosen = choose_blocks(q, k, routing, k_shared=k_shared, positions=positions, kernel=kernel)
    call = describe(
        *(q, k, v),
        k_shared=k_shared,
        positions=positions,
        window=window,
        chosen=chosen,
        sink=sink,
        score_mod=score_mod,
        return_lse=return_lse,
    )
    x = Operands(q, k, v, k_shared, scale=scale, score_mod=score_mod, needs_lse=call.lse)
    name = backend_for(kernel, call._replace(inference=not x.may_learn), len(q), k.size(1))
    with torch.autocast(device, enabled=False):
        out, lse = run(name, _restricted(x, positions, window, chosen))
    if lse is None:
        return out
    if sink is not None:
        out, lse = with_sink(out, lse, sink)
    return (out, lse) if return_lse else out


def mask(
    q: Tensor,
    k: Tensor,
    *,
    positions: Tensor | None = None,
    window: int | None = None,
    chosen: Blocks | None = None,
) -> Tensor:
    """`[batch, heads or 1, queries, keys]`: true where `attention` lets the query read the key."""
    check_reading(q, k, positions, window, chosen)
    return reference.mask(_restricted(Operands(q, k, k), positions, window, chosen)).transpose(1, 2)


def top_blocks(
    q: Tensor,
    summaries: Tensor,
    *,
    size: int,
    picks: int,
    starts: Tensor,
    positions: Tensor,
    kernel: Kernel = "auto",
) -> Blocks:
    """For each query head, the earlier blocks of its document with the highest `q · summary`.

    Scores are in float32, the best block comes first, and the earliest wins a tie.

    Args:
        q: `[batch, queries, heads, width]`, of consecutive tokens.
        summaries: `[batch, slots, a divisor of heads, width]`, in the slots of `grouped`: at
            least the last query's index // `size`. A query ignores those that it cannot choose.
        size: Tokens in a block.
        picks: How many blocks to choose. A query with fewer earlier blocks gets -1 for the rest.
        starts: `[batch or 1, queries]`: the index of the first token of each query's document.
        positions: `[batch or 1, queries]`: each query's position in its document.
        kernel: As for `attention`.
    """
    check_ranking(q, summaries, size, picks, starts, positions)
    if picks == 0 or summaries.size(1) == 0 or q.is_meta:
        return Blocks.sound(q.new_full((*q.shape[:3], picks), -1, dtype=torch.int32), size)
    x = ranking(q, summaries, size, picks, starts, positions)
    # One query would leave a fused kernel's tiles nearly empty, so `auto` takes torch unchecked.
    one_step = q.size(1) == 1 and is_auto(kernel)
    call = x.call()._replace(inference=not (q.requires_grad and torch.is_grad_enabled()))
    name = "torch" if one_step else backend_for(kernel, call, len(q), q.size(1))
    with torch.autocast(q.device.type, enabled=False):
        return Blocks.sound(backend(name).top_blocks(x), size)


def choose_blocks(
    q: Tensor,
    k: Tensor,
    routing: Routing,
    *,
    k_shared: Tensor | None = None,
    positions: Tensor | None = None,
    kernel: Kernel = "auto",
) -> Blocks:
    """MoBA's choice: the `top_blocks` by mean key. The arguments are those of `attention`."""
    if not isinstance(routing, Routing):
        raise ZooError(f"routing must be Routing(block_size, top_k), not {routing!r}.")
    describe(q, k, k, k_shared=k_shared, positions=positions)
    starts, offsets = _restricted(Operands(q, k, k), positions).query_places()
    size, picks = routing.block_size, routing.top_k - 1
    means = mean_keys(k, k_shared, size, positions)
    return top_blocks(
        q, means, size=size, picks=picks, starts=starts, positions=offsets, kernel=kernel
    )


def decode(x: Step, kernel: Kernel = "auto") -> tuple[Tensor, Tensor]:
    """One query per row over a cache: the output, and the log-sum-exp that merges outputs."""
    device = x.q.device.type
    if not torch.is_autocast_enabled(device):
        return run_step(choose(kernel, [x.call()]).name, x)
    x = x.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return decode(x, kernel)


def _restricted(
    x: Operands, positions: Tensor | None, window: int | None = None, chosen: Blocks | None = None
) -> Operands:
    """`x` with what limits its queries' keys, in the form that back ends take."""
    if positions is not None:
        x = x._replace(positions=within_row(positions).expand(len(x.q), -1))
    if window is not None and window < x.k.size(1):
        x = x._replace(window=window)
    if chosen is not None:
        first_tokens = chosen.first_tokens(*x.query_places(), x.q.size(2))
        x = x._replace(chosen=first_tokens, block_size=chosen.size)
    return x


def backend_for(kernel: Kernel, call: Call, batch: int, length: int) -> str:
    """The name that `choose` gives one call, also while torch.compile traces."""
    if not torch.compiler.is_compiling():
        return choose(kernel, [call], batch=batch, length=length).name
    from zoo.kernels.tracing import choose_once

    # The compiler may hold these as symbols, and the choice needs their values. The batch and the
    # length are left out, or each new one would compile again.
    sizes = call.heads, call.kv_heads, call.k_dim, call.shared_dim, call.v_dim
    rule = () if call.routing is None else (call.routing.block_size, call.routing.top_k)
    return choose_once(
        *(kernel, call.device, call.dtype),
        sizes=[operator.index(size) for size in sizes],
        rule=[operator.index(number) for number in rule],
        window=None if call.window is None else operator.index(call.window),
        documents=call.documents,
        lse=call.lse,
        score_mod=call.score_mod,
        decoding=call.decoding,
        gathered=call.gathered,
        inference=call.inference,
    )
