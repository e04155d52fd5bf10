"""The check at first use: small calls that reach the same compiled kernels as a run's calls.

Triton compiles a kernel for each number of heads, width, block size, number of picks and option,
and for whether each stride is a multiple of 16. So all of those stay, and only the length is cut.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from zoo.kernels import trials
from zoo.kernels.backends import backend
from zoo.kernels.call import Call, Operands, Step

_BATCH = 2
_LENGTH = 333  # whole tiles, and a ragged one
_WIDEST_WINDOW = 400
_ROUTED_TOKENS = 4096  # for all the picks, unless three blocks need more
_FEWEST_BYTES, _MOST_BYTES = 2**28, 2**31  # for the reference's scores, weights and masks


def check(name: str, call: Call) -> str | None:
    """How a back end differs from the reference on calls like this one, or None if it does not."""

    def tunings() -> trials.Tunings:
        module = backend(name)
        return module.tunings(call) if hasattr(module, "tunings") else [nullcontext()]

    faults: Iterator[str | None]
    if call.decoding and not call.gathered:
        faults = (trials.step_disagreement(name, x, tunings()) for x in _steps(call))
    elif call.ranking:
        x = _last_queries(call._replace(documents=True))
        faults = iter([trials.choice_disagreement(name, x, call.routing, tunings())])
    else:
        faults = (
            trials.disagreement(name, x, call.routing, tunings(), backward=call.trains)
            for x in (_gathered(call) if call.gathered else _sequences(call))
        )
    return next(filter(None, faults), None)


def _sequences(call: Call) -> Iterator[Operands]:
    if call.window is not None:
        call = call._replace(window=min(call.window, _WIDEST_WINDOW))
    whole = trials.sample(call, _BATCH, min(_length(call), math.isqrt(_pairs(call))))
    yield whole
    yield _last_queries(call)
    # A sequence that fits in its window, or in one block, takes simpler kernels.
    if reach := call.window or (call.routing and call.routing.block_size):
        yield trials.sample(call._replace(window=None), _BATCH, min(reach, 77))
    if call.lse and call.trains:  # the caller may leave it out of the loss
        yield whole._replace(needs_lse=False)


def _last_queries(call: Call) -> Operands:
    """The last queries of a sequence, as in a prefill's later chunks."""
    length = _length(call)
    x = trials.sample(call, _BATCH, length, max(min(length // 3, _pairs(call) // length), 2))
    if x.positions is None:
        return x
    # Without the short document at the end, in which these queries would have no past.
    longer = trials.sample(call._replace(heads=1, kv_heads=1), _BATCH, length * 8 // 7 + 1)
    return x._replace(positions=longer.key_positions()[:, :length])


def _length(call: Call) -> int:
    if call.routing is not None:
        size, top_k = call.routing.block_size, call.routing.top_k
        return max(min(top_k + 2, _ROUTED_TOKENS // size), 3) * size + _LENGTH
    return _LENGTH + (call.window or 0)


def _pairs(call: Call) -> int:
    """How many pairs of a query and a key the reference has memory for."""
    budget = _MOST_BYTES
    if call.device.type == "cuda":  # half is left for operands, gradients and fragmentation
        unused = gpu_capacity(call.device) - torch.cuda.memory_allocated(call.device)
        budget = min(max(unused // 2, _FEWEST_BYTES), _MOST_BYTES)
    bytes_per_pair = 64 + (call.routing.top_k if call.routing else 0)
    return budget // (bytes_per_pair * _BATCH * call.heads)


def gpu_capacity(device: torch.device) -> int:
    """The bytes that this process can have in all, within any limit set for a shared GPU."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
    return min(free + torch.cuda.memory_reserved(device), int(allowed))


def _gathered(call: Call) -> Iterator[Operands]:
    """With keys of their own and keys tied to the values: under torch.compile a call cannot say."""
    queries = 1 if call.decoding else min(max(_pairs(call) // _LENGTH, 2), _LENGTH)
    x = trials.sample(call, _BATCH, _LENGTH, queries)
    for keys in [x.k, x.v[..., : call.k_dim]] if call.k_dim <= call.v_dim else [x.k]:
        yield x._replace(k=keys)
        if call.trains:
            yield x._replace(k=keys, needs_lse=False)


def _steps(call: Call) -> Iterator[Step]:
    blocks = call.routing.block_size * 4 if call.routing else 0
    length = max(1333, min(blocks, 5000))
    x = trials.sample_step(call, _BATCH, length)
    yield x
    # A cache's capacity decides which of its strides are multiples of 16.
    for spare in 1, 2, 4, 8, 16:
        yield _as_cached(x, capacity=length + -length % 16 + spare)


def _as_cached(x: Step, capacity: int) -> Step:
    """The same step in a cache's layout, where each head's tokens lie side by side."""

    def moved(tokens: Tensor) -> Tensor:
        batch, length, heads, width = tokens.shape
        room = tokens.new_zeros(batch, heads, capacity, width).transpose(1, 2)
        return room[:, :length].copy_(tokens)

    tied = x.call().tied
    x = Step._make(moved(t) if isinstance(t, Tensor) and t.dim() == 4 else t for t in x)
    return x._replace(k=x.v[..., : x.k.size(3)]) if tied else x
