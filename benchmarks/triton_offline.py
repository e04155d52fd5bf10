"""List the Triton back end's launches for a GPU that is not there, and read compiled kernels.

The back end's own host code runs on meta tensors, so each kernel is specialised exactly as a real
launch would specialise it.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

from zoo.kernels import Call, Routing
from zoo.kernels.blocks import Blocks, mean_keys, ranking
from zoo.kernels.call import Operands, Step, Upstream
from zoo.kernels.triton_backend import backward, choice, decoding, forward, launch
from zoo.kernels.triton_backend.launch import Launch

PROCESSORS = {80: 108, 86: 84, 90: 132, 100: 148}


class Resources(NamedTuple):
    shared_kib: float
    registers: int
    spilled: int  # bytes of stack for each thread
    matrix_units: str  # the newest family of matrix instructions in the PTX
    pipelined: bool  # whether tiles are loaded asynchronously, ahead of their use


def launches(call: Call, card: int, batch: int = 2, length: int = 8192) -> list[Launch]:
    """What routing and both passes of a call launch on a card."""

    def empty(heads: int, width: int) -> torch.Tensor:
        return torch.empty(batch, length, heads, width, dtype=call.dtype, device="meta")

    x = Operands(
        q=empty(call.heads, call.k_dim + call.shared_dim),
        k=empty(call.kv_heads, call.k_dim),
        v=empty(call.kv_heads, call.v_dim),
        k_shared=empty(1, call.shared_dim) if call.shared_dim else None,
        positions=empty(1, 1)[..., 0, 0].int() if call.documents else None,
        scale=0.1,
        window=call.window or 0,
        needs_lse=call.lse,
    )
    with _recording(card) as seen:
        all_passes(x, call.routing)
    return seen


def all_passes(x: Operands, routing: Routing | None) -> None:
    """The back end's host code for routing and both passes. Operators skip meta tensors."""
    blocks = None
    if routing is not None:
        size, places = routing.block_size, x.query_places()
        means = mean_keys(x.k, x.k_shared, size, x.positions)
        numbers = choice.top_blocks(ranking(x.q, means, size, routing.top_k - 1, *places))
        blocks = Blocks.sound(numbers, size)
        x = x._replace(chosen=blocks.first_tokens(*places, x.q.size(2)), block_size=size)
        del means, numbers
    out, lse = forward.forward(x)
    del blocks  # which `attention` holds until it returns
    d_lse = torch.empty_like(lse) if x.needs_lse else None
    backward.backward(x, Upstream(out, lse, torch.empty_like(out), d_lse))


def decoding_launches(x: Step, card: int) -> list[Launch]:
    """What a decoding step of meta tensors launches on a card."""
    with _recording(card) as seen:
        decoding.decode(x)
    return seen


@contextmanager
def planning_for(card: int) -> Iterator[None]:
    """The host code takes this card's tilings, and splits the work for its processors."""
    with (
        mock.patch.object(launch, "capability", return_value=card),
        mock.patch.object(launch, "processors", return_value=PROCESSORS[card]),
    ):
        yield


@contextmanager
def _recording(card: int) -> Iterator[list[Launch]]:
    seen: list[Launch] = []
    with (
        planning_for(card),
        mock.patch.object(Launch, "run", lambda self, *_: seen.append(self)),
        mock.patch.object(Launch, "run_untimed", lambda self, *_: seen.append(self)),
    ):
        yield seen


def distinct(launches: list[Launch]) -> list[Launch]:
    """Without the repeats of a kernel on further stretches of queries."""
    kinds = {(x.kernel, *(given is None for given in x.arguments)): x for x in launches}
    return list(kinds.values())


def resources(compiled: CompiledKernel) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = compiled.asm["ptx"]
    units = next((name for name in ("tcgen05", "wgmma", "mma") if f"{name}." in ptx), "none")
    return Resources(
        shared_kib=compiled.metadata.shared / 1024,
        registers=int(usage["REG"]),
        spilled=int(usage["STACK"]),
        matrix_units=units,
        pipelined="cp.async" in ptx,
    )
