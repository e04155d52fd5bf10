import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.kernels import Call, Routing, aten, attention, panels, reference, routing, torch_backend
from zoo.kernels.composed import Composed
from zoo.kernels.trials import disagreement, sample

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
    x = x._replace(chosen=routing.choose_blocks(x, Routing(64, 3)), block_size=64)
    with LargestTensor() as largest:
        Composed(counting, None).forward(x)
    assert sum(pairs) <= 1.25 * 2 * 4096 * 3 * 64
    assert largest.size <= 4 * x.q.numel()


@pytest.mark.parametrize("masking", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", [Routing(16, 3), Routing(7, 2), Routing(2, 12)], ids=str)
def test_routing_by_masking_and_by_gathering(monkeypatch, masking, dtype, rule):
    monkeypatch.setattr(torch_backend, "_masking_is_faster", lambda x: masking)
    x = sample(Call(CPU, dtype, 4, 2, 12, 4, 10), 2, 96)
    assert disagreement("torch", x, rule) is None


def test_only_short_sequences_score_the_blocks_that_they_do_not_choose():
    def masks(length):
        x = sample(Call(CPU, torch.bfloat16, 1, 1, 8, 0, 8), 1, length)
        chosen = routing.choose_blocks(x, Routing(32, 32))
        return torch_backend._masking_is_faster(x._replace(chosen=chosen, block_size=32))

    assert (masks(1024), masks(1025)) == (True, False)


def test_routing_in_several_slices_of_queries(monkeypatch):
    monkeypatch.setitem(routing._SCORES_AT_ONCE, "cpu", 100)
    x = sample(Call(CPU, torch.float32, 2, 1, 8, 4, 8, True), 2, 150, queries=140)
    assert disagreement("torch", x, Routing(8, 4)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("routed", [None, Routing(96, 3)])
@pytest.mark.parametrize(
    ("length", "queries", "documents"), [(1, 1, False), (384, 384, False), (701, 650, True)]
)
def test_panels_match_the_reference(monkeypatch, dtype, routed, length, queries, documents):
    monkeypatch.setattr(torch_backend, "_panels_are_faster", lambda x: True)
    monkeypatch.setattr(panels, "_SCORES_AT_ONCE", 2**15)
    monkeypatch.setattr(panels, "_WORTH_A_CALL", 2**15)
    monkeypatch.setattr(aten, "ONEDNN_LEADS", torch.backends.mkldnn.is_available())
    x = sample(Call(CPU, dtype, 6, 2, 16, 8, 20, documents), 2, length, queries)
    assert disagreement("torch", x, routed) is None


def test_panels_find_the_log_sum_exp_when_the_own_key_has_no_weight():
    x = sample(Call(CPU, torch.float32, 2, 2, 16, 0, 16), 1, 70)._replace(scale=30.0)
    torch.testing.assert_close(
        panels.dense(*x[:3], True, 30.0)[1], reference.scores(x).logsumexp(-1)
    )


def test_the_operators_pass_opcheck():
    x = sample(Call(CPU, torch.float32, 4, 2, 8, 0, 8, True), 2, 24)
    torch.library.opcheck(torch.ops.zoo.choose_blocks, (x.q, x.k, None, x.positions, 4, 3))
    x = x._replace(chosen=routing.choose_blocks(x, Routing(4, 3)), block_size=4)
    for tensor in x[:3]:
        tensor.requires_grad_()
    torch.library.opcheck(torch.ops.zoo.torch_attention, tuple(x))
    torch.library.opcheck(torch.ops.zoo.panel_attention, tuple(x))
