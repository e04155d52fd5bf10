"""The decoding kernels compile for real GPUs, and fit them. No GPU is needed.

The interpreter must be off, so the test runs this file as a program.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.triton_offline import decoding_launches, resources
from benchmarks.triton_resources import faults, launches_of
from benchmarks.triton_steps import STEPS, Shape, full_step
from zoo.kernels.triton_backend import least_shared_memory


def test_decoding_compiles_for_each_card():
    subprocess.run(
        [sys.executable, "-m", "tests.kernels.test_triton_decode_compile"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=True,
    )


def check_the_papers_shapes(card):
    for name in "MLA", "TPA", "MoBA":
        decode, merge = launches_of(name, "decoding", card)
        for launch in decode, merge:
            kernel, used = launch.kernel.__name__, resources(launch, launch.tilings[0], card)
            assert not faults(kernel, used, card, streams=launch is decode), (card, name, used)
            assert not used.spilled, (card, name, used)


def check_float32(shape):
    x = full_step(shape, 1, 999, torch.device("meta"), torch.float32)._replace(span=None)
    launch = decoding_launches(x, 90)[0]
    used = resources(launch, launch.tilings[0], 90)
    assert used.matrix_units == "none", f"{shape} would round float32 to TF32"
    assert used.shared_kib * 1024 <= least_shared_memory(x.call()), f"{shape} would not be declined"


if __name__ == "__main__":
    for card in 80, 90, 100:
        check_the_papers_shapes(card)
    for shape in STEPS["GLA-2"], Shape(5, 3, 40, 0, 6, factored=True):
        check_float32(shape)
