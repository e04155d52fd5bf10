"""One layer's part of the cache, and how a decoding step reads it.

Rows are padded on the left, so all of them end at the same place and grow together.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.attention.keys import Factored, Keys, Rebuild, Take, whole
from zoo.kernels import Kernel, Routing
from zoo.kernels.call import Step
from zoo.kernels.front import decode
from zoo.kernels.routing import best_of

_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16_384}  # of rebuilt keys, over all rows


@dataclass(frozen=True)
class Span:
    """Where one forward pass writes, and what it may read."""

    written: Tensor  # [new tokens]: their places in the cache
    end: int  # the place after the last of them
    visible: int  # how much of the cache the layers see: `end`, or more in a CUDA graph
    window: Tensor  # [batch, 2] int32: each row's first token, and `end`
    firsts: tuple[int, ...]  # those first tokens, on the host
    fixed: bool  # whether the pass will be replayed, so that it cannot depend on `end`

    @property
    def whole(self) -> bool:
        """Whether every row reads all that is visible."""
        return not self.fixed and not any(self.firsts)


@dataclass
class History:
    """A layer's cached state, and the mean key of each block where it is routed."""

    buffers: dict[str, Tensor]  # [batch, capacity, ...]
    own: list[str]  # the buffers that this layer fills; the rest are filled under another name
    means: list[Tensor] = field(default_factory=list)  # [batch, heads, blocks, width] per call
    means_end: int = 0  # the `Span.end` at which they were last brought up to date

    def extend(self, state: dict[str, Tensor], span: Span) -> dict[str, Tensor]:
        for name in self.own:
            self.buffers[name].index_copy_(1, span.written, state[name])
        return self.visible(span)

    def visible(self, span: Span) -> dict[str, Tensor]:
        return {name: buffer[:, : span.visible] for name, buffer in self.buffers.items()}


class Reader:
    """`attend` for one new token per row, in one layer."""

    def __init__(
        self, history: History, span: Span, routing: Routing | None, kernel: Kernel
    ) -> None:
        self.history, self.span, self.routing, self.kernel = history, span, routing, kernel
        self.calls = 0  # a variant may attend more than once, and each call has its own keys
        self.since = history.means_end
        if routing is not None:
            history.means_end = span.end

    def attend(
        self,
        q: Tensor,
        k: Tensor | Factored,
        v: Tensor | Factored,
        k_shared: Tensor | None,
        scale: float,
    ) -> Tensor:
        def rebuild(take: Take) -> Keys:
            k_, v_ = (
                take(x) if isinstance(x, Tensor) else whole(Factored(*map(take, x))) for x in (k, v)
            )
            return Keys(k_, v_, None if k_shared is None else take(k_shared))

        window = None if self.span.whole else self.span.window
        if isinstance(k, Tensor) and isinstance(v, Tensor):
            step = Step(q[:, 0], k, v, k_shared, scale, window)
            if self.routing is not None:
                step = self._routed(step, rebuild, self.routing)
            return decode(step, self.kernel)[0][:, None]
        plain = self.routing is None and k_shared is None
        if (
            plain
            and isinstance(k, Factored)
            and isinstance(v, Factored)
            and k.mix.shape == v.mix.shape
        ):
            step = Step(q[:, 0], k.rows, v.rows, None, scale, window, k_mix=k.mix, v_mix=v.mix)
            return decode(step, self.kernel)[0][:, None]
        return self.attend_rebuilt(q, rebuild, scale)

    def attend_rebuilt(self, q: Tensor, rebuild: Rebuild, scale: float) -> Tensor:
        if self.routing is not None:
            return self._attend_chosen(q, rebuild, scale, self.routing)
        span, size, parts = self.span, self._tokens_at_once(), []
        for first in range(min(span.firsts), span.visible, size):
            end = min(first + size, span.visible)
            keys = rebuild(lambda x: x[:, first:end])  # noqa: B023 (it is called at once)
            window = None if span.whole else (span.window - first).clamp(0, end - first)
            parts.append(decode(Step(q[:, 0], *keys, scale, window), self.kernel))
        outs, lses = map(torch.stack, zip(*parts, strict=True))
        return (outs * lses.softmax(dim=0)[..., None]).sum(dim=0).to(outs.dtype)[:, None]

    def _routed(self, step: Step, rebuild: Rebuild, routing: Routing) -> Step:
        size, first = routing.block_size, self.span.window[:, :1]
        blocks, own = self._choose(step.q, rebuild, routing)
        chosen = (first[..., None] + blocks * size).where(blocks >= 0, -1).int()
        window = torch.cat([first + own * size, self.span.window[:, 1:]], dim=1)
        return step._replace(window=window, chosen=chosen, block_size=size)

    def _attend_chosen(self, q: Tensor, rebuild: Rebuild, scale: float, routing: Routing) -> Tensor:
        """Rebuild only the blocks that some head chose, side by side, and then the query's own."""
        size = routing.block_size
        blocks, own = self._choose(q[:, 0], rebuild, routing)
        picks, slots = blocks.flatten(1), self.span.visible // size + 1
        wanted = picks.new_zeros(len(picks), slots + 1).scatter_(1, picks + 1, 1)[:, 1:]
        count = min(picks.size(1), slots) if self.span.fixed else int(wanted.sum(dim=1).max())
        needed = wanted.argsort(dim=1, descending=True, stable=True)[:, :count]
        keys = rebuild(self._blocks_taker(torch.cat([needed, own], dim=1), size))
        place = (wanted.cumsum(dim=1) - 1).gather(1, picks.clamp(min=0)).view_as(blocks)
        chosen = (place * size).where(blocks >= 0, -1).int()
        filled = self.span.window.diff(dim=1) - own * size
        window = (count * size + F.pad(filled, (1, 0))).int()
        return decode(Step(q[:, 0], *keys, scale, window, chosen, size), self.kernel)[0][:, None]

    def _choose(self, q: Tensor, rebuild: Rebuild, routing: Routing) -> tuple[Tensor, Tensor]:
        """By number in each row: the `[B, H, top_k - 1]` best blocks or -1, and the own one."""
        own = (self.span.window.diff(dim=1) - 1) // routing.block_size
        slots = (self.span.visible - 1) // routing.block_size
        if routing.top_k == 1 or slots == 0:
            self.history.means_end = 0  # none were made, so none are up to date
            return own.new_zeros(*q.shape[:2], 0, dtype=torch.long), own
        means = self._means(rebuild, own, routing.block_size)[:, :, :slots]
        with torch.autocast(q.device.type, enabled=False):
            gate = (q.float().unflatten(1, (means.size(1), -1)) @ means.mT).flatten(1, 2)
        earlier = torch.arange(slots, device=q.device) < own[..., None]
        best, block = best_of(gate.where(earlier, -torch.inf), routing.top_k - 1)
        return block.where(best > -torch.inf, -1), own

    def _means(self, rebuild: Rebuild, own: Tensor, size: int) -> Tensor:
        """The block means, after adding those of the blocks completed since the last step."""
        span, kept, call = self.span, self.history.means, self.calls
        self.calls += 1
        done = [max(self.since - 1 - first, 0) // size for first in span.firsts]
        stale = max(
            (span.end - 1 - first) // size - n for first, n in zip(span.firsts, done, strict=True)
        )
        stale, at_once = (
            max(stale, span.fixed, call == len(kept)),
            max(1, self._tokens_at_once() // size),
        )
        for back in range(0, stale, at_once):
            offsets = torch.arange(back, min(back + at_once, stale), device=own.device)
            blocks = (own - 1 - offsets).clamp(min=0)  # a short row just redoes its first block
            k, _, k_shared = rebuild(self._blocks_taker(blocks, size))
            mean = k.unflatten(1, (-1, size)).mean(dim=2, dtype=torch.float32)
            if k_shared is not None:
                shared = k_shared.unflatten(1, (-1, size)).mean(dim=2, dtype=torch.float32)
                mean = torch.cat([mean, shared.expand(-1, -1, k.size(2), -1)], dim=-1)
            if call == len(kept):
                capacity = next(iter(self.history.buffers.values())).size(1)
                kept.append(mean.new_zeros(len(k), k.size(2), capacity // size, mean.size(3)))
            kept[call].transpose(1, 2)[self._rows(), blocks] = mean
        return kept[call]

    def _blocks_taker(self, blocks: Tensor, size: int) -> Take:
        starts = self.span.window[:, :1] + blocks * size
        tokens = (starts[..., None] + torch.arange(size, device=blocks.device)).flatten(1)
        rows, tokens = self._rows(), tokens.clamp(max=self.span.visible - 1)
        return lambda x: x[rows, tokens]

    def _rows(self) -> Tensor:
        return torch.arange(len(self.span.firsts), device=self.span.window.device)[:, None]

    def _tokens_at_once(self) -> int:
        return max(64, _TOKENS_AT_ONCE[self.span.window.device.type] // len(self.span.firsts))
