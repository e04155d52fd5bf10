"""The Triton back end's own paths, in the interpreter. `test_backends.py` has the common ones."""

import pytest
import torch

from zoo.kernels import Call, Routing, attention, choose_blocks
from zoo.kernels.blocks import ranking
from zoo.kernels.trials import disagreement, routed, sample

pytest.importorskip("triton")

from zoo.kernels import triton_backend
from zoo.kernels.triton_backend import backward, forward, launch, plan
from zoo.kernels.triton_backend.tiles import cut
from zoo.kernels.triton_backend.tilings import Tiling

pytestmark = pytest.mark.interpreter
CPU = torch.device("cpu")
TWO_PART = Call(CPU, torch.float32, 2, 1, 20, 6, 12, documents=True)


def packed(x, *lengths):
    positions = torch.cat([torch.arange(n, dtype=torch.int32) for n in lengths])
    return x._replace(positions=positions.expand(len(x.q), -1))


def leaves(x):
    return x._replace(**{name: getattr(x, name).requires_grad_() for name in x._fields[:4]})


@pytest.fixture
def tile(monkeypatch):
    return lambda *sides: monkeypatch.setattr(launch, "_INTERPRETED_TILING", Tiling(*sides, 4, 1))


@pytest.mark.parametrize(
    ("width", "strips"),
    [(6, (16,)), (24, (32,)), (96, (64, 32)), (192, (128, 64)), (576, (128,) * 4 + (64,))],
)
def test_widths_are_cut_with_little_padding(width, strips):
    assert cut(width) == strips


@pytest.mark.parametrize("sides", [(16, 16), (32, 16), (16, 32)])
@pytest.mark.parametrize("queries", [130, 47])
def test_sweeps_over_many_tiles_and_documents(tile, sides, queries):
    tile(*sides)
    x = sample(Call(CPU, torch.float32, 1, 1, 16, 0, 16), 1, 130, queries)
    assert disagreement("triton", packed(x, 5, 1, 101, 23)) is None


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_tiles_of_other_documents_are_never_read(tile):
    tile(16, 16)
    x = leaves(packed(sample(TWO_PART, 1, 64), 32, 32))
    with torch.no_grad():
        for tensor in x[:4]:
            tensor[:, :32] = torch.nan  # which a masked product would spread
    out, _ = triton_backend.attend(x)
    for result in out, *torch.autograd.grad(out.sum(), x[:4]):
        assert result[:, 32:].isfinite().all()


def test_a_window_of_several_tiles_with_documents_and_past_keys(tile):
    tile(16, 16)
    x = sample(Call(CPU, torch.float16, 1, 1, 16, 0, 16, window=50, lse=True), 1, 110, 70)
    assert disagreement("triton", packed(x, 9, 95, 6)) is None


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_tiles_outside_the_window_are_never_read(tile):
    tile(16, 16)
    x = leaves(sample(TWO_PART._replace(heads=1, documents=False, window=17), 1, 64))
    with torch.no_grad():
        for tensor in x[:4]:
            tensor[:, :16] = torch.nan
    out, _ = triton_backend.attend(x)
    for result in out, *torch.autograd.grad(out.sum(), x[:4]):
        assert result[:, 32:].isfinite().all()


@pytest.mark.parametrize("block", [24, 32])
def test_blocks_of_several_tiles(tile, block):
    tile(16, 16)
    x = sample(Call(CPU, torch.float16, 1, 1, 16, 0, 16), 1, 4 * block + 9)
    assert disagreement("triton", packed(x, 3, 4 * block + 6), Routing(block, 3)) is None


def test_the_best_blocks_are_kept_across_tiles_of_blocks(tile):
    tile(64, 16)
    x = sample(Call(CPU, torch.float16, 1, 1, 16, 0, 16), 1, 300, queries=20)
    for routing in Routing(4, 4), Routing(4, 64):
        got, want = (routed(name, x, routing).chosen for name in ("triton", "reference"))
        assert torch.equal(got, want)


def test_blocks_are_scored_more_finely_than_half_precision():
    x = sample(Call(CPU, torch.float16, 1, 1, 16, 0, 16), 1, 33)
    x = x._replace(q=torch.ones_like(x.q), k=torch.ones_like(x.k))
    x.k[0, 16, 0, 0] += 2**-10  # moves the second block's mean by a sixteenth of float16's step
    assert choose_blocks(x.q, x.k, Routing(16, 2), kernel="triton").numbers[0, -1].item() == 1


@pytest.mark.parametrize("routing", [None, Routing(8, 3)])
@pytest.mark.parametrize("enough", [2, 4])
def test_one_program_can_serve_several_heads(monkeypatch, routing, enough):
    monkeypatch.setattr(backward, "_ENOUGH_LANES", enough)
    x = sample(TWO_PART._replace(heads=8, kv_heads=2), 1, 28)
    assert backward._lanes(len(x.q), x.q.size(2), x.k.size(2)) == enough
    assert disagreement("triton", x, routing) is None


def test_more_heads_than_run_at_once(tile):
    tile(16, 16)
    assert disagreement("triton", sample(Call(CPU, torch.float32, 5, 5, 8, 0, 8), 2, 20)) is None


def test_routing_in_stretches_with_64_bit_pairs(monkeypatch):
    monkeypatch.setattr(forward, "_FEW_PARTIALS", 0)
    monkeypatch.setattr(plan, "_INT32_ROOM", 0)
    x = sample(TWO_PART._replace(heads=1), 2, 50, queries=44)
    assert disagreement("triton", x, Routing(8, 6)) is None


def test_columns_need_not_be_adjacent():
    x = sample(TWO_PART, 1, 20)
    x = x._replace(**{name: getattr(x, name).mT.contiguous().mT for name in "qkv"})
    assert x.q.stride(3) != 1
    assert disagreement("triton", x, Routing(4, 2)) is None


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "time", "head"])
def test_offsets_past_32_bits(tmp_path, axis):
    x = sample(Call(CPU, torch.float16, 3, 3, 16, 0, 16), 3, 3)
    strides = list(x.q.stride())
    strides[axis] = 2**30 + 1024  # fits 32 bits; twice it does not
    size = 2**31 + 8192
    sparse_file = torch.from_file(str(tmp_path / "far"), True, size, dtype=torch.float16)
    far = [sparse_file.as_strided(x.q.shape, strides, 256 * i).copy_(x[i]) for i in range(3)]
    assert disagreement("triton", x._replace(q=far[0], k=far[1], v=far[2])) is None


@pytest.mark.parametrize("routing", [None, Routing(4, 2)])
def test_the_operators_pass_opcheck(routing):
    x = sample(TWO_PART._replace(heads=1), 1, 10)
    if routing is not None:
        inputs = ranking(x.q, x.q[:, :2], 4, 1, *x.query_places())
        torch.library.opcheck(torch.ops.zoo.triton_top_blocks, tuple(inputs))
        x = routed("triton", x, routing)
    torch.library.opcheck(torch.ops.zoo.triton_attention, leaves(x)[:9])


def test_it_compiles_into_one_graph():
    x = leaves(sample(TWO_PART, 1, 14))

    def run(q, k, v, k_shared):
        options = {"positions": x.positions, "routing": Routing(4, 2), "kernel": "triton"}
        return attention(q, k, v, k_shared=k_shared, scale=0.2, **options).square().sum()

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    got, want = (torch.autograd.grad(function(*x[:4]), x[:4]) for function in (compiled, run))
    torch.testing.assert_close(got, want)


def test_the_interpreter_is_refused_bfloat16():
    assert "bfloat16" in triton_backend.decline(TWO_PART._replace(dtype=torch.bfloat16))
