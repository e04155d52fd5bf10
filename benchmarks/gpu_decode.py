"""The `decode` part of `gpu_kernels.py`: bytes of cache read each second, against the card's peak.

Steps are replayed from a CUDA graph, as generation replays them, and take turns over enough caches
that none stays in L2. A routed step comes with its blocks chosen.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from unittest import mock

import torch
from torch import Tensor

from benchmarks.race import DEVICE, race
from benchmarks.triton_steps import STEPS, Shape, full_step, step_work
from zoo.kernels import Call, Routing
from zoo.kernels.backends import backend
from zoo.kernels.call import Step
from zoo.kernels.triton_backend import decoding, launch
from zoo.kernels.triton_backend.tilings import Tiling
from zoo.model.measuring.timing import Work, peak_bandwidth

Decoder = Callable[[Step], tuple[Tensor, Tensor]]

PAST_L2 = 2**29  # bytes
SIZES = (1, 2**17), (1, 2**20), (8, 2**17), (3, 150_000)  # batch and length
TINY_STEPS = {
    "tied": Shape(4, 2, 16, 8, 32, tied=True),
    "factored": Shape(4, 2, 16, 0, 16, factored=True),
    "routed": Shape(2, 2, 16, 0, 16, routing=Routing(16, 2)),
}


def decode(call: Call, given: Namespace) -> None:
    for batch, length in [(1, 48)] if given.tiny else SIZES:
        for name, shape in (TINY_STEPS if given.tiny else STEPS).items():
            moved = step_work(shape, batch, length)[1] * call.dtype.itemsize // 2
            caches = 1 if given.tiny else -(-PAST_L2 // moved)
            steps = [full_step(shape, batch, length, *call[:2]) for _ in range(caches)]
            works = {label: _replayed(way, steps) for label, way in _decoders(steps[0]).items()}
            rates = {"TB/s": moved / 1e12, "of peak": moved / peak_bandwidth(DEVICE)}
            title = f"{name}, {batch} x {length}"
            race(title, works, given, rates=rates, least_seconds=0.01, calls=caches)
            del steps, works  # before the next are allocated


def _decoders(x: Step) -> dict[str, Decoder]:
    ways: dict[str, Decoder] = {f"zoo {name}": backend(name).decode for name in ("triton", "torch")}
    for tiling in decoding.tilings_of(x)[1:]:
        ways[f"tiling {'/'.join(map(str, tiling))}"] = partial(_with_tiling, tiling)
    return ways


def _with_tiling(tiling: Tiling, x: Step) -> tuple[Tensor, Tensor]:
    with (
        mock.patch.object(decoding, "tilings_of", return_value=[tiling]),
        mock.patch.object(launch.Launch, "run_untimed", lambda self, *_: self.start(tiling)),
    ):
        return decoding.decode(x)


def _replayed(way: Decoder, steps: list[Step]) -> Work:
    """The graph is captured in the first call, where a race reports a failure."""

    def each_step() -> Tensor:
        return [way(x)[0] for x in steps][-1]

    @cache
    def captured() -> tuple[torch.cuda.CUDAGraph, Tensor]:
        each_step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, each_step()

    def replay() -> Tensor:
        graph, out = captured()
        graph.replay()
        return out

    return replay if DEVICE.type == "cuda" else each_step
