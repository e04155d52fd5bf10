"""Attention to single keys that an index names, on every back end."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo.errors import ZooError
from zoo.kernels import (
    Call,
    attend_gathered,
    attention,
    checking,
    choose,
    describe_gathered,
    merge,
    torch_backend,
    trials,
)
from zoo.kernels.gathering import tiles
from zoo.kernels.trials import disagreement, sample

CPU = torch.device("cpu")
TRITON = pytest.param("triton", marks=pytest.mark.interpreter)
SHAPES = {  # query heads, key heads, and the widths of the key, its shared part and the value
    "MLA": (2, 2, 20, 6, 12),
    "GQA": (6, 2, 16, 0, 16),
    "tied": (18, 1, 24, 4, 40),
}


def operands(shape="GQA", dtype=torch.float32, queries=9, keys=7, picks=5, batch=2, **options):
    """Picks in any order, some outside the keys on either side. The first query has none."""
    call = Call(CPU, dtype, *SHAPES[shape], lse=True, **options)
    x = sample(call, batch, keys, queries)
    generator = torch.Generator().manual_seed(0)
    order = torch.rand(batch, queries, max(keys + 4, picks), generator=generator).argsort()
    index = (order - 2)[..., :picks]
    index[0, 0] = -1
    return x._replace(named=index, k=x.v[..., : call.k_dim] if shape == "tied" else x.k)


def both_passes(x, kernel, attend=attend_gathered):
    """A key that views the value stays a view of it."""
    inputs = {name: t.detach().requires_grad_() for name, t in x.differentiable().items()}
    options = {"scale": x.scale, "score_mod": x.score_mod, "kernel": kernel}
    out, lse = attend(**inputs, index=x.named, **options)
    grads = torch.autograd.grad([out, lse], inputs.values(), [out.detach(), torch.ones_like(lse)])
    return out, lse, *grads


@pytest.fixture(params=["sparse", "copying"])
def reader(request, monkeypatch):
    """Each of the `torch` back end's readers, in tiles of a few queries."""
    monkeypatch.setattr(tiles, "_sparse_is_faster", lambda *_: request.param == "sparse")
    monkeypatch.setattr(tiles, "_SCORES_AT_ONCE", 64)
    monkeypatch.setattr(tiles, "_COPIED_ON_A_CPU", 512)


def test_naming_every_earlier_key_is_causal_attention():
    x, token = operands("MLA", torch.float64, queries=7), torch.arange(7)
    index = token.where(token <= token[:, None], -1).expand(2, -1, -1)
    options = {"scale": 0.3, "k_shared": x.k_shared, "kernel": "reference"}
    wanted = attention(*x[:3], return_lse=True, **options)
    torch.testing.assert_close(attend_gathered(*x[:3], index, **options), wanted)
    halves = (attend_gathered(*x[:3], half, **options) for half in index.chunk(2, dim=-1))
    torch.testing.assert_close(merge(*halves), wanted)


@pytest.mark.parametrize("score_mod", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_torch_matches_the_reference(reader, shape, dtype, score_mod):
    assert disagreement("torch", operands(shape, dtype, score_mod=score_mod)) is None


@pytest.mark.parametrize(
    ("shape", "dtype", "keys"),
    [("MLA", torch.float32, 150), ("GQA", torch.bfloat16, 67), ("tied", torch.float16, 30)],
)
def test_torch_masks_a_large_share_of_the_keys(monkeypatch, shape, dtype, keys):
    monkeypatch.setattr(torch_backend, "_attend_gathered", None)
    x = operands(shape, dtype, queries=139, keys=keys, picks=100)
    x.named[:, :64].masked_fill_(x.named[:, :64] > 20, -1)  # so that a panel meets fewer keys
    assert disagreement("torch", x) is None


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("shape", SHAPES)
def test_torch_in_one_tile(shape, queries):
    assert disagreement("torch", operands(shape, queries=queries, score_mod=True)) is None


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("shape", "dtype"), [("MLA", torch.float32), ("GQA", torch.float16), ("tied", torch.float32)]
)
def test_triton_matches_the_reference(shape, dtype):
    assert disagreement("triton", operands(shape, dtype, queries=2, keys=90, picks=70)) is None


@pytest.mark.interpreter
def test_triton_shares_a_steps_picks_between_programs():
    x = operands("tied", queries=1, keys=300, picks=260)
    assert disagreement("triton", x) is None


@pytest.mark.parametrize("kernel", ["reference", "torch", TRITON])
@pytest.mark.parametrize(("keys", "picks"), [(0, 3), (3, 0), (1, 6)])
def test_queries_without_keys(kernel, keys, picks):
    x = operands("MLA", queries=2, keys=keys, picks=picks, batch=1)
    out, lse, dq, *grads = results = both_passes(x, kernel)
    assert not out[0, 0].any()
    assert not dq[0, 0].any()
    assert (lse[0, 0] == -torch.inf).all()
    assert all(grad.isfinite().all() for grad in grads)
    torch.testing.assert_close(results, both_passes(x, "reference"))


@pytest.mark.parametrize("kernel", ["reference", "torch", TRITON])
def test_a_step_reads_only_the_keys_that_it_names(kernel):
    x = operands("MLA", queries=1)
    x = x._replace(named=torch.tensor([[[-1, 7, -9]], [[5, 2**40, 2]]]))
    wanted = both_passes(x, "reference")
    for cache in x.k, x.v, x.k_shared:
        cache[0] = cache[1, [0, 1, 3, 4, 6]] = torch.nan
    torch.testing.assert_close(both_passes(x, kernel), wanted)


@pytest.mark.parametrize("kernel", ["torch", TRITON])
@pytest.mark.parametrize("queries", [1, 3])
def test_any_strides_and_scale(kernel, queries):
    x = operands(queries=queries)
    k = torch.randn(2, 2, 11, 19).transpose(1, 2)[:, 1:8, :, 3:]
    v = torch.randn(1, 7, 2, 32).expand(2, -1, -1, -1)[..., ::2]
    x = x._replace(k=k, v=v, named=x.named.short().mT.contiguous().mT, scale=-0.3)
    torch.testing.assert_close(both_passes(x, kernel), both_passes(x, "reference"))


def test_pairs_that_are_not_read_put_no_nan_in_a_score_mods_gradient(reader):
    x, slope = operands(), torch.tensor(0.5, requires_grad=True)
    earlier = (x.named >= 0) & (x.named < torch.arange(9)[:, None] - 3)

    def score_mod(score, batch, head, query, key):
        score += slope * (query - key - 3).log()
        return score

    def gradient(kernel):
        index = x.named.where(earlier, -1)
        out, _ = attend_gathered(*x[:3], index, scale=0.3, score_mod=score_mod, kernel=kernel)
        return torch.autograd.grad(out.sum(), slope)

    torch.testing.assert_close(gradient("torch"), gradient("reference"))


def test_autocast():
    x = operands("tied")
    with torch.autocast("cpu", torch.bfloat16):
        out, lse, dq, *_ = both_passes(x, "auto")
    assert (out.dtype, lse.dtype, dq.dtype) == (torch.bfloat16, torch.float32, torch.float32)


@pytest.mark.parametrize("score_mod", [False, True])
def test_one_graph_serves_many_sizes(score_mod):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(attend_gathered, fullgraph=True, backend=backend)
    for more in range(3):
        x = operands(queries=9 + more, keys=20 + more, picks=3 + more, score_mod=score_mod)
        torch.testing.assert_close(both_passes(x, "auto", compiled), both_passes(x, "auto"))
    assert len(graphs) == 2  # the first is for fixed sizes


class Largest(TorchDispatchMode):
    """The most bytes that an operation has allocated."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not any(value.alias_info for value in function._schema.returns):
            tensors = (t for t in tree_leaves(result) if isinstance(t, torch.Tensor))
            self.nbytes = max([self.nbytes, *(t.nbytes for t in tensors if not t.is_sparse_csr)])
        return result


def test_a_step_never_copies_the_cache():
    x = operands("MLA", queries=1, keys=4000, score_mod=True)
    with torch.no_grad(), Largest() as largest:
        attend_gathered(*x[:3], x.named, scale=1.0, k_shared=x.k_shared, score_mod=x.score_mod)
    assert 0 < largest.nbytes < 4000


def test_nothing_waits_for_another_device():
    """Meta tensors have no values to read, and take a GPU's path."""
    from zoo.kernels.call import Upstream
    from zoo.kernels.gathering import passes

    meta = torch.device("meta")
    q, k = (torch.empty(1, 4096, heads, 512, device=meta) for heads in (16, 1))
    x = operands()._replace(q=q, k=k, v=k, named=k[:, :, 0, :128].int())
    with Largest() as largest:
        out, lse = passes.forward(x)
        passes.backward(x, Upstream(out, lse, out, lse), [])
    assert largest.nbytes <= k.nbytes * 128 / 4


def test_selection():
    q, k = (torch.empty(2, length, 4, 8, device="meta") for length in (9, 3))
    index = torch.empty(2, 9, 20, dtype=torch.long, device="meta")
    call = describe_gathered(q, k, k, index)._replace(device=CPU, documents=True)
    assert (call.gathered, call.decoding) == (32, False)
    assert choose("auto", [call, call._replace(gathered=0)]).name == "torch"
    assert choose(["triton", "torch"], [call._replace(score_mod=True)]).name == "torch"
    assert describe_gathered(q[:, :1], k, k, index[:, :1]).decoding
    with pytest.raises(ZooError, match="cannot gather"):
        choose("xformers", [call._replace(device=torch.device("cuda"))])
    assert checking.check("torch", call) is None
    assert checking.check("torch", call._replace(decoding=True)) is None
    assert trials.seconds("torch", call, 1, 8) > 0


@pytest.mark.parametrize("index", [torch.zeros(2, 9, 1), torch.zeros(2, 8, 1, dtype=int), [0]])
def test_a_wrong_index_is_refused(index):
    with pytest.raises(ZooError, match=r"index must be \[2, 9, picks\] integers"):
        attend_gathered(*operands()[:3], index, scale=1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["torch", "triton"])
@pytest.mark.parametrize("sizes", [(2, 2, 128, 64, 128), (8, 2, 64, 0, 64), (16, 1, 512, 64, 512)])
def test_on_a_gpu_and_in_a_cuda_graph(kernel, sizes):
    call = Call(torch.device("cuda", 0), torch.bfloat16, *sizes, lse=True, gathered=256)
    assert checking.check(kernel, call) is None
    x = sample(call, 2, 5000, queries=1)

    def step():
        return attend_gathered(*x[:3], x.named, scale=0.1, k_shared=x.k_shared, kernel=kernel)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    x.named.sub_(1)
    graph.replay()
    torch.testing.assert_close(replayed, step())
