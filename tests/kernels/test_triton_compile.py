"""The kernels compile for real GPUs, fit them, and get through the launcher. No GPU is needed."""

import os

import pytest
import torch

from tests.helpers import ROOT, python

pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver may displace the stand-in")
@pytest.mark.parametrize("work", ["training", "decoding"])
def test_the_kernels_compile_and_launch(work):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    python("-m", "tests.kernels.triton_compile_probe", work, cwd=ROOT, env=env)
