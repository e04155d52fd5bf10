"""`ctx.attend` for one new token in each row, over a cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo import kernels
from zoo.attention.keys import Factored, Read, Take, taken
from zoo.kernels import Blocks, Kernel
from zoo.kernels.call import Step
from zoo.kernels.front import decode
from zoo.model.decoding.axes import Axis, Pass

_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16_384}  # of rebuilt keys, over all rows

Result = tuple[Tensor, Tensor]  # [batch, heads, width], and the log-sum-exp [batch, heads]
KeyIndex = Callable[[Tensor, Tensor], Tensor]  # from a row and a key taken, its place on the axis


def attend(read: Read, axis: Axis, kernel: Kernel) -> Result:
    if isinstance(read.chosen, Blocks):
        return _attend_chosen(read, read.chosen, axis, kernel)
    span, start = None if axis.whole else axis.span, 0
    if read.window is not None and read.window < axis.length:
        start = 0 if axis.now.fixed else axis.length - read.window
        if span is not None:
            first, end = span.unbind(1)
            span = torch.stack([first.maximum(end - read.window), end], dim=1)
    in_place = is_built(read) or _is_factored(read)
    if in_place and start == 0:
        return decode(_step(read, axis, lambda x: x, lambda _, key: key, span), kernel)

    def tile(first: int, end: int) -> Result:
        part = None if span is None else (span - first).clamp(0, end - first)
        step = _step(read, axis, lambda x: x[:, first:end], lambda _, key: key + first, part)
        return decode(step, kernel)

    size = axis.length if in_place else tokens_at_once(axis.now)
    firsts = range(start, axis.length, size)
    parts = [tile(first, min(first + size, axis.length)) for first in firsts]
    return parts[0] if len(parts) == 1 else kernels.merge(*parts)


def attend_pooled(read: Read, size: int, now: Pass, kernel: Kernel) -> Result:
    first, count = now.places.reach(size)
    span = torch.cat([first, first + count], dim=1)
    step = Step(read.q[:, 0], *read.keys(), read.scale, span.expand(len(read.q), -1).int())
    return decode(step, kernel)


def _attend_chosen(read: Read, blocks: Blocks, axis: Axis, kernel: Kernel) -> Result:
    now, size, (batch, _, heads, _) = axis.now, blocks.size, read.q.shape
    starts, positions = (x.expand(batch, -1) for x in now.places)
    chosen = blocks.first_tokens(starts, positions, heads)[:, 0]
    own = starts + positions // size * size
    if is_built(read):
        span = torch.cat([own, starts + positions + 1], dim=1).int()
        step = _step(read, axis, lambda x: x, lambda _, key: key, span)
        return decode(step._replace(chosen=chosen, block_size=size), kernel)

    # Rebuild only the blocks that some head chose, side by side, and then the query's own.
    picks = ((chosen.flatten(1) - starts) // size).where(chosen.flatten(1) >= 0, -1)
    slots = axis.length // size + 1
    wanted = picks.new_zeros(batch, slots + 1).scatter_(1, picks + 1, 1)[:, 1:]
    count = min(picks.size(1), slots) if now.fixed else int(wanted.sum(dim=1).max())
    needed = wanted.argsort(dim=1, descending=True, stable=True)[:, :count]
    tokens = tokens_of(torch.cat([starts + needed * size, own], dim=1), size, now)
    place = (wanted.cumsum(dim=1) - 1).gather(1, picks.clamp(min=0)).view_as(chosen)
    span = (count * size + F.pad(positions % size + 1, (1, 0))).int()
    built = read._replace(source=read.keys(lambda x: x[now.rows, tokens]))
    step = _step(built, axis, lambda x: x, lambda row, key: tokens[row, key], span)
    chosen = (place * size).where(chosen >= 0, -1).int()
    return decode(step._replace(chosen=chosen, block_size=size), kernel)


def _step(read: Read, axis: Axis, take: Take, place_of: KeyIndex, span: Tensor | None) -> Step:
    q = read.q[:, 0]
    if _is_factored(read):
        (k_mix, k), (v_mix, v) = (taken(x, take) for x in read.source[:2])  # type: ignore[index]
        step = Step(q, k, v, None, read.scale, span, k_mix=k_mix, v_mix=v_mix)
    else:
        step = Step(q, *read.keys(take), read.scale, span)
    if (modify := read.score_mod) is None:
        return step
    query = axis.query
    return step._replace(
        score_mod=lambda score, row, head, key: modify(
            score, row, head, query[row], place_of(row, key)
        )
    )


def is_built(read: Read) -> bool:
    """Whether its keys and values are plain tensors, with nothing left to compute."""
    return not callable(read.source) and all(isinstance(x, Tensor) for x in read.source[:2])


def _is_factored(read: Read) -> bool:
    """Whether its keys and values are both `Factored`, in a form that the kernels can read."""
    if callable(read.source):
        return False
    k, v, k_shared = read.source
    both = isinstance(k, Factored) and isinstance(v, Factored) and k.mix.shape == v.mix.shape
    return both and k_shared is None


def tokens_of(firsts: Tensor, size: int, now: Pass) -> Tensor:
    """`[batch, blocks * size]`: the tokens of blocks that start at `[batch, blocks]`."""
    return (firsts[..., None] + now.arange(size)).flatten(1).clamp(max=now.visible - 1)


def tokens_at_once(now: Pass) -> int:
    return max(64, _TOKENS_AT_ONCE[now.ends.device.type] // len(now.padding))
