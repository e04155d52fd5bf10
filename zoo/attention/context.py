"""`ctx`, the argument through which a layer gets positions, RoPE, the kernels and the cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zoo import kernels
from zoo.attention.indexing import Index
from zoo.attention.keys import Factored, Read, Rebuild, Tokens
from zoo.attention.rope import Angles, Rope, rotate
from zoo.attention.strategy import State, Step, Strategy
from zoo.errors import ZooError
from zoo.kernels import Blocks, Kernel, Routing, ScoreMod

if TYPE_CHECKING:
    from zoo.attention.router import Router


@dataclass(frozen=True)
class Context:
    """One layer's surroundings in one forward pass.

    It is immutable, because activation checkpointing replays a layer with the same object.

    In `project`, `tokens`, `positions`, `previous` and `earlier` cover the tokens of `x`. In `mix`
    and `decode` they cover those of the state, which in generation include the cached ones.

    Attributes:
        tokens: `[batch, time]` ids.
        positions: `[batch or 1, time]`, restarting at each masked document.
        packed: Whether rows may hold several documents, which must not read each other.
        routing: The size and number of the blocks that a query reads, or None to read all.
        kernel: The back end, or the choice of them, that `attend` uses.
        previous: The previous layer's state, for a layer that sets `reads_previous`.
        earlier: The states of the layers that this one lists in `reads_layers`.
        router: What chooses the blocks. Without one, `routing` follows MoBA's rule.
        losses: Where `add_loss` puts them, or None if nobody wants them.
        warming_up: Whether queries still read everything, while the router learns to choose.
    """

    tokens: Tensor
    positions: Tensor
    packed: bool = False
    routing: Routing | None = None
    kernel: Kernel = "auto"
    previous: State | None = None
    earlier: tuple[State, ...] = ()
    router: "Router | None" = None
    losses: dict[str, Tensor] | None = None
    warming_up: bool = False

    # The rest serve the methods below. The model fills these in:
    strategy: Strategy = field(default_factory=Strategy)  # trains, decodes or observes
    rotary: Rope | None = field(default_factory=Rope)
    angles: Mapping[int, Angles] = field(default_factory=dict)  # of the new tokens, by width
    # And `Attention.forward` these:
    window: int | None = None
    sink: Tensor | None = None
    query_latent: Callable[[Tensor], Tensor] = torch.clone
    router_queries: Any = None
    router_state: State = field(default_factory=dict)

    @property
    def documents(self) -> Tensor | None:
        """The `positions` that the kernels take."""
        return self.positions if self.packed else None

    def rope(
        self, x: Tensor, positions: Tensor | None = None, *, first: int = 0, last: int = 0
    ) -> Tensor:
        """Rotate `[batch, time, heads, width]` by each token's position, or by the given ones.

        With `first` or `last`, only that many columns turn.
        """
        if self.rotary is None:
            return x
        time, width = x.size(1), x.size(-1)
        if 0 < first < width:
            return torch.cat([self.rope(x[..., :first], positions), x[..., first:]], dim=-1)
        if 0 < last < width:
            return torch.cat([x[..., :-last], self.rope(x[..., -last:], positions)], dim=-1)
        if positions is None:
            if width in self.angles and self.angles[width][0].size(1) == time:
                return rotate(x, self.angles[width])
            positions = self.strategy.rotary_positions(self, time)
        return rotate(x, self.rotary.angles(positions, width))

    # Reading

    def attend(
        self,
        q: Tensor,
        k: Tensor | Factored,
        v: Tensor | Factored,
        k_shared: Tensor | None = None,
        *,
        scale: float,
        window: int | None = None,
        score_mod: ScoreMod | None = None,
        return_lse: bool = False,
    ) -> Any:
        """`zoo.kernels.attention`, with the layer's documents, window, sink and routing."""
        read = Read(q, (k, v, k_shared), scale, window, self._sink(q), score_mod, return_lse)
        return self.strategy.attend(self._limited(read), self)

    def attend_rebuilt(self, q: Tensor, rebuild: Rebuild, *, scale: float, **options: Any) -> Any:
        """`attend` over keys too large to build at once. Decoding rebuilds them tile by tile."""
        read = Read(q, rebuild, scale, sink=self._sink(q), **options)
        return self.strategy.attend(self._limited(read), self)

    def attend_pooled(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        size: int,
        *,
        scale: float,
        chosen: Tokens | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attend over the entries of `pool` that are complete. Gives the log-sum-exp too."""
        return self.strategy.attend_pooled(Read(q, (k, v, None), scale, chosen=chosen), size, self)

    def mask(self, q: Tensor, k: Tensor) -> Tensor:
        """`[batch, heads or 1, queries, keys]`, true where `attend` would let a query read."""
        return self.strategy.mask(self._limited(Read(q, (k, k, None), q.size(3) ** -0.5)), self)

    def _limited(self, read: Read) -> Read:
        """Restrict a read to the layer's window, or to the keys that its router chooses."""
        if not self.strategy.stepping:  # built once, for the router and the kernel
            read = read._replace(source=read.keys())
        if self.window is not None:
            read = read._replace(window=min(self.window, read.window or self.window))
        if self.routing is None:
            return read
        if read.window is not None:
            raise ZooError("A layer cannot have both a window and routing.")
        if self.router is not None:
            chosen = self.router.choose(self.router_queries, self.router_state, read, self)
        else:
            k, _, k_shared = read.keys()
            keys: dict[str, Any] = {"k_shared": k_shared, "positions": self.documents}
            chosen = kernels.choose_blocks(read.q, k, self.routing, kernel=self.kernel, **keys)
        return read if self.warming_up else read._replace(chosen=chosen)

    def _sink(self, q: Tensor) -> Tensor | None:
        """A sink logit for each head of `q`, which may repeat the layer's, as MLRA's does."""
        if self.sink is None or q.size(2) == len(self.sink):
            return self.sink
        if q.size(2) % len(self.sink):
            raise ZooError(
                f"model.sink has a logit for each of {len(self.sink)} heads, but this variant "
                f"attends with {q.size(2)}."
            )
        return self.sink.repeat(q.size(2) // len(self.sink))

    # State beyond one entry for each token. The cache finds each piece by its name.

    def lookback(self, name: str, x: Tensor, count: int) -> tuple[Tensor, ...]:
        """The new tokens' `x` delayed by 1 to `count` tokens, and zero before a document."""
        positions, time = self._new_positions(name, x), x.size(1)
        joined = self.with_past(name, x, count)
        delayed = [joined.narrow(1, count - n, time) for n in range(1, count + 1)]
        if self.packed:
            delayed = [d.where(_like(positions >= n, d), 0) for n, d in enumerate(delayed, 1)]
        return tuple(delayed)

    def with_past(self, name: str, x: Tensor, count: int) -> Tensor:
        """`x` with the row's previous `count` tokens in front. It ignores document boundaries."""
        self._new_positions(name, x)
        return self.strategy.with_tail(name, x, count)

    def recur(
        self, name: str, initial: Tensor, step: Step, *inputs: Tensor, scan: Step | None = None
    ) -> Tensor:
        """Run a state of fixed size along the new tokens, giving `[batch, time, ...]` outputs.

        Args:
            name: Of the state.
            initial: `[batch, ...]`: the state at the start of each document.
            step: `(state, *inputs of one token) -> (output, next state)`.
            inputs: Each `[batch, time, ...]`.
            scan: `(state, starts, *inputs) -> (outputs, last state)`: the same for many tokens at
                once. It must start afresh wherever `starts`, `[batch, time]`, is true.
        """
        starts = (self._new_positions(name, *inputs) == 0).expand(len(initial), -1)

        def reset(state: Tensor, time: int) -> Tensor:
            return initial.where(_like(starts[:, time], state), state) if self.packed else state

        def run(state: Tensor) -> tuple[Tensor, Tensor]:
            if scan is None or self.strategy.stepping:
                return self.strategy.loop(step, state, inputs, reset)
            return scan(reset(state, 0), starts, *inputs)

        return self.strategy.recur(name, initial, run)

    def delta_rule(
        self,
        name: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        *,
        scale: float,
    ) -> Tensor:
        """`zoo.kernels.delta_rule` as a recurrence, whose memory is zero at a document's start."""
        rule = partial(self.strategy.delta_rule, scale=scale, kernel=self.kernel)

        def scan(memory: Tensor, starts: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
            return rule(*tokens, state=memory, starts=starts if self.packed else None)

        def step(memory: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
            out, memory = rule(*(x[:, None] for x in token), state=memory)
            return out[:, 0], memory

        zero = v.new_zeros((), dtype=torch.promote_types(v.dtype, torch.float32))
        empty = zero.expand(len(v), v.size(2), k.size(3), v.size(3))
        return self.recur(name, empty, step, q, k, v, log_decay, beta, scan=scan)

    def pool(self, name: str, size: int, reduce: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """One entry for each `size` tokens of a document, cached too: `[batch, slots, ...]`.

        `reduce` gets each input as `[batch, groups, size, ...]`, and gives `[batch, groups, ...]`.
        Some slots are empty or still to come, so read them by `attend_pooled` or `top_blocks`.
        """
        self._new_positions(name, *inputs)
        batch = max(len(x) for x in inputs)
        rows = [x.expand(batch, *x.shape[1:]) for x in inputs]
        return self.strategy.pool(name, size, reduce, rows, self)

    def _new_positions(self, name: str, *inputs: Tensor) -> Tensor:
        positions = self.strategy.places(self).positions
        if any(x.dim() < 2 or x.size(1) != positions.size(1) for x in inputs):
            raise ZooError(
                f"'{name}' needs [batch, time, ...] tensors of the new tokens alone. The state in "
                "`mix` holds the cached ones too, so ask for it in `project`."
            )
        return positions

    # For routers

    def mean_keys(self, read: Read, size: int) -> Tensor:
        """Each block's mean key, in float32, in the slots of `pool`."""
        return self.strategy.mean_keys(read, size, self)

    def top_blocks(self, q: Tensor, summaries: Tensor, size: int, picks: int) -> Blocks:
        """For each head of `q`, the earlier blocks with the highest `q · summary`."""
        return self.strategy.top_blocks(q, summaries, size, picks, self)

    def top_keys(self, index: Index, picks: int) -> Tokens:
        """For each query, the keys with the highest scores. Of equals, the earliest."""
        return self.strategy.top_keys(index, picks, self)

    def top_blocks_of(self, index: Index, size: int, picks: int) -> Blocks:
        """For each query and group, the earlier blocks that hold the highest scores."""
        return self.strategy.top_blocks_of(index, size, picks, self)

    def train_index(self, name: str, index: Index, read: Read) -> None:
        """Add the loss KL(attention ‖ softmax(scores)), over `read.chosen` or, warming up, all."""
        if self.losses is not None:
            read = read._replace(chosen=None) if self.warming_up else read
            self.add_loss(name, self.strategy.index_loss(index, read, self))

    def add_loss(self, name: str, value: Tensor) -> None:
        """Add a mean over tokens to what training minimises. No reported loss includes it."""
        if self.losses is not None:
            value = value.to(torch.promote_types(value.dtype, torch.float32)).mean()
            self.losses[name] = self.losses[name] + value if name in self.losses else value


def _like(mask: Tensor, x: Tensor) -> Tensor:
    """With trailing axes, to broadcast against `x`."""
    return mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))
