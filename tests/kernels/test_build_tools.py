"""A machine without Python's headers, or without a compiler."""

import sysconfig

import pytest
import torch

from zoo.errors import ZooError
from zoo.kernels import Call, build_tools, choose, selection
from zoo.kernels.delta import fla_backend
from zoo.kernels.delta.call import Call as DeltaCall
from zoo.lightning.choices import compiles

pytest.importorskip("triton")
CUDA = torch.device("cuda", 0)
CALL = Call(CUDA, torch.bfloat16, 2, 2, 64, 0, 64)


@pytest.fixture(autouse=True)
def _no_headers(monkeypatch, tmp_path):
    real = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig,
        "get_path",
        lambda name, *rest: str(tmp_path / "none") if name == "include" else real(name, *rest),
    )
    for variable in "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH":
        monkeypatch.delenv(variable, raising=False)
    yield
    selection._choose.cache_clear()


@pytest.mark.parametrize("device", [torch.device("cpu"), CUDA], ids=str)
def test_auto_does_not_compile_and_says_why(device, caplog):
    assert not compiles("auto", device, flops=1.0)
    assert not caplog.text
    assert not compiles("auto", device, flops=1e30)
    assert "Python.h (python3." in caplog.text
    with pytest.raises(ZooError, match=r"model\.compile needs Python\.h"):
        compiles(True, device, flops=1.0)


def test_what_runs_on_triton_declines(monkeypatch):
    monkeypatch.setattr("zoo.kernels.triton_backend.INTERPRETED", False)
    monkeypatch.setattr(selection.verdicts, "fault", lambda *_: None)
    choice = choose("auto", [CALL._replace(inference=True)])
    assert choice.name == "torch"
    assert "needs Python.h" in choice.passed_over["triton"]
    for kernel, call in ("triton", CALL), ("torch", CALL._replace(score_mod=True)):
        with pytest.raises(ZooError, match=r"needs Python\.h"):
            choose(kernel, [call])
    assert choose("torch", [CALL._replace(score_mod=True, decoding=True)]).name == "torch"
    delta = DeltaCall(CUDA, torch.bfloat16, 2, 2, 64, 64, by_column=False, documents=False)
    assert "needs Python.h" in fla_backend.decline(delta)


def test_the_compilers_own_settings_count(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert build_tools.missing_for_triton() is None
    monkeypatch.setenv("CC", str(tmp_path / "cc"))  # Triton then tries no other
    assert build_tools.missing_for_triton() == "a C compiler"
