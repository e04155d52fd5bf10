import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.kernels import Call, Routing, attention, routing, torch_backend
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


def test_routing_in_several_slices_of_queries(monkeypatch):
    monkeypatch.setitem(routing._SCORES_AT_ONCE, "cpu", 100)
    x = sample(Call(CPU, torch.float32, 2, 1, 8, 4, 8, True), 2, 150, queries=140)
    assert disagreement("torch", x, Routing(8, 4)) is None


def test_the_operators_pass_opcheck():
    x = sample(Call(CPU, torch.float32, 4, 2, 8, 0, 8, True), 2, 24)
    torch.library.opcheck(torch.ops.zoo.choose_blocks, (x.q, x.k, None, x.positions, 4, 3))
    x = x._replace(chosen=routing.choose_blocks(x, Routing(4, 3)), block_size=4)
    for tensor in x[:3]:
        tensor.requires_grad_()
    torch.library.opcheck(torch.ops.zoo.torch_attention, tuple(x))
