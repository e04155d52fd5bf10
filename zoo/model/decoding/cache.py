"""The preallocated cache. What it holds is measured from the layers, which never declare it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.model import memory
from zoo.model.decoding.axes import Axis, Growing, Pass, Ring, Unrolled
from zoo.model.decoding.stores import Decoding, Store
from zoo.model.network import Network, read_by
from zoo.model.surveying.abilities import reads_in_any_order
from zoo.model.surveying.facts import ROUTERS, LayerFacts
from zoo.model.surveying.survey import survey, survey_steps


class Cache:
    """Room for `capacity` tokens in each of `batch` rows. `Transformer.extend` fills it.

    Args:
        model: Its layers decide what is stored.
        batch: Rows.
        capacity: Tokens per row, padding included.
        padding: How many tokens at the start of each row are padding, which nothing reads.

    Attributes:
        length: Tokens per row so far.
        routed: Whether the model's routing applies to the next tokens.
        replayable: Whether a step can keep its shapes while the cache fills, for a CUDA graph.
    """

    def __init__(
        self, model: Network, batch: int, capacity: int, padding: Sequence[int] | None = None
    ) -> None:
        layers, device = survey_steps(model, survey(model)), model.device
        _require_room(device, batch, capacity, batch * row_bytes(layers, capacity))
        self.capacity, self.length, self.routed = capacity, 0, model.routed
        self.replayable = not any(facts.scores_itself for facts in layers)
        self.padding = tuple(padding or [0] * batch)
        self.firsts = torch.tensor(self.padding, device=device)[:, None]
        self.ends = self.firsts.new_zeros(1, 1)
        self.ids = None
        if _keeps_ids(layers):
            self.ids = torch.zeros(batch, capacity, dtype=torch.int32, device=device)
        self.layers: list[Store] = []
        behind: dict[int, Tensor] = {}  # each example tensor's buffer
        for index, (facts, block) in enumerate(zip(layers, model.blocks, strict=True)):
            buffers = {
                name: _buffer(facts, name, (batch, *shape), dtype, device)
                for name, (shape, dtype) in facts.shapes(capacity).items()
            }
            behind |= {id(facts.state[name]): buffers[name] for name in facts.own}
            state = {name: behind[id(example)] for name, example in facts.state.items()}
            previous, earlier = None, ()
            if facts.looks_at & {"previous", "earlier"}:
                previous, earlier = read_by(block, index, list(map(_variants_state, self.layers)))
            in_place = reads_in_any_order(block.attention, facts)
            self.layers.append(Store(facts, buffers, state, previous, earlier, in_place))

    @property
    def nbytes(self) -> int:
        """All that it has allocated."""
        buffers = [buffer for layer in self.layers for buffer in layer.buffers.values()]
        return sum(x.nbytes for x in (*buffers, self.ids) if x is not None)

    @torch.no_grad()
    def extend(self, model: Network, tokens: Tensor, last_only: bool = False) -> Tensor:
        """The logits of `[batch, time]` tokens that follow those in the cache, and join them."""
        if tokens.dim() != 2 or len(tokens) != len(self.padding) or not tokens.size(1):
            wanted = f"[{len(self.padding)}, time] tokens"
            raise ZooError(f"This cache takes {wanted}, not {list(tokens.shape)}.")
        self.advance(tokens.size(1))
        hidden = self.run(model, tokens)
        return model.logits(hidden[:, -1:] if last_only else hidden)

    def finish_prompt(self, model: Network) -> None:
        """Mark the prompt's end. With `routing.decode: full`, later tokens are not routed."""
        if (policy := model.architecture.routing) and policy.decode == "full":
            self.routed = False

    def advance(self, count: int) -> None:
        """Count tokens that are about to be written. This is the part that runs on the host."""
        if self.length + count > self.capacity:
            raise ZooError(f"The cache holds {self.capacity} tokens, not {self.length + count}.")
        self.length += count
        self.ends.fill_(self.length)

    def run(self, model: Network, tokens: Tensor, visible: int | None = None) -> Tensor:
        """The hidden states of the newest tokens. Giving `visible` fixes the shapes."""
        now = Pass(
            count=tokens.size(1),
            end=self.length,
            visible=visible or self.length,
            fixed=visible is not None,
            padding=self.padding,
            firsts=self.firsts,
            ends=self.ends,
        )
        if self.ids is not None:
            self.ids.index_copy_(1, now.index[0], tokens.int())
        axes: dict[tuple[int | None, bool], Axis] = {}
        strategies = []
        for store in self.layers:
            kind = store.facts.ring, store.in_place and now.count == 1
            if kind not in axes:
                axes[kind] = self._axis(now, *kind)
            strategies.append(Decoding(store, now, axes[kind], self.ids))
        unrouted = {} if self.routed else {"routing": None, "router": None}
        positions = now.places.positions
        contexts = model.contexts(tokens, positions, strategies, packed=now.padded, **unrouted)
        return model.hidden(tokens, contexts)[0]

    def bookmark(self) -> Callable[[], None]:
        """A function that undoes the next step. Only state of a fixed size needs restoring."""
        moving = [layer.buffers[name] for layer in self.layers for name in layer.facts.fixed]
        copies = [buffer.clone() for buffer in moving]

        def rewind() -> None:
            for buffer, copy in zip(moving, copies, strict=True):
                buffer.copy_(copy)

        return rewind

    def _axis(self, now: Pass, ring: int | None, in_place: bool) -> Axis:
        if ring is None or ring >= self.capacity:
            return Growing(now)
        return Ring(now, ring) if in_place else Unrolled(now, ring)


def row_bytes(layers: list[LayerFacts], capacity: int) -> int:
    """`Cache.nbytes` for one row, without allocating it."""
    shapes = (each for facts in layers for each in facts.shapes(capacity).values())
    ids = 4 * capacity if _keeps_ids(layers) else 0
    return ids + sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)


def _keeps_ids(layers: list[LayerFacts]) -> bool:
    return any("tokens" in facts.looks_at and facts.state for facts in layers)


def _variants_state(store: Store) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in store.state.items() if not name.startswith(ROUTERS)}


def _buffer(
    facts: LayerFacts, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    # What is read before it is written must be finite. A growing buffer on a CPU never is, and its
    # pages cost nothing until they are touched.
    lazy = device.type == "cpu" and name in facts.own and facts.ring is None
    new = torch.empty if lazy else torch.zeros
    if len(shape) != 4 or name in facts.fixed:
        return new(shape, dtype=dtype, device=device)
    batch, time, heads, width = shape  # stored with each head's tokens side by side
    return new((batch, heads, time, width), dtype=dtype, device=device).transpose(1, 2)


def _require_room(device: torch.device, batch: int, capacity: int, needed: int) -> None:
    room = memory.capacity(device)
    if device.type == "cuda":
        room -= torch.cuda.memory_allocated(device)
    if needed > room:
        raise ZooError(
            f"The cache would not fit: {batch} × {capacity:,} tokens need {needed / 2**30:,.1f} "
            f"GiB, and {device} has {room / 2**30:,.1f}. Use fewer or shorter sequences."
        )
