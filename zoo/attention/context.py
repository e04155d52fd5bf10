"""What a layer knows in each call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zoo import kernels
from zoo.attention.history import Reader
from zoo.attention.keys import Factored, Rebuild, whole
from zoo.attention.rope import Angles, Rope, rotate
from zoo.kernels import Kernel, Routing, reference
from zoo.kernels.call import Operands
from zoo.kernels.routing import choose_blocks

State = dict[str, Tensor]


@dataclass(frozen=True)
class Context:
    """Immutable, because activation checkpointing replays a layer with the same object.

    In `project`, `tokens`, `positions` and `previous` cover the tokens of `x`. In `mix` and
    `decode` they cover those of the state, which in generation include the cached ones.

    Attributes:
        tokens: `[batch, time]` ids.
        positions: `[batch or 1, time]`, restarting at each masked document.
        packed: Whether rows may hold several documents, which must not read each other.
        routing: MoBA's rule for this layer, or None.
        kernel: The back end, or the choice of them, that `attend` uses.
        previous: The previous layer's state, for a layer that sets `reads_previous`.
    """

    tokens: Tensor
    positions: Tensor
    packed: bool = False
    routing: Routing | None = None
    kernel: Kernel = "auto"
    previous: State | None = None
    rotary: Rope = field(default_factory=Rope)
    angles: Mapping[int, Angles] = field(default_factory=dict)  # the queries', by width
    attention: Callable[..., Tensor] = kernels.attention  # swapped to observe a layer's calls
    # In generation: caches a state, and returns all that is cached with the context to read it in.
    remember: Callable[[State], tuple[State, "Context"]] | None = None
    reader: Reader | None = None  # in a decoding step

    def rope(self, x: Tensor) -> Tensor:
        """Rotate `[batch, time, heads, width]` by each token's position."""
        time, width = x.size(1), x.size(-1)
        if width in self.angles and self.angles[width][0].size(1) == time:
            return rotate(x, self.angles[width])
        return rotate(x, self.rotary.angles(self.positions[:, -time:], width))

    def attend(
        self,
        q: Tensor,
        k: Tensor | Factored,
        v: Tensor | Factored,
        k_shared: Tensor | None = None,
        *,
        scale: float,
    ) -> Tensor:
        """`zoo.kernels.attention`, with this layer's kernel, document masks and routing."""
        if self.reader is not None:
            return self.reader.attend(q, k, v, k_shared, scale)
        return self.attention(
            *(q, whole(k), whole(v)),
            scale=scale,
            k_shared=k_shared,
            positions=self.positions if self.packed else None,
            routing=self.routing,
            kernel=self.kernel,
        )

    def attend_rebuilt(self, q: Tensor, rebuild: Rebuild, *, scale: float) -> Tensor:
        """`attend` over keys too large to build at once. Decoding rebuilds them tile by tile."""
        if self.reader is not None:
            return self.reader.attend_rebuilt(q, rebuild, scale)
        return self.attend(q, *rebuild(lambda x: x), scale=scale)

    def mask(self, q: Tensor, k: Tensor) -> Tensor:
        """`[batch, heads or 1, queries, keys]`, true where `attend` would let a query read."""
        x = Operands(q, k, k, None, self.positions if self.packed else None, None, 0, 1.0)
        if self.routing is not None:
            with torch.autocast(q.device.type, enabled=False):
                chosen = choose_blocks(x, self.routing)
            x = x._replace(chosen=chosen, block_size=self.routing.block_size)
        return reference.mask(x).transpose(1, 2)
