"""Run the kernels through Triton's real JIT and launcher, on a driver that does nothing.

The interpreter must be off, so the test runs this file as a program.
"""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from benchmarks.triton_driver import launches_so_far, on_card
from benchmarks.triton_offline import planning_for, resources
from benchmarks.triton_resources import MODES, SHAPES, faults
from benchmarks.triton_steps import STEPS, Shape, full_step
from zoo.kernels import Call, trials
from zoo.kernels.backends import run_step
from zoo.kernels.triton_backend import launch, least_shared_memory
from zoo.kernels.triton_backend.tilings import Tiling

CPU = torch.device("cpu")


@contextmanager
def running(card):
    """Gives what each kernel took, once the block is over. No tiling may be too large."""
    used, started, start, before = {}, [], launch.Launch.start, launches_so_far()

    def noting(self, tiling):
        started.append(None)
        started[-1] = start(self, tiling)

    launch._fastest.clear()
    with on_card(card), planning_for(card), mock.patch.object(launch.Launch, "start", noting):
        yield used
    assert launches_so_far() - before == len(started), f"a first tiling does not fit sm_{card}"
    used |= {kernel.name: resources(kernel) for kernel in dict.fromkeys(started)}


def train(call, card):
    x = trials.sample(call, 2, 272)
    if call.gathered and call.kv_heads == 1 and call.k_dim == call.v_dim:  # as a latent cache is
        x = x._replace(k=x.v)
    with running(card) as used:
        x = trials.routed("triton", x, call.routing)
        upstream = x.q.new_zeros(*x.q.shape[:3], call.v_dim), x.q.new_zeros(x.q.shape[:3])
        trials.outcomes("triton", x, call.dtype, upstream)
    return used


def decode(x, card):
    with running(card) as used:
        run_step("triton", x)
    return used


def require_sound(used, card, last, streaming):
    assert last in used
    for kernel, each in used.items():
        assert not faults(kernel, each, card, kernel in streaming), (card, kernel, each)


def require_true_float32(used, call):
    assert used
    for kernel, each in used.items():
        assert each.matrix_units == "none", f"{kernel} would round float32 to TF32"
        assert each.shared_kib * 1024 <= least_shared_memory(call), f"{kernel} would not decline"


def training():
    for card in 80, 90, 100:
        used = train(Call(CPU, torch.bfloat16, *SHAPES["128"]), card)
        require_sound(used, card, "_key_backward", used.keys() - {"_summarise"})
    used = train(Call(CPU, torch.bfloat16, *SHAPES["MLA"], **MODES["routed"]), 90)
    require_sound(used, 90, "_chosen_backward", ())
    # Keys for each head, and one vector as both key and value. The benchmarks try other cards.
    for shape in "MLA", "MFA":
        used = train(Call(CPU, torch.bfloat16, *SHAPES[shape], gathered=256), 90)
        require_sound(used, 90, "_gathered_backward", used.keys() - {"_summarise"})
    for options in MODES["routed"], {"gathered": 256}:
        call = Call(CPU, torch.float32, 2, 1, 140, 6, 24, **options)
        require_true_float32(train(call, 90), call)


def decoding():
    # `benchmarks.triton_resources` tries every shape on every card.
    for name, card in ("MLA", 90), ("TPA", 80), ("MoBA", 100):
        used = decode(full_step(STEPS[name], 1, 4096, torch.device("meta")), card)
        require_sound(used, card, "_merge", {"_decode"})
        assert not any(each.spilled for each in used.values()), (card, name, used)
    for shape in STEPS["GLA-2"], Shape(5, 3, 40, 0, 6, factored=True):
        x = full_step(shape, 1, 999, CPU, torch.float32)._replace(span=None)
        require_true_float32(decode(x, 90), x.call())
    an_oversized_tiling_gives_way()


def an_oversized_tiling_gives_way():
    x, before = full_step(STEPS["GQA"], 1, 256, CPU), launches_so_far()
    tilings = [Tiling(16, 128, 4, 5), Tiling(16, 32, 4, 1), Tiling(16, 16, 4, 1)]
    with on_card(86), planning_for(86), mock.patch.object(launch, "decoding_shortlist") as listed:
        listed.return_value = tilings
        for _ in range(2):
            run_step("triton", x)
    assert launch._fastest[x.call()] == tilings[1]
    assert launches_so_far() - before == 5  # one trial, and then each step with its merge


if __name__ == "__main__":
    {"training": training, "decoding": decoding}[sys.argv[1]]()
