"""What only a GPU can show of the Triton back end. The largest tests take most of an 80 GB card."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.triton_steps import STEPS, full_step
from zoo.kernels import Call, Routing, attention, reference
from zoo.kernels.backends import backend, run
from zoo.kernels.trials import disagreement, routed, sample, step_disagreement

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
PAPERS = {  # query heads, key heads, and the widths of the key, its shared part and the value
    "64": (2, 2, 64, 0, 64),
    "128": (2, 2, 128, 0, 128),
    "GTA": (4, 1, 64, 64, 128),
    "MLA": (2, 2, 128, 64, 128),
    "MFA": (2, 1, 256, 0, 256),
}


def needs_gib(amount):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < amount * 2**30:
        pytest.skip(f"needs {amount} GiB of free GPU memory")


def both_passes(x, routing=None, kernel="triton"):
    inputs = [tensor.detach().requires_grad_() for tensor in x[:3]]
    x = routed(kernel, x._replace(q=inputs[0], k=inputs[1], v=inputs[2]), routing)
    out, _ = run(kernel, x)
    return out.detach(), *torch.autograd.grad(out, inputs, out.detach())


@pytest.mark.parametrize("routing", [None, Routing(128, 4)], ids=["dense", "routed"])
@pytest.mark.parametrize("shape", PAPERS)
def test_every_tiling_at_the_papers_shapes(shape, routing):
    call = Call(CUDA, torch.bfloat16, *PAPERS[shape], documents=True)
    tunings = backend("triton").tunings(call)
    assert disagreement("triton", sample(call, 2, 1111), routing, tunings) is None


@pytest.mark.parametrize("routing", [None, Routing(16, 64), Routing(512, 3)], ids=str)
def test_the_call_that_tunes_is_right(monkeypatch, routing):
    from zoo.kernels.triton_backend import launch

    monkeypatch.setattr(launch, "_fastest", {})
    x = sample(Call(CUDA, torch.float16, 4, 2, 64, 0, 64), 1, 2100)
    x = routed("reference", x, routing)  # with 63 picks, rounding reorders some: hold them fixed
    assert disagreement("triton", x) is None


@pytest.mark.parametrize("routing", [None, Routing(128, 8)], ids=["dense", "routed"])
def test_nothing_waits_on_the_host(routing):
    x = sample(Call(CUDA, torch.bfloat16, 4, 2, 64, 0, 64, documents=True), 2, 5000)
    both_passes(x, routing)  # tuning does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        both_passes(x, routing)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_dense_passes_repeat_bit_for_bit():
    x = sample(Call(CUDA, torch.bfloat16, 8, 2, 64, 0, 64, documents=True), 2, 3000)
    torch.testing.assert_close(both_passes(x), both_passes(x), atol=0, rtol=0)


@pytest.mark.parametrize("routing", [None, Routing(64, 2)], ids=["dense", "routed"])
@pytest.mark.parametrize("kernel", ["triton", "torch", "xformers"])
def test_offsets_past_32_bits(kernel, routing):
    needs_gib(60)
    last = sample(Call(CUDA, torch.bfloat16, 16, 16, 128, 0, 128), 1, 256)
    batch = 2**31 // last.q.numel() + 2
    # Zeros in all other rows, so that reading one of them shows.
    rows = {name: F.pad(getattr(last, name), (0,) * 6 + (batch - 1, 0)) for name in "qkv"}
    results = (
        both_passes(last._replace(**rows), routing, kernel),
        both_passes(last, routing, kernel),
    )
    for got, want in zip(*results, strict=True):
        torch.testing.assert_close(got[-1:], want, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("routing", [Routing(128, 8), Routing(4096, 12)], ids=str)
def test_a_million_tokens(routing):
    needs_gib(30)
    x = sample(Call(CUDA, torch.float16, 2, 1, 64, 0, 64), 1, 2**20)
    last = x._replace(q=x.q[:, -8:])
    chosen = routed("triton", x, routing).chosen
    assert torch.equal(chosen[:, -8:], routed("torch", last, routing).chosen)

    # A gradient from the last queries alone is one that the reference can afford.
    results = []
    for name, given in ("triton", x), ("reference", last):
        dtype = torch.float16 if name == "triton" else torch.float32
        q, k, v = (tensor.detach().to(dtype).requires_grad_() for tensor in given[:3])
        choice = {"chosen": chosen[:, -q.size(1) :], "block_size": routing.block_size}
        out = backend(name).attend(given._replace(q=q, k=k, v=v, **choice))[0][:, -8:]
        dq, dk, dv = torch.autograd.grad(out.sum() * 64, (q, k, v))
        results.append([out.detach(), dq[:, -8:], dk, dv])
    for got, want in zip(*results, strict=True):
        assert (got - want).abs().max() <= 5e-3 * want.abs().max()


def test_inductor_compiles_one_graph_around_the_kernels():
    x = sample(Call(CUDA, torch.bfloat16, 4, 2, 64, 0, 64), 2, 700)

    def attend(q, k, v):
        return attention(q, k, v, scale=0.1, routing=Routing(64, 3), kernel="triton")

    torch.testing.assert_close(torch.compile(attend, fullgraph=True)(*x[:3]), attend(*x[:3]))


@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("name", STEPS)
def test_every_decoding_tiling_at_the_papers_shapes(monkeypatch, name, turn):
    from zoo.kernels.triton_backend import launch

    def one_in_turn(self, *_):
        self.start(self.tilings[turn % len(self.tilings)])

    monkeypatch.setattr(launch.Launch, "run_untimed", one_in_turn)
    assert step_disagreement("triton", full_step(STEPS[name], 2, 4500, CUDA)) is None


@pytest.mark.parametrize("name", ["GQA", "MLA", "TPA", "MoBA"])
def test_a_captured_step_follows_its_span_and_never_waits(name):
    x = full_step(STEPS[name], 2, 4500, CUDA)
    backend("triton").decode(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        backend("triton").decode(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = backend("triton").decode(x)
    x.span[:, 1] -= 300
    graph.replay()
    torch.testing.assert_close(captured, backend("triton").decode(x), atol=0, rtol=0)
    assert step_disagreement("triton", x) is None


@pytest.mark.parametrize("name", ["GQA", "MLA", "TPA"])
def test_a_growing_cache_compiles_once(monkeypatch, name):
    import triton

    x, compiled = full_step(STEPS[name], 1, 4096, CUDA)._replace(span=None), []
    cached = [
        field for field in ("k", "v", "k_shared", "k_mix", "v_mix") if getattr(x, field) is not None
    ]
    backend("triton").decode(x)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: compiled.append(1))
    for length in 1, 16, 129, 1000:
        backend("triton").decode(x._replace(**{f: getattr(x, f)[:, :length] for f in cached}))
    assert not compiled


def test_decoding_past_32_bits():
    needs_gib(12)
    length = 2**22 + 4096
    x = full_step(STEPS["MLA"], 1, length, CUDA)
    x.span[:, 0] = length - 1000
    last = {name: getattr(x, name)[:, -1000:] for name in ("k", "v", "k_shared")}
    want = reference.decode(x._replace(span=None, **last))
    torch.testing.assert_close(backend("triton").decode(x), want, atol=2e-2, rtol=2e-2)
