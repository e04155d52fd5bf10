"""The `decode` part of `gpu_kernels.py`: bytes of cache read each second, against a plain copy.

Steps are replayed from a CUDA graph, as generation replays them, and take turns over enough caches
that none stays in L2. A routed step comes with its blocks chosen.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.triton_steps import STEPS, Shape, full_step, step_work
from zoo.kernels import Call, Routing
from zoo.kernels.backends import backend
from zoo.kernels.call import Step
from zoo.kernels.triton_backend import decoding, launch
from zoo.kernels.triton_backend.tilings import Tiling

Row = dict[str, Any]
Decoder = Callable[[Step], tuple[Tensor, Tensor]]

ROUNDS, REPLAYS = 5, 20
PAST_L2 = 2**29  # bytes
SIZES = (1, 2**17), (1, 2**20), (8, 2**17), (3, 150_000)  # batch and length
TINY_STEPS = {
    "tied": Shape(4, 2, 16, 8, 32, tied=True),
    "factored": Shape(4, 2, 16, 0, 16, factored=True),
    "routed": Shape(2, 2, 16, 0, 16, routing=Routing(16, 2)),
}


def decoding_races(call: Call, tiny: bool) -> Iterator[tuple[str, Iterator[Row]]]:
    source = torch.randn(2**10 if tiny else PAST_L2, dtype=call.dtype, device=call.device)
    copy = _timer([partial(torch.empty_like(source).copy_, source)], call.device)
    copy_rate = 2 * source.nbytes / statistics.median(copy() for _ in range(ROUNDS))
    yield "copy", iter([{"contender": "read and written", "TB/s": copy_rate / 1e12}])
    for batch, length in [(1, 48)] if tiny else SIZES:
        for name, shape in (TINY_STEPS if tiny else STEPS).items():
            moved = step_work(shape, batch, length)[1] * call.dtype.itemsize // 2
            caches = 1 if tiny else -(-PAST_L2 // moved)
            steps = [full_step(shape, batch, length, *call[:2]) for _ in range(caches)]
            yield f"{name}, {batch} x {length}", _race(steps, moved, copy_rate)
            del steps  # before the next are allocated


def _race(steps: list[Step], moved: int, copy_rate: float) -> Iterator[Row]:
    contenders: dict[str, Decoder] = {f"zoo {n}": backend(n).decode for n in ("triton", "torch")}
    for tiling in decoding.tilings_of(steps[0])[1:]:
        contenders[f"tiling {'/'.join(map(str, tiling))}"] = partial(_with_tiling, tiling)
    rows, timers, first = {}, {}, None
    for label, decode in contenders.items():
        try:
            out = decode(steps[0])[0].float()
            timers[label] = _timer([partial(decode, x) for x in steps], out.device)
        except Exception as error:
            yield {"contender": label, "failed": f"{type(error).__name__}: {error}"[:300]}
            continue
        first = out if first is None else first
        difference = ((out - first).norm() / first.norm()).item()
        rows[label] = {"contender": label, "relative difference": difference}
    rounds = [{label: timer() for label, timer in timers.items()} for _ in range(ROUNDS)]
    for label, row in rows.items():
        seconds = statistics.median(times[label] for times in rounds)
        rate = moved / seconds
        yield row | {"ms": seconds * 1e3, "TB/s": rate / 1e12, "of copy": rate / copy_rate}


def _with_tiling(tiling: Tiling, x: Step) -> tuple[Tensor, Tensor]:
    with (
        mock.patch.object(decoding, "tilings_of", return_value=[tiling]),
        mock.patch.object(launch.Launch, "run_untimed", lambda self, *_: self.start(tiling)),
    ):
        return decoding.decode(x)


def _timer(calls: list[Callable[[], object]], device: torch.device) -> Callable[[], float]:
    """A function that measures the mean seconds of these calls."""

    def replay() -> None:
        for call in calls:
            call()

    replay()
    run: Callable[[], None] = replay
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay()
        run = graph.replay

    def seconds() -> float:
        run()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / REPLAYS / len(calls)

    return seconds
