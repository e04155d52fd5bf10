"""The preallocated cache: each layer's state for every token so far, and the tokens' ids."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zoo.attention import Context, State
from zoo.attention.history import History, Reader, Span
from zoo.errors import ZooError
from zoo.model.survey import survey

if TYPE_CHECKING:
    from zoo.model.transformer import Transformer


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
    """

    def __init__(
        self, model: "Transformer", batch: int, capacity: int, padding: Sequence[int] | None = None
    ) -> None:
        layers, device = survey(model), model.embedding.weight.device
        self.scores_itself = not all(layer.calls for layer in layers)
        per_token = sum(layer.state[name].nbytes for layer in layers for name in layer.own)
        _require_room(device, batch, capacity, per_token + 4)
        self.capacity, self.length, self.routed = capacity, 0, True
        self.padding = tuple(padding or [0] * batch)
        self.tokens = torch.zeros(batch, capacity, dtype=torch.int32, device=device)
        self.window = torch.tensor([[n, 0] for n in self.padding], dtype=torch.int32, device=device)
        buffers: dict[int, Tensor] = {}
        self.layers = []
        for layer in layers:
            buffers |= {
                id(layer.state[n]): _buffer(layer.state[n], batch, capacity) for n in layer.own
            }
            self.layers.append(
                History({n: buffers[id(t)] for n, t in layer.state.items()}, layer.own)
            )

    @property
    def state_bytes(self) -> int:
        """What the variant caches. Beside it are four bytes of id per token, and `means_bytes`."""
        return sum(layer.buffers[name].nbytes for layer in self.layers for name in layer.own)

    @property
    def means_bytes(self) -> int:
        return sum(means.nbytes for layer in self.layers for means in layer.means)

    def advance(self, count: int) -> None:
        """Count tokens that are about to be written. This is the part that runs on the host."""
        if self.length + count > self.capacity:
            raise ZooError(f"The cache holds {self.capacity} tokens, not {self.length + count}.")
        self.length += count
        self.window[:, 1] = self.length

    def contexts(self, model: "Transformer", tokens: Tensor, visible: int | None) -> list[Context]:
        """Each layer's context for the newest tokens. Giving `visible` fixes the shapes."""
        count = tokens.size(1)
        written = torch.arange(-count, 0, device=tokens.device) + self.window[0, 1]
        span = Span(
            written, self.length, visible or self.length, self.window, self.padding, bool(visible)
        )
        self.tokens.index_copy_(1, written, tokens.int())
        packed = any(self.padding)
        positions = torch.arange(span.visible, device=tokens.device)[None]
        if packed:  # the padding is a document of its own
            positions = positions - self.window[:, :1].where(positions >= self.window[:, :1], 0)
        past = {"tokens": self.tokens[:, : span.visible], "positions": positions, "packed": packed}

        def reading(index: int, ctx: Context) -> Context:
            routing = ctx.routing if self.routed else None
            history, reads_previous = (
                self.layers[index],
                model.blocks[index].attention.reads_previous,
            )

            def remember(state: State) -> tuple[State, Context]:
                previous = (
                    self.layers[index - 1].visible(span) if reads_previous and index else None
                )
                reader = Reader(history, span, routing, ctx.kernel) if count == 1 else None
                view = replace(ctx, routing=routing, previous=previous, reader=reader, **past)  # type: ignore[arg-type]
                return history.extend(state, span), view

            return replace(ctx, remember=remember)

        fresh = model.contexts(tokens, positions.index_select(1, written))
        return [reading(index, ctx) for index, ctx in enumerate(fresh)]


def _buffer(example: Tensor, batch: int, capacity: int) -> Tensor:
    """`[batch, capacity, ...]`, stored with each head's tokens side by side."""
    shape = example.shape[2:]
    # A CUDA graph reads past the end, and needs finite numbers there. On a CPU, pages that are
    # never touched cost nothing.
    new = torch.Tensor.new_zeros if example.is_cuda else torch.Tensor.new_empty
    if len(shape) != 2:
        return new(example, (batch, capacity, *shape))
    return new(example, (batch, shape[0], capacity, shape[1])).transpose(1, 2)


def _require_room(device: torch.device, batch: int, capacity: int, per_token: int) -> None:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = torch.cuda.mem_get_info(device)[0] + spare
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (needed := batch * capacity * per_token) > room:
        raise ZooError(
            f"The cache would not fit: {batch} × {capacity:,} tokens need {needed / 2**30:,.1f} "
            f"GiB, and {device} has {room / 2**30:,.1f}. Use fewer or shorter sequences."
        )
