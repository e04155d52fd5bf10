"""Carries out what a layer asks of its `Context`, in one of three modes.

`Strategy` itself trains: it sees whole sequences and keeps nothing. The model has subclasses that
decode from a cache, and that observe a layer to measure it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zoo import kernels
from zoo.attention import indexing
from zoo.attention.indexing import Index
from zoo.attention.keys import Places, Read, Tokens
from zoo.kernels import Blocks
from zoo.kernels.blocks import mean_keys
from zoo.kernels.pooled import attend_pooled

if TYPE_CHECKING:
    from zoo.attention.context import Context

State = dict[str, Tensor]
Step = Callable[..., tuple[Tensor, Tensor]]


class Strategy:
    stepping = False
    """Whether this is a decoding step: one new token in each row."""

    def places(self, ctx: "Context") -> Places:
        index = torch.arange(ctx.positions.size(1), device=ctx.positions.device)[None]
        # Without documents this is `index`. Inductor must not see that: on a CPU it leaves the end
        # of `arange(n) // size` unwritten.
        positions = ctx.positions.minimum(index)
        if not ctx.packed:
            positions = positions.maximum(index)
        return Places(index - positions, positions)

    def rotary_positions(self, ctx: "Context", time: int) -> Tensor:
        """The positions by which to rotate a tensor of `time` tokens."""
        return ctx.positions[:, -time:]

    # What is kept

    def remember(self, state: State, ctx: "Context") -> tuple[State, "Context"]:
        """The state of all the tokens that may be read, and the context in which to read it."""
        return state, ctx

    def with_tail(self, name: str, x: Tensor, count: int) -> Tensor:
        """`x` after the `count` tokens that came before it, or after zeros."""
        return torch.cat([x.new_zeros(len(x), count, *x.shape[2:]), x], dim=1)

    def recur(
        self, name: str, initial: Tensor, run: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        """`run` takes the state before the new tokens to their outputs and the state after."""
        return run(initial)[0]

    def loop(
        self, step: Step, state: Tensor, inputs: Sequence[Tensor], reset: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Run a recurrence token by token, giving its outputs and its last state."""
        outputs = []
        for time, token in enumerate(zip(*(x.unbind(1) for x in inputs), strict=True)):
            out, state = step(reset(state, time), *token)
            outputs.append(out)
        return torch.stack(outputs, dim=1), state

    def delta_rule(self, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return kernels.delta_rule(*operands, **options)

    def pool(
        self,
        name: str,
        size: int,
        reduce: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        ctx: "Context",
    ) -> Tensor:
        return reduce(*(kernels.grouped(x, size, ctx.documents) for x in inputs))

    def mean_keys(self, read: Read, size: int, ctx: "Context") -> Tensor:
        k, _, k_shared = read.keys()
        return mean_keys(k, k_shared, size, ctx.documents)

    # What is read

    def top_blocks(
        self, q: Tensor, summaries: Tensor, size: int, picks: int, ctx: "Context"
    ) -> Blocks:
        starts, positions = self.places(ctx)
        where: dict[str, Any] = {"starts": starts, "positions": positions, "kernel": ctx.kernel}
        return kernels.top_blocks(q, summaries, size=size, picks=picks, **where)

    def top_keys(self, index: Index, picks: int, ctx: "Context") -> Tokens:
        return indexing.top_keys(index, picks, self.places(ctx))

    def top_blocks_of(self, index: Index, size: int, picks: int, ctx: "Context") -> Blocks:
        return indexing.top_blocks(index, size, picks, self.places(ctx), ctx.packed)

    def index_loss(self, index: Index, read: Read, ctx: "Context") -> Tensor:
        return indexing.loss(index, read, self.places(ctx))

    def attend(self, read: Read, ctx: "Context") -> Any:
        if isinstance(read.chosen, Tokens):
            out, lse = self.gather(read, read.chosen.indices(*self.places(ctx).reach()), ctx)
            if read.sink is not None:
                out, lse = kernels.with_sink(out, lse, read.sink)
            return (out, lse) if read.return_lse else out
        k, v, k_shared = read.keys()
        return kernels.attention(
            read.q,
            k,
            v,
            scale=read.scale,
            k_shared=k_shared,
            positions=ctx.documents,
            window=read.window,
            sink=read.sink,
            chosen=read.chosen,
            score_mod=read.score_mod,
            return_lse=read.return_lse,
            kernel=ctx.kernel,
        )

    def attend_pooled(self, read: Read, size: int, ctx: "Context") -> tuple[Tensor, Tensor]:
        places = self.places(ctx)
        if isinstance(read.chosen, Tokens):
            return self.gather(read, read.chosen.indices(*places.reach(size)), ctx)
        k, v, _ = read.keys()
        return attend_pooled(read.q, k, v, read.scale, size, *places, ctx.kernel)

    def gather(self, read: Read, index: Tensor, ctx: "Context") -> tuple[Tensor, Tensor]:
        """Attend to the keys at `[batch, queries, picks]`."""
        (k, v, k_shared), modify = read.keys(), read.score_mod
        options: dict[str, Any] = {"k_shared": k_shared, "kernel": ctx.kernel}
        if modify is not None:
            starts, positions = self.places(ctx)
            own = (starts + positions)[0]  # the same in every row
            options["score_mod"] = lambda score, row, head, query, key: modify(
                score, row, head, own[query], key
            )
        return kernels.attend_gathered(read.q, k, v, index, scale=read.scale, **options)

    def mask(self, read: Read, ctx: "Context") -> Tensor:
        if isinstance(read.chosen, Tokens):
            length = read.keys().k.size(1)
            return indexing.kept(read.chosen, self.places(ctx), slice(None), length).transpose(1, 2)
        limits: dict[str, Any] = {"window": read.window, "chosen": read.chosen}
        return kernels.mask(read.q, read.keys().k, positions=ctx.documents, **limits)
