"""As much of the xformers back end as can be tried without a GPU."""

import ctypes
import re
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from zoo.kernels import Call, Routing, dense, selection, xformers_backend
from zoo.kernels.trials import disagreement, sample, sample_step, step_disagreement

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
PLAIN = Call(CUDA, torch.float16, 4, 2, 64, 0, 64)


@pytest.fixture
def fmha():
    if find_spec("xformers") is None:  # importing it here would come before its runtime is loaded
        pytest.skip("the xformers extra is not installed")
    return xformers_backend._ops().fmha


@pytest.fixture
def on_a_cpu(fmha, monkeypatch):
    """Keep xformers' validation and masks, and put plain mathematics where its kernels are."""

    def scores(x):
        assert x.query.size(3) % 8 == x.value.size(3) % 8 == 0
        products = torch.einsum("bthd,bshd->bhts", x.query.float(), x.key.float()) * x.scale
        return products + (0 if x.attn_bias is None else x.attn_bias.materialize(products.shape))

    def forward(x, needs_gradient):
        out = torch.einsum("bhts,bshd->bthd", scores(x).softmax(-1), x.value.float())
        lse = F.pad(scores(x).logsumexp(-1), (0, -out.size(1) % 32), value=torch.inf)
        return out.to(x.query.dtype), fmha.Context(lse=lse, out=out)

    def backward(saved, x, d_out):
        q, k, v, out, d_out = (t.float() for t in (x.query, x.key, x.value, saved.out, d_out))
        weights = (scores(x) - saved.lse[..., None]).exp()
        delta = torch.einsum("bthd,bthd->bht", out, d_out)[..., None]
        d_scores = weights * (torch.einsum("bthd,bshd->bhts", d_out, v) - delta) * x.scale
        grads = (
            torch.einsum("bhts,bshd->bthd", d_scores, k),
            torch.einsum("bhts,bthd->bshd", d_scores, q),
            torch.einsum("bhts,bthd->bshd", weights, d_out),
        )
        return fmha.Gradients(*(grad.to(x.query.dtype) for grad in grads))

    monkeypatch.setattr(fmha, "_dispatch_fw", lambda *_: SimpleNamespace(apply=forward))
    monkeypatch.setattr(fmha, "_dispatch_bw", lambda *_, **__: SimpleNamespace(apply=backward))


@pytest.fixture
def card(fmha, monkeypatch):
    """Fake CUDA tensors on a pretended card, with xformers' own dispatch."""
    if torch.cuda.is_available():
        pytest.skip("a real GPU runs the real tests")
    card = SimpleNamespace(capability=(9, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card.capability)
    monkeypatch.setattr(fmha.common, "_built_with_cuda", True)
    with FakeTensorMode():
        yield card


@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("routing", [None, Routing(8, 3), Routing(4, 1)])
@pytest.mark.parametrize(("documents", "queries"), [(False, 40), (True, 40), (True, 13)])
def test_the_calls_to_xformers_add_up_to_the_reference(
    monkeypatch, dtype, routing, documents, queries
):
    monkeypatch.setattr(dense, "_shifted_output", lambda *_: None)  # as on a GPU
    x = sample(Call(CPU, dtype, 4, 2, 20, 6, 12, documents, lse=documents), 2, 40, queries)
    assert disagreement("xformers", x, routing) is None


@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [(False, None), (True, None), (True, Routing(8, 3))], ids=str)
def test_decoding_steps_match_the_reference(dtype, options):
    x = sample_step(Call(CPU, dtype, 6, 2, 20, 6, 12, *options), 2, 40)
    if x.span is not None:
        x.span[0, 1] = x.span[0, 0]
    assert step_disagreement("xformers", x) is None


@pytest.mark.usefixtures("on_a_cpu")
def test_factors_are_decoded_by_rebuilding_keys_and_values():
    call = Call(CPU, torch.float32, 6, 2, 20, 0, 12, True, None, decoding=True, factored=True)
    assert step_disagreement("xformers", sample_step(call, 2, 40)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("widths", [(20, 6, 12), (128, 64, 128), (512, 64, 512)])
def test_xformers_finds_operators_for_both_passes(card, fmha, dtype, widths):
    assert xformers_backend.decline(Call(CUDA, dtype, 4, 4, *widths)) is None
    padded = xformers_backend._widths(widths[0] + widths[1], widths[2], dtype)
    q, v = (torch.empty(2, 33, 4, width, dtype=dtype, device=CUDA) for width in padded)
    inputs = fmha.Inputs(*xformers_backend._inputs(q, q, v, True), scale=0.1)
    inputs.validate_inputs()
    # Only a CUDA build of PyTorch brings the flash operator.
    flash = fmha.flash.FwOp.is_available() and dtype != torch.float32 and max(padded) <= 256
    expected = fmha.flash if flash else fmha.cutlass
    assert fmha._dispatch_fw(inputs, True) is expected.FwOp
    assert fmha._dispatch_bw(inputs, None) is expected.BwOp


def test_half_precision_is_padded_to_suit_the_flash_operator(fmha):
    widths = xformers_backend._widths(192, 128, torch.bfloat16)
    assert fmha.flash.FwOp.shape_not_supported_reasons(9, 9, 192, 128)
    assert not fmha.flash.FwOp.shape_not_supported_reasons(9, 9, *widths)


def test_refusals_of_xformers_become_reasons(card, fmha, monkeypatch):
    card.capability = 7, 5
    assert "bf16 is only" in xformers_backend.decline(PLAIN._replace(dtype=torch.bfloat16))
    assert xformers_backend.decline(PLAIN) is None
    monkeypatch.setattr(fmha.common, "_built_with_cuda", False)  # its library did not load
    assert "CUDA support" in xformers_backend.decline(PLAIN)


def test_it_declines_cpus_float64_windows_and_score_mods():
    assert "window" in xformers_backend.decline(PLAIN._replace(window=8))
    assert "score_mod" in xformers_backend.decline(PLAIN._replace(score_mod=True))
    assert "GPU" in xformers_backend.decline(PLAIN._replace(device=CPU))
    assert "float64" in xformers_backend.decline(PLAIN._replace(dtype=torch.float64))


BROKEN = [
    (None, "not installed"),
    ("raise OSError('undefined symbol')", "raised OSError: undefined symbol"),
    ("import no_such_dependency", "raised ModuleNotFoundError"),
    ("", "no attention operators"),
]


@contextmanager
def xformers_of(ops_source, folder, monkeypatch):
    if ops_source is not None:
        (folder / "xformers").mkdir(exist_ok=True)
        (folder / "xformers/ops.py").write_text(ops_source)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(folder)])
        patch.setattr(xformers_backend, "_ops", xformers_backend._ops.__wrapped__)
        for name in ("xformers", "xformers.ops"):
            patch.setitem(sys.modules, name, None)  # so that it is put back as it was
            del sys.modules[name]
        yield


@pytest.mark.parametrize(("ops_source", "reason"), BROKEN)
def test_a_missing_broken_or_empty_xformers_gives_a_reason(
    ops_source, reason, tmp_path, monkeypatch
):
    with xformers_of(ops_source, tmp_path, monkeypatch):
        assert reason in xformers_backend.decline(PLAIN)


@pytest.mark.parametrize(("ops_source", "reason"), BROKEN)
def test_auto_trains_past_a_broken_xformers(lab, monkeypatch, ops_source, reason):
    def as_if_on_a_gpu(call):
        with xformers_of(ops_source, lab.folder, monkeypatch):
            return decline(call._replace(device=CUDA))

    decline = xformers_backend.decline
    monkeypatch.setattr(xformers_backend, "decline", as_if_on_a_gpu)
    monkeypatch.setattr(selection, "_AUTO", ("xformers", "torch"))
    monkeypatch.setattr(selection, "_CHECKED_ON", {"cpu"})
    monkeypatch.setattr(selection, "_choose", selection._choose.__wrapped__)
    printed = lab.fit("run", "--trainer.max_steps=2")
    assert re.search(f"kernel   torch \\(not xformers: .*{reason}", printed)
    assert lab.record("run")["status"] == "finished"


@pytest.mark.usefixtures("fmha")
def test_the_cuda_12_runtime_is_loadable_by_name_as_xformers_needs():
    assert ctypes.CDLL("libcudart.so.12").cudaRuntimeGetVersion
