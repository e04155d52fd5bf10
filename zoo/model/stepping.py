"""One decoding step after another, replayed from a CUDA graph where that is possible."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zoo.errors import first_line
from zoo.model.cache import Cache

if TYPE_CHECKING:
    from zoo.model.transformer import Transformer

Replay = Callable[[Tensor], Tensor]


class Stepper:
    """Gives the `[batch, vocab]` logits that follow one more token in each row.

    A graph fixes its shapes, so it sees a little more of the cache than is filled, and is captured
    anew when that is used up. A variant may assume otherwise, or wait on the host. So each graph is
    compared with an ordinary step before it is trusted.
    """

    def __init__(self, model: "Transformer", cache: Cache) -> None:
        self.model, self.cache = model, cache
        self.graphs = (
            cache.tokens.device.type in _CAPTURE and not cache.scores_itself and model.ranks == 1
        )
        self.replay: Replay | None = None
        self.visible = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        self.cache.advance(1)
        if self.replay is not None and self.cache.length <= self.visible:
            for layer in self.cache.layers:
                layer.means_end += layer.means_end > 0  # the graph keeps them up to date
            return self.replay(tokens)
        logits = self._step(tokens, None)
        if self.graphs and self.cache.capacity - self.cache.length >= _WORTH_CAPTURING:
            self._capture(tokens, logits)
        return logits

    def _step(self, tokens: Tensor, visible: int | None) -> Tensor:
        """Repeating a step only writes the same numbers to the same places."""
        contexts = self.cache.contexts(self.model, tokens[:, None], visible)
        return self.model.logits(self.model.hidden(tokens[:, None], contexts)[:, 0])

    def _capture(self, tokens: Tensor, expected: Tensor) -> None:
        length = self.cache.length
        self.visible = min(self.cache.capacity, length + max(_HEADROOM, length // 16))
        self.replay = None
        try:
            replay = _CAPTURE[tokens.device.type](lambda x: self._step(x, self.visible), tokens)
            error = (replay(tokens) - expected).abs().max() / expected.abs().max()
            fault = (
                None
                if error <= max(1e-3, 16 * torch.finfo(expected.dtype).eps)
                else "its logits differ"
            )
        except RuntimeError as raised:
            fault = first_line(raised)
        if fault is None:
            self.replay = replay
        else:
            logging.getLogger("zoo").info("Decoding without a CUDA graph: %s", fault)
            self.graphs = False
            self._step(tokens, None)  # in case the attempt cached something else


def _cuda_graph(step: Replay, example: Tensor) -> Replay:
    tokens, graph = example.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.device(tokens.device):
        mode = torch.cuda.get_sync_debug_mode()
        step(tokens)  # kernels are checked and compiled here, outside the capture
        torch.cuda.set_sync_debug_mode("error")  # a failed capture is harder to recover from
        try:
            step(tokens)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        with torch.cuda.graph(graph):
            logits = step(tokens)

    def replay(new: Tensor) -> Tensor:
        tokens.copy_(new)
        graph.replay()
        return logits.clone()

    return replay


_CAPTURE = {"cuda": _cuda_graph}
_WORTH_CAPTURING = 16  # steps still to come
_HEADROOM = 1024  # the fewest steps that one graph serves
