import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.kernels import (
    Call,
    Routing,
    aten,
    attention,
    bands,
    masked,
    panels,
    reference,
    torch_backend,
    torch_top_blocks,
)
from zoo.kernels.best import best_places
from zoo.kernels.blocks import ranking
from zoo.kernels.call import Operands, Step, Upstream
from zoo.kernels.composed import Composed
from zoo.kernels.trials import disagreement, routed, sample

CPU = torch.device("cpu")


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        for each in out if isinstance(out, tuple | list) else [out]:
            self.size = max(self.size, each.numel() if isinstance(each, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("widths", [(16, 0, 16), (16, 8, 16), (8, 0, 24)])
def test_dense_attention_never_stores_the_scores(widths):
    x = sample(Call(CPU, torch.float32, 4, 2, *widths), 1, 1024)
    with LargestTensor() as largest:
        attention(x.q.requires_grad_(), x.k, x.v, k_shared=x.k_shared, scale=1.0).sum().backward()
    assert 0 < largest.size <= 1024 * 4 * 24


@pytest.mark.parametrize("documents", [False, True])
def test_routing_skips_the_blocks_that_it_does_not_choose(documents):
    pairs = []

    def counting(q, k, *rest):
        pairs.append(q.shape[:3].numel() * k.size(1))
        return torch_backend.aten.dense(q, k, *rest)

    x = sample(Call(CPU, torch.float32, 2, 2, 8, 0, 8, documents), 1, 4096)
    x = routed("torch", x, Routing(64, 3))
    with LargestTensor() as largest:
        Composed(counting, None).forward(x)
    assert sum(pairs) <= 1.25 * 2 * 4096 * 3 * 64
    assert largest.size <= 4 * x.q.numel()


@pytest.mark.parametrize("masking", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", [Routing(16, 3), Routing(7, 2), Routing(2, 12)], ids=str)
def test_routing_by_masking_and_by_gathering(monkeypatch, masking, dtype, rule):
    monkeypatch.setattr(torch_backend, "_masking_is_faster", lambda x: masking)
    x = sample(Call(CPU, dtype, 4, 2, 12, 4, 10, lse=True), 2, 96)
    assert disagreement("torch", x, rule) is None


@pytest.mark.parametrize(
    ("dtype", "rule", "queries", "documents"),
    [
        (torch.float32, Routing(5, 9), 203, True),
        (torch.float32, Routing(1, 30), 131, False),
        (torch.float32, Routing(19, 3), 131, True),
        (torch.float32, Routing(300, 2), 1, False),
        (torch.bfloat16, Routing(17, 4), 190, True),
        (torch.float16, Routing(8, 4), 203, False),
    ],
    ids=str,
)
def test_masked_blocks_in_several_panels(monkeypatch, dtype, rule, queries, documents):
    monkeypatch.setattr(torch_backend, "_masking_is_faster", lambda x: True)
    monkeypatch.setattr(panels, "_SCORES_AT_ONCE", 2**15)
    monkeypatch.setattr(panels, "WORTH_A_CALL", 2**15)
    monkeypatch.setattr(aten, "ONEDNN_LEADS", torch.backends.mkldnn.is_available())
    x = sample(Call(CPU, dtype, 6, 2, 12, 4, 10, documents, lse=True), 2, 203, queries)
    assert disagreement("torch", x, rule) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rule", [None, Routing(64, 2)], ids=["dense", "routed"])
def test_a_pytorch_without_the_private_operators_gives_the_same(monkeypatch, dtype, rule):
    monkeypatch.setitem(aten.HAS_FUSED, "cpu", False)
    monkeypatch.setattr(aten, "aten", None)
    monkeypatch.delattr(torch, "_softmax_backward_data")
    monkeypatch.setattr(torch_backend, "_masking_is_faster", lambda x: False)
    call = Call(CPU, dtype, 4, 2, 16, 0, 16, documents=True, lse=True)
    assert disagreement("torch", sample(call, 2, 203), rule) is None
    q, k = torch.randn(2, 4, 16, dtype=dtype), torch.randn(2, 9, 2, 16, dtype=dtype)
    step = Step(q=q, k=k, v=k, k_shared=None, scale=0.25)
    torch.testing.assert_close(
        torch_backend.decode(step)[0], reference.decode(step)[0], atol=0.03, rtol=0
    )
    assert "lacks" in torch_backend.decline(call._replace(dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_large_share_of_the_blocks_is_masked(dtype):
    def masks(length, size, top_k):
        q = torch.empty(1, length, 1, 8, dtype=dtype)
        x = Operands(q, q, q, chosen=q.new_empty(1, length, 1, top_k - 1), block_size=size)
        return torch_backend._masking_is_faster(x)

    assert masks(2048, 16, 32)
    assert masks(4096, 64, 16)
    assert not masks(4096, 64, 3)
    assert not masks(32_768, 512, 3)


def test_masks_exist_for_one_panel_at_a_time(monkeypatch):
    monkeypatch.setattr(panels, "_SCORES_AT_ONCE", 1)
    x = sample(Call(CPU, torch.float32, 1, 1, 8, 0, 8, gathered=4), 1, 2048)
    blocks = x._replace(chosen=x.named[:, :, None], block_size=1, named=None)
    with LargestTensor() as largest:
        masked.named_forward(x)
        masked.blocks_forward(blocks)
    assert largest.size <= 2 * 256 * 2048


@pytest.mark.parametrize("length", [5, 70, 700])  # by `topk`, by sorting, and by partitioning
def test_the_best_places_are_those_of_a_stable_sort(length):
    generator = torch.Generator().manual_seed(0)
    values = torch.tensor([-torch.inf, -3e38, -2.5, -2.0, -1e-40, -0.0, 0.0, 1e-40, 7.0, torch.inf])
    scores = values[torch.randint(len(values), (60, 3, length), generator=generator)]
    allowed = torch.rand(60, 1, length, generator=generator) < torch.linspace(0, 1, 60).view(
        -1, 1, 1
    )
    wide = scores.double().nan_to_num().where(allowed, -torch.inf)
    best, places = F.pad(wide, (0, 40), value=-torch.inf).sort(descending=True, stable=True)
    wanted = places.where(best > -torch.inf, -1)[..., :40].int()
    for count in 0, 1, 40:
        assert torch.equal(best_places(scores, allowed, count), wanted[..., :count])


def test_routing_in_several_slices_of_queries(monkeypatch):
    monkeypatch.setitem(torch_top_blocks._SCORES_AT_ONCE, "cpu", 100)
    x = sample(Call(CPU, torch.float32, 2, 1, 8, 4, 8, True), 2, 150, queries=140)
    assert disagreement("torch", x, Routing(8, 4)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", [None, Routing(96, 3)])
@pytest.mark.parametrize(
    ("length", "queries", "documents"), [(1, 1, False), (384, 384, False), (701, 650, True)]
)
def test_panels_match_the_reference(monkeypatch, dtype, rule, length, queries, documents):
    monkeypatch.setattr(torch_backend, "_panels_are_faster", lambda x: True)
    monkeypatch.setattr(panels, "_SCORES_AT_ONCE", 2**15)
    monkeypatch.setattr(panels, "WORTH_A_CALL", 2**15)
    monkeypatch.setattr(aten, "ONEDNN_LEADS", torch.backends.mkldnn.is_available())
    x = sample(Call(CPU, dtype, 6, 2, 16, 8, 20, documents, lse=documents), 2, length, queries)
    assert disagreement("torch", x, rule) is None


@pytest.mark.parametrize("in_panels", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("window", "queries", "documents"), [(1, 70, False), (17, 300, False), (100, 261, True)]
)
def test_windows_in_several_batches_of_bands(
    monkeypatch, in_panels, dtype, window, queries, documents
):
    monkeypatch.setattr(torch_backend, "_panels_are_faster", lambda x: in_panels)
    monkeypatch.setitem(bands._SCORES_AT_ONCE, "cpu", 2**15)
    monkeypatch.setattr(bands, "_chunk_length", lambda x: 24)
    monkeypatch.setattr(panels, "_SCORES_AT_ONCE", 2**13)
    call = Call(CPU, dtype, 4, 2, 12, 4, 10, documents, window=window, lse=documents)
    assert disagreement("torch", sample(call, 2, 300, queries)) is None


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_window_skips_the_keys_that_it_does_not_read(monkeypatch, device):
    """Meta tensors take the GPU's sizes, and prove that nothing is read back."""
    pairs = []

    def counting(q, k, v, *_):
        pairs.append(q.shape[:3].numel() * k.size(1))
        return q, q[..., 0]

    monkeypatch.setitem(bands._SCORES_AT_ONCE, "meta", bands._SCORES_AT_ONCE["cuda"])
    x = sample(Call(CPU, torch.float32, 1, 1, 8, 0, 8, True, window=512), 1, 8192)
    moved = {name: getattr(x, name).to(device) for name in ("q", "k", "v", "positions")}
    bands.Banded(counting, None).forward(x._replace(**moved))
    assert sum(pairs) <= 1.4 * 8192 * 512


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e-12, 1e6])
def test_the_log_sum_exps_gradient_beside_an_output_gradient_of_any_size(size):
    x = sample(Call(CPU, torch.float32, 2, 1, 8, 0, 8, lse=True), 1, 20)
    d_out, d_lse = torch.ones_like(x.q.requires_grad_()), torch.ones(1, 20, 2)
    d_out[:, 7] = size * x.v[:, 0]
    got, want = (
        torch.autograd.grad(way.attend(x), x.q, (d_out, d_lse))
        for way in (torch_backend, reference)
    )
    torch.testing.assert_close(got, want, atol=1e-5 * max(size, 1), rtol=0)


@pytest.mark.parametrize("window", [0, 100])
def test_the_gpus_calls_have_the_right_shapes(monkeypatch, window):
    monkeypatch.setitem(bands._SCORES_AT_ONCE, "meta", bands._SCORES_AT_ONCE["cuda"])
    way = (bands.Banded if window else Composed)(aten.dense, aten.dense_backward)
    q, k, v = (torch.empty(2, 333, n, 64, device="meta", dtype=torch.half) for n in (4, 2, 2))
    x = Operands(q, k, v, window=window)
    out, lse = way.forward(x)
    grads = way.backward(x, Upstream(out, lse, out, lse))
    assert [t.shape for t in (out, *grads)] == [t.shape for t in (q, q, k, v)]


def test_no_index_is_divided_where_inductor_would_drop_a_partial_block():
    """Its loop for `arange(n) // size` stops at the last multiple of `size`."""

    def inspect(graph, _):
        divided = [n.args[0] for n in graph.graph.nodes if "div" in str(n.target)]
        assert all(n.meta["example_value"].dim() == 4 for n in divided)  # only chosen blocks
        return graph

    def run(q):
        return attention(q, q, q, scale=1.0, routing=Routing(16, 2))

    torch.compile(run, fullgraph=True, backend=inspect)(torch.randn(1, 50, 1, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("documents", [False, True])
def test_panels_take_scores_beyond_the_exponents_range(monkeypatch, dtype, documents):
    monkeypatch.setattr(torch_backend, "_panels_are_faster", lambda x: True)
    x = sample(Call(CPU, dtype, 4, 2, 16, 0, 16, documents, lse=True), 2, 70, 61)
    x.k[..., 0] = 8
    x.q[:, ::3, :, 0], x.q[:, 1::3, :, 0] = 64, -64  # which add ±128 to all of a row's scores
    assert disagreement("torch", x) is None


def test_padding_a_document_costs_its_gradients_no_precision():
    """A query with one key has no gradient, which only a whole softmax gives exactly in bf16."""
    x = sample(Call(CPU, torch.bfloat16, 2, 2, 16, 0, 16), 1, 12)
    x = x._replace(positions=torch.arange(12, dtype=torch.int32)[None] % 7)
    way = Composed(panels.dense, panels.dense_backward)
    dq, _, _ = way.backward(x, Upstream(*way.forward(x), x.k))
    assert dq[0].flatten(1).any(dim=1).tolist() == (x.positions[0] > 0).tolist()


def test_a_huge_score_changes_no_bit_of_an_earlier_query():
    q, k, v, *_ = sample(Call(CPU, torch.float32, 2, 2, 16, 0, 16), 1, 40)
    before = panels.dense(q, k, v, True, 0.25)
    q[:, 30] *= 1000
    for ours, theirs in zip(panels.dense(q, k, v, True, 0.25), before, strict=True):
        assert ours.isfinite().all()
        assert torch.equal(ours[:, :30], theirs[:, :30])


def test_the_operators_pass_opcheck():
    x = sample(Call(CPU, torch.float32, 4, 2, 8, 0, 8, True), 2, 24)
    inputs = ranking(x.q, x.k[:, :6], 4, 2, *x.query_places())
    torch.library.opcheck(torch.ops.zoo.top_blocks, tuple(inputs))
    x = routed("torch", x, Routing(4, 3))
    for tensor in x[:3]:
        tensor.requires_grad_()
    torch.library.opcheck(torch.ops.zoo.torch_attention, x[:9])
    torch.library.opcheck(torch.ops.zoo.panel_attention, x[:9])
    torch.library.opcheck(torch.ops.zoo.masked_blocks, x[:9])
    torch.library.opcheck(torch.ops.zoo.largest, (torch.arange(24).view(2, 12), 5))
