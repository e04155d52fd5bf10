"""Launch a kernel with the fastest of its tilings.

`triton.autotune` sees neither the dtypes nor the outputs inside our tuples of strips, and would
tune for good on the short sequence with which a back end is first checked.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.testing
from torch import Tensor

from zoo.kernels.call import Call, Operands
from zoo.kernels.triton_backend.tiles import INTERPRETED, Matrix, cut, joined, matrix
from zoo.kernels.triton_backend.tilings import (
    SMALLEST,
    Tiling,
    decoders_per_processor,
    decoding_shortlist,
    shortlist,
)

_TUNED_FROM = 1024, 4096  # queries: each of these ranges is tuned once, and shorter calls never
_INTERPRETED_TILING = Tiling(64, 64, 4, 1)
_INTERPRETED_RESIDENTS = 8
_MIX_COLUMNS = 64  # for each row of factors: a key's and a value's mix, for a full tile of heads
_fastest: dict[Hashable, Tiling] = {}


class _Forced(NamedTuple):
    batch: int
    tiling: int


_forced: _Forced | None = None  # not per thread: autograd runs the backward pass on its own


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, int]
    programs: Callable[[int], int]  # how many, given a tiling's rows
    tilings: Sequence[Tiling]
    adds_to: Tensor | None = None  # an output that starts as zeros, and is zeroed after tuning

    def run(self, device: torch.device, x: Operands | None = None) -> None:
        """Launch on `device`. Calls like `x` share a tuning; without it nothing is tuned."""
        if x is None or INTERPRETED:
            self._start_on(device, lambda: self.tilings[0])
        elif _forced is not None:
            from_here = self._replace(tilings=self.tilings[_forced.tiling % len(self.tilings) :])
            self._start_on(device, partial(from_here._tune, timed=False))
        else:
            size = sum(x.q.size(1) >= least for least in _TUNED_FROM)
            widths = x.q.size(3), x.k.size(3), x.v.size(3)
            options = *self.constants.values(), *(given is None for given in self.arguments)
            key = self.kernel.fn, device, x.q.dtype, widths, x.block_size, x.window, options, size
            self._start_on(device, partial(self._tuned, key, timed=size > 0))

    def run_untimed(self, device: torch.device, key: Hashable) -> None:
        """Launch the first tiling that fits, which never waits for the device."""
        self._start_on(device, lambda: self.tilings[0] if INTERPRETED else self._tuned(key, False))

    def _start_on(self, device: torch.device, choose: Callable[[], Tiling]) -> None:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self.start(choose())

    def _tuned(self, key: Hashable, timed: bool) -> Tiling:
        if key not in _fastest:
            _fastest[key] = self._tune(timed=timed and _may_time())
        return _fastest[key]

    def start(self, tiling: Tiling) -> Any:
        return self.kernel.run(
            *self.arguments,
            **self.constants,
            ROWS=tiling.rows,
            STEP=tiling.step,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
            grid=(self.programs(tiling.rows),),
            warmup=False,
        )

    def _tune(self, timed: bool) -> Tiling:
        fitting = filter(self._fits, dict.fromkeys(self.tilings))
        if timed and len(self.tilings) > 1:
            best = min(fitting, key=self._time, default=SMALLEST)
        else:
            best = next(fitting, SMALLEST)
        if self.adds_to is not None:
            self.adds_to.zero_()
        return best

    def _fits(self, tiling: Tiling) -> bool:
        try:
            self.start(tiling)
        except triton.OutOfResources:
            return False
        return True

    def _time(self, tiling: Tiling) -> float:
        return triton.testing.do_bench(partial(self.start, tiling), return_mode="median")


@contextmanager
def forcing(batch: int, tiling: int) -> Iterator[None]:
    """For checks: split work as for this batch, and take this tiling."""
    global _forced
    _forced = _Forced(batch, tiling)
    try:
        yield
    finally:
        _forced = None


def planned_batch(batch: int) -> int:
    """The batch by which to decide how many programs share a row's work."""
    return batch if _forced is None else _forced.batch


def _may_time() -> bool:
    """Timing waits for the device, and which tiling wins can change the results' last bits."""
    capturing = torch.cuda.is_current_stream_capturing()
    return not capturing and not torch.are_deterministic_algorithms_enabled()


def tilings_for(kernel: str, x: Operands) -> list[Tiling]:
    if INTERPRETED:
        return [_INTERPRETED_TILING]
    card, routed = capability(x.q.device), x.chosen is not None
    return shortlist(kernel, card, total_width(x), x.q.element_size(), routed)


def decoding_tilings(call: Call, heads: int) -> list[Tiling]:
    """For programs that serve up to `heads` heads from the same keys."""
    if INTERPRETED:
        return [_INTERPRETED_TILING.within(rows=heads)]
    card, width = capability(call.device), _cached_width(call)
    return decoding_shortlist(card, width, call.dtype.itemsize, heads)


def resident_programs(call: Call) -> int:
    """How many decoding programs the card is meant to run at once."""
    if INTERPRETED:
        return _INTERPRETED_RESIDENTS
    each = decoders_per_processor(capability(call.device), _cached_width(call))
    return each * processors(call.device)


def _cached_width(call: Call) -> int:
    """The padded columns that a decoding program loads for each token."""
    width = padded_width(0 if call.tied else call.k_dim, call.shared_dim, call.v_dim)
    return (width + _MIX_COLUMNS) * call.kv_heads if call.factored else width


def total_width(x: Operands) -> int:
    """The padded columns of a key and a value together."""
    return padded_width(*_key_parts(x), x.v.size(3))


@cache
def capability(device: torch.device) -> int:
    """90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def shared_memory(device: torch.device) -> int:
    """The bytes that Triton lets one program have."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]


def padded_width(*widths: int) -> int:
    return sum(sum(cut(width)) for width in widths if width)


def key_matrix(x: Operands) -> Matrix:
    return joined(x.k, x.k_shared)


def query_matrix(x: Operands, like_q: Tensor | None = None) -> Matrix:
    """The queries, or a tensor as wide, in strips that match the key's."""
    return matrix(x.q if like_q is None else like_q, _key_parts(x))


def _key_parts(x: Operands) -> list[int]:
    return [part.size(3) for part in (x.k, x.k_shared) if part is not None]
