"""The kernels compile for real GPUs, and fit them. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_every_kernel_compiles_for_hopper_and_the_dense_ones_for_each_card():
    """One test, so that parallel workers do not each compile everything."""
    report = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.triton_compile_probe"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    found = json.loads(report)
    assert "routed _chosen_backward" in found["90"]
    assert {"MLA _gathered_forward", "MFA _gathered_backward"} <= found["90"].keys()
    for card in "80", "90", "100":
        assert "dense _key_backward" in found[card]
        for kernel, faults in found[card].items():
            assert not faults, f"{kernel} on sm_{card}"

    assert "_chosen_backward" in found["float32"]
    for kernel, (matrix_units, share_of_estimate) in found["float32"].items():
        assert matrix_units == "none", f"{kernel} would round float32 to TF32"
        assert share_of_estimate <= 1, f"{kernel} needs more shared memory than `decline` expects"
