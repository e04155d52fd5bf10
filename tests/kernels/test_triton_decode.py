"""The Triton decoding kernels' own paths. `test_decode.py` has the common ones."""

import pytest
import torch

from zoo.kernels import Call, Routing, reference
from zoo.kernels.trials import sample_step, step_disagreement

pytest.importorskip("triton")

from benchmarks.triton_offline import decoding_launches
from benchmarks.triton_steps import STEPS, full_step
from zoo.kernels import triton_backend
from zoo.kernels.triton_backend import decoding, launch, merge, tiles
from zoo.kernels.triton_backend.tilings import Tiling

pytestmark = pytest.mark.interpreter
CPU, META = torch.device("cpu"), torch.device("meta")
TWO_PART = Call(CPU, torch.float32, 4, 2, 16, 6, 32, documents=True)
FORMS = {
    "plain": TWO_PART,
    "routed": TWO_PART._replace(heads=2, routing=Routing(24, 3)),
    "factored": TWO_PART._replace(shared_dim=0, kv_heads=3, factored=True),
}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(launch, "_INTERPRETED_TILING", Tiling(16, 16, 4, 1))
    monkeypatch.setattr(decoding, "_SHORTEST_SHARE", 16)
    monkeypatch.setattr(merge, "_TILING", Tiling(16, 2, 4, 1))


@pytest.fixture
def loaded(monkeypatch):
    """How many numbers each load of a strip reads, by its tensor's first address."""
    counts, locate = {}, tiles._locate

    def counting(strip, batch, head, rows, real):
        address = strip.data.handle.data.item()
        counts[address] = counts.get(address, 0) + int(real.handle.data.sum()) * int(strip.width)
        return locate(strip, batch, head, rows, real)

    monkeypatch.setattr(tiles, "_locate", counting)
    return counts


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("form", FORMS)
def test_many_shares_and_more_heads_than_a_tile_has(form):
    call = FORMS[form] if form == "routed" else FORMS[form]._replace(heads=18, kv_heads=1)
    assert step_disagreement("triton", sample_step(call, 1, 200)) is None


def test_a_tied_tile_is_loaded_once_for_all_its_heads_and_only_in_the_span(loaded):
    x = sample_step(TWO_PART, 1, 4000)
    x = x._replace(k=x.v[..., :16], span=torch.tensor([[1000, 1070]], dtype=torch.int32))
    assert step_disagreement("triton", x) is None
    assert loaded[x.v.data_ptr()] == x.v[:, 1000:1070].numel()


def test_a_routed_step_loads_only_the_span_and_the_chosen_blocks(loaded):
    x = sample_step(FORMS["routed"], 1, 500)
    triton_backend.decode(x)
    keys = 2 * x.span.diff().item() + 24 * (x.chosen >= 0).sum().item()
    assert loaded[x.v.data_ptr()] == keys * 32


def test_a_key_elsewhere_in_the_values_storage_is_not_tied():
    x = sample_step(TWO_PART, 1, 40)
    for k in x.v[..., 16:], x.v[..., ::2]:
        assert step_disagreement("triton", x._replace(k=k)) is None


@pytest.mark.parametrize("length", [5, 300])
@pytest.mark.parametrize("batch", [1, 4], ids=["merged", "whole"])
def test_rows_without_keys_give_zeros(batch, length):
    x = sample_step(TWO_PART, batch, length)
    out, lse = triton_backend.decode(x._replace(span=torch.full_like(x.span, 3)))
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("scale", [0.0, -3.0, 40.0])
def test_any_scale(scale):
    assert step_disagreement("triton", sample_step(TWO_PART, 1, 150)._replace(scale=scale)) is None


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 2, 1)], ids=["as cached", "time last"])
def test_factors_with_other_strides(order):
    x = sample_step(FORMS["factored"], 2, 70)
    names = "k", "v", "k_mix", "v_mix"
    x = x._replace(**{n: getattr(x, n).permute(order).contiguous().permute(order) for n in names})
    assert step_disagreement("triton", x) is None


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "time", "head"])
def test_offsets_past_32_bits(tmp_path, axis):
    x = sample_step(Call(CPU, torch.float16, 3, 3, 16, 0, 16, factored=True), 3, 3)
    sparse_file = torch.from_file(str(tmp_path / "far"), True, 2**31 + 8192, dtype=torch.float16)
    far = {}
    for i, name in enumerate(["k", "v", "k_mix", "v_mix"]):
        near = getattr(x, name)
        strides = [2**30 + 1024 if n == axis else stride for n, stride in enumerate(near.stride())]
        far[name] = sparse_file.as_strided(near.shape, strides, 512 * i).copy_(near)
    want = reference.decode(x)
    torch.testing.assert_close(triton_backend.decode(x._replace(**far)), want, atol=2e-2, rtol=0)


@pytest.mark.parametrize("name", STEPS)
def test_launches_fill_an_h100_and_read_nothing_back(monkeypatch, name):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    for batch in 1, 7, 64:
        x = full_step(STEPS[name], batch, 2**17, META)  # which has no values to read
        step = decoding_launches(x, 90)[0]
        programs = step.programs(step.tilings[0].rows)
        assert programs / (-(-programs // 132) * 132) >= 0.9
