"""One layer's part of the cache, and the strategy by which a pass writes and reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo import kernels
from zoo.attention import Context, Read, State
from zoo.attention.keys import Places, Tokens
from zoo.attention.strategy import Strategy
from zoo.kernels.blocks import mean_keys
from zoo.model.decoding import reading
from zoo.model.decoding.axes import Axis, Pass
from zoo.model.surveying.facts import ROUTERS, LayerFacts, means_name, tail_name


@dataclass
class Store:
    """What one layer keeps.

    Attributes:
        facts: What its survey found.
        buffers: By name, all that this layer fills, with the batch first.
        state: The buffers behind each name in its state, some of which other layers may fill.
        previous: The same for `ctx.previous`, if `mix` looks at it.
        earlier: And for `ctx.earlier`.
        in_place: Whether a step may read its ring buffer without putting it in order.
        means_end: How many tokens there were when its mean keys were last brought up to date.
    """

    facts: LayerFacts
    buffers: dict[str, Tensor]
    state: State
    previous: State | None
    earlier: tuple[State, ...]
    in_place: bool
    means_end: int = 0


class Decoding(Strategy):
    """Writes and reads one layer's cache in one pass: a chunk of a prompt, or a step."""

    def __init__(self, store: Store, now: Pass, axis: Axis, ids: Tensor | None) -> None:
        self.store, self.now, self.axis, self.ids = store, now, axis, ids
        self.stepping = now.count == 1
        self.means_since, self.means = store.means_end, 0

    def places(self, ctx: Context) -> Places:
        return self.now.places

    def rotary_positions(self, ctx: Context, time: int) -> Tensor:
        new = time == self.now.count
        return self.now.places.positions if new else super().rotary_positions(ctx, time)

    # What is kept

    def remember(self, state: State, ctx: Context) -> tuple[State, Context]:
        store, axis = self.store, self.axis
        if not (store.state or store.previous or store.earlier):
            return state, ctx
        new = state | {ROUTERS + name: x for name, x in ctx.router_state.items()}
        for name in store.facts.own:
            if name in new:  # a router may have been switched off
                x = new[name].expand(len(self.now.padding), *new[name].shape[1:])
                axis.write(store.buffers[name], x)

        def cached(buffers: State) -> State:
            return {name: axis.read(buffer) for name, buffer in buffers.items()}

        seen: dict[str, Any] = {
            "tokens": None if self.ids is None else axis.of_ids(self.ids),
            "positions": axis.positions,
            "previous": store.previous and cached(store.previous),
            "earlier": tuple(map(cached, store.earlier)),
            "router_state": {n: axis.read(store.state[ROUTERS + n]) for n in ctx.router_state},
        }
        return {name: axis.read(store.state[name]) for name in state}, replace(ctx, **seen)

    def with_tail(self, name: str, x: Tensor, count: int) -> Tensor:
        tail = self.store.buffers[tail_name(name)]
        joined = torch.cat([tail, x], dim=1)
        tail.copy_(joined[:, x.size(1) :])
        return joined

    def recur(
        self, name: str, initial: Tensor, run: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        kept = self.store.buffers[name]
        out, last = run(initial if self.now.end == self.now.count else kept)
        if out.untyped_storage() is kept.untyped_storage():  # a scan may return the old state
            out = out.clone()
        kept.copy_(last)
        return out

    def pool(
        self,
        name: str,
        size: int,
        reduce: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        ctx: Context,
    ) -> Tensor:
        """Add the groups that the new tokens complete. The spare slot takes what is no group."""
        now, entries = self.now, self.store.buffers[name]
        joined = [self.with_tail(f"{name}, input {n}", x, size - 1) for n, x in enumerate(inputs)]
        positions = F.pad(now.places.positions % size, (size - 1, 0))
        starts = kernels.slot_starts(positions, size)
        slots = ((now.index[:, :1] - (size - 1) + starts) // size).where(starts >= 0, -1)
        entries[now.rows, slots] = reduce(*(kernels.grouped(x, size, positions) for x in joined))
        return entries[:, : max(1, now.visible // size)]

    def mean_keys(self, read: Read, size: int, ctx: Context) -> Tensor:
        """A step caches the mean keys of the blocks that were completed since the last step."""
        if not self.stepping:
            return super().mean_keys(read, size, ctx)
        now, means = self.now, self.store.buffers[means_name(self.means)]
        self.means += 1  # a variant may attend more than once, and each call has its own keys
        self.store.means_end = now.end

        def blocks_before(end: int) -> list[int]:
            return [max(end - 1 - first, 0) // size for first in now.padding]

        pairs = zip(blocks_before(now.end), blocks_before(self.means_since), strict=True)
        least = 1 if now.fixed else 0  # a CUDA graph does the same work in every step
        stale = max(least, *(whole - done for whole, done in pairs))
        at_once = max(1, reading.tokens_at_once(now) // size)
        for back in range(0, stale, at_once):
            newest = (now.ends - 1 - now.firsts) // size - 1 - back
            numbers = (newest - now.arange(min(at_once, stale - back))).clamp(min=0)
            firsts = now.firsts + numbers * size  # a short row just redoes its first block
            tokens = reading.tokens_of(firsts, size, now)
            k, _, k_shared = read.keys(lambda x: x[now.rows, tokens])  # noqa: B023 (called at once)
            means[now.rows, firsts // size] = mean_keys(k, k_shared, size, None)
        return means[:, : max(1, now.visible // size)]

    # What is read

    def attend(self, read: Read, ctx: Context) -> Any:
        if not self.stepping or isinstance(read.chosen, Tokens):
            return super().attend(read, ctx)
        out, lse = reading.attend(read, self.axis, ctx.kernel)
        if read.sink is not None:
            out, lse = kernels.with_sink(out, lse, read.sink)
        return (out[:, None], lse[:, None]) if read.return_lse else out[:, None]

    def attend_pooled(self, read: Read, size: int, ctx: Context) -> tuple[Tensor, Tensor]:
        if not self.stepping or isinstance(read.chosen, Tokens):
            return super().attend_pooled(read, size, ctx)
        out, lse = reading.attend_pooled(read, size, self.now, ctx.kernel)
        return out[:, None], lse[:, None]

    def gather(self, read: Read, index: Tensor, ctx: Context) -> tuple[Tensor, Tensor]:
        """A step builds only the keys that it reads."""
        if not self.stepping or reading.is_built(read):
            return super().gather(read, index, ctx)
        tokens, modify = index[:, 0].clamp(min=0), read.score_mod
        read = read._replace(source=read.keys(lambda x: x[self.now.rows, tokens]))
        if modify is not None:
            read = read._replace(
                score_mod=lambda s, row, h, q, k: modify(s, row, h, q, tokens[row, k])
            )
        return super().gather(read, self.now.arange(index.size(2)).where(index >= 0, -1), ctx)
