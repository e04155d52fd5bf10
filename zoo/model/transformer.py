"""The model that users hold: the network, and generation from it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.kernels import Kernel
from zoo.model import parallel
from zoo.model.architecture import Architecture
from zoo.model.checking import soundness
from zoo.model.decoding import generation
from zoo.model.decoding.cache import Cache
from zoo.model.network import Block, Network
from zoo.model.surveying.abilities import require_masks, require_options_in_effect
from zoo.model.surveying.survey import survey
from zoo.model.weights import is_sharded


class Transformer(Network):
    """A language model around any variants. It takes the arguments of `Network`."""

    def __init__(
        self,
        architecture: Architecture,
        seed: int = 0,
        kernel: Kernel = "auto",
        place: Callable[[Block], object] = lambda block: None,
    ) -> None:
        super().__init__(architecture, seed, kernel, place)
        has_options = any(
            layer.site.window
            or layer.site.sink
            or layer.routing
            or layer.site != block.attention.site
            for layer, block in zip(self.layers, self.blocks, strict=True)
        )
        if has_options and not any(map(is_sharded, self.parameters())):
            try:
                layers = survey(self)
            except ZooError:
                raise
            except Exception:  # it needs another device or dtype, and is examined again there
                return
            require_options_in_effect(self, layers)

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 32, **sampling: Any
    ) -> list[list[int]]:
        """The new ids after each prompt's ids. `Sampling` describes the options."""
        steps = list(self.stream(prompts, max_new_tokens, **sampling))
        return [
            [t for step in steps if (t := step[row]) is not None] for row in range(len(prompts))
        ]

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 32, **sampling: Any
    ) -> Iterator[list[int | None]]:
        """Like `generate`, step by step: each row's next id, or None once the row has stopped."""
        steps = generation.stream(self, prompts, max_new_tokens, generation.Sampling(**sampling))
        self.require_decoding(max(map(len, prompts), default=0) + max_new_tokens)
        return steps

    def extend(self, tokens: Tensor, cache: Cache, last_only: bool = False) -> Tensor:
        """The logits of `[batch, time]` tokens that follow those in the cache, and join them."""
        if cache.length == 0:
            self.require_decoding(cache.capacity)
            if any(cache.padding):
                require_masks(self, "A cache's padding")
        return cache.extend(self, tokens, last_only)

    def require_decoding(self, length: int) -> None:
        """Refuse a design whose cache would not give the logits of a full pass."""
        soundness.require_for_decoding(self.design, self.device, length, self.dtype)

    def require_scoring(self, length: int, masked: bool = False) -> None:
        """Refuse a design whose loss would mislead, such as one that reads the future."""
        where = self.device, length, self.dtype
        soundness.require_for_scores(self.design, *where, cast=True, masked=masked)
        soundness.require_causal_as_trained(self, length, self.dtype)

    @property
    def design(self) -> Architecture:
        """The architecture as it runs now. A hybrid run ends with its routing off."""
        return self.architecture if self.routed else self.architecture.without_routing()

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype


def tensor_parallel(model: Transformer) -> Transformer:
    """Split a model in place over the processes of `torch.distributed`, which all then run it."""
    if (ranks := torch.distributed.get_world_size()) > 1:
        soundness.require_for_shards(model.design, model.device, ranks)
        parallel.split(model)
    return model
