"""One decoding step after another, replayed from a CUDA graph where that is possible."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from zoo.errors import first_line
from zoo.model.decoding.cache import Cache
from zoo.model.network import Network

Replay = Callable[[Tensor], Tensor]


class Stepper:
    """Gives the `[batch, vocab]` logits that follow one more token in each row.

    A graph fixes its shapes, so it sees a little more of the cache than is filled, and is captured
    anew when that is used up. A variant may assume otherwise, or wait on the host. So each graph is
    compared with an ordinary step before it is trusted.
    """

    def __init__(self, model: Network, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self.graphs = model.device.type in _CAPTURE and cache.replayable and model.ranks == 1
        self.replay: Replay | None = None
        self.visible = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        cache = self.cache
        cache.advance(1)
        if self.replay is not None and cache.length <= self.visible:
            return self.replay(tokens)
        # A row's first token starts its recurrences, which a graph would then do at every step.
        if self.graphs and 1 < cache.length <= cache.capacity - _WORTH_CAPTURING:
            return self._step_and_capture(tokens)
        return self._step(tokens, None)

    def _step(self, tokens: Tensor, visible: int | None) -> Tensor:
        return self.model.logits(self.cache.run(self.model, tokens[:, None], visible)[:, 0])

    def _step_and_capture(self, tokens: Tensor) -> Tensor:
        length, rewind = self.cache.length, self.cache.bookmark()
        expected = self._step(tokens, None)
        self.visible = min(self.cache.capacity, length + max(_HEADROOM, length // 16))
        self.replay = None
        try:
            replay = _CAPTURE[tokens.device.type](lambda x: self._step(x, self.visible), tokens)
            rewind()
            error = (replay(tokens) - expected).abs().max() / expected.abs().max()
            allowed = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
            fault = None if error <= allowed else "its logits differ"
        except RuntimeError as raised:
            fault = first_line(raised)
        if fault is None:
            self.replay = replay
        else:
            logging.getLogger("zoo").info("Decoding without a CUDA graph: %s", fault)
            self.graphs = False
            rewind()
            self._step(tokens, None)  # in case the attempt cached something else
        return expected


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
