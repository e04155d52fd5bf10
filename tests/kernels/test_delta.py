import math
import sys
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import random_model, random_tokens
from zoo.errors import ZooError
from zoo.kernels import delta_rule, depthwise
from zoo.kernels.delta import fla_backend, reference, selection, torch_backend
from zoo.kernels.delta.call import Call, Operands
from zoo.kernels.delta.trials import both_passes, check_fla, sample
from zoo.model.measuring.timing import extra_memory

CPU = torch.device("cpu")
CALL = Call(CPU, torch.float64, 4, 2, 6, 5, by_column=False, documents=False)
both_decays = pytest.mark.parametrize("by_column", [False, True], ids=["by head", "by column"])


def run(x, **options):
    tokens = x.q, x.k, x.v, x.log_decay, x.beta
    return delta_rule(*tokens, scale=x.scale, state=x.state, starts=x.starts, **options)


def assert_like_the_recurrence(x, scan=torch_backend.scan, tolerance=1e-11):
    ours, truth = both_passes(scan, x), both_passes(reference.scan, x, torch.float64)
    torch.testing.assert_close(ours, truth, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.fixture(autouse=True)
def _no_choice_is_remembered():
    yield
    selection._choose.cache_clear()


@both_decays
@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 101])
def test_outputs_and_gradients_equal_the_recurrence(by_column, documents, length):
    x = sample(CALL._replace(by_column=by_column), 3, length)
    if documents:  # at the first token, back to back, and on both sides of a chunk's edge
        token = torch.arange(length)
        rows = [0, 5, 16, 17], [31, 32, 64, 100], []
        x = x._replace(starts=torch.stack([torch.isin(token, torch.tensor(r)) for r in rows]))
    assert_like_the_recurrence(x)


@both_decays
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
@pytest.mark.parametrize("strong", [-8.0, -200.0, -1e9, -math.inf])
def test_strong_decay_among_weak_loses_nothing(by_column, dtype, tolerance, strong):
    x = sample(CALL._replace(dtype=dtype, by_column=by_column), 1, 70)
    forgets = torch.rand(x.log_decay.shape, generator=torch.Generator().manual_seed(0)) < 0.1
    forgets[:, :, 0, 0] = True
    x = x._replace(log_decay=x.log_decay.masked_fill(forgets, strong))
    assert_like_the_recurrence(x, tolerance=tolerance)


@both_decays
def test_one_key_repeated_without_decay_is_stable(by_column):
    x = sample(CALL._replace(dtype=torch.float32, by_column=by_column), 1, 70)
    x = x._replace(k=x.k[:, :1].expand_as(x.k), beta=x.beta * 0 + 1, log_decay=x.log_decay * 0)
    assert_like_the_recurrence(x, tolerance=1e-4)


@both_decays
def test_a_document_owes_nothing_at_all_to_the_one_before(by_column):
    x = sample(CALL._replace(dtype=torch.bfloat16, by_column=by_column), 1, 50)
    later = torch.arange(50) >= 9
    x = x._replace(starts=torch.arange(50)[None] == 9)
    loud = x._replace(v=x.v.where(later[:, None, None], 1e20), state=x.state * 1e20)
    assert torch.equal(run(x)[0][:, later], run(loud)[0][:, later])


@both_decays
def test_the_state_and_a_weak_decay_stay_in_float32(by_column):
    x = sample(CALL._replace(dtype=torch.float32, by_column=by_column), 1, 100)
    x = x._replace(beta=x.beta * 0, log_decay=x.log_decay * 0 - 1e-5)  # 1 in bf16
    with torch.autocast("cpu", torch.bfloat16):
        out, state = run(x)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(state, x.state * math.exp(-1e-3))


@both_decays
def test_bf16_is_within_its_rounding(by_column):
    x = sample(Call(CPU, torch.bfloat16, 2, 2, 16, 16, by_column, True), 1, 100)
    ours = both_passes(torch_backend.scan, x)
    for what, truth in both_passes(reference.scan, x, torch.float64).items():
        assert (ours[what] - truth).norm() < 0.02 * truth.norm(), what


@both_decays
def test_memory_is_linear(by_column):
    def peak(length):
        x = sample(CALL._replace(by_column=by_column), 1, length)
        return extra_memory(lambda: both_passes(torch_backend.scan, x), CPU)

    assert peak(512) <= 4.1 * peak(128)


@both_decays
def test_flops_are_the_rules_own_and_are_counted_without_data(by_column):
    length = 10**7 + 1
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        q, v = torch.empty(1, length, 2, 6), torch.empty(1, length, 4, 5)
        log_decay = torch.empty(1, length, 4, 6 if by_column else 1)
        out, state = delta_rule(q, q, v, log_decay, log_decay[..., 0], scale=1.0)
    assert (out.shape, state.shape) == (v.shape, (1, 4, 6, 5))
    assert counter.get_total_flops() == length * 4 * 3 * 2 * 6 * 5


@both_decays
def test_the_compiled_graph_does_not_grow_with_the_length(by_column):
    sizes = []

    def count(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    torch.compiler.reset()
    for length in (40, 200):
        x = sample(CALL._replace(by_column=by_column, documents=True), 1, length)
        compiled = torch.compile(run, backend=count, fullgraph=True, dynamic=False)
        torch.testing.assert_close(compiled(x), run(x))
    assert sizes[0] == sizes[1]


def test_it_compiles_with_symbolic_sizes():
    x = sample(CALL._replace(by_column=True), 2, 40)
    compiled = torch.compile(run, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), run(x))


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("k", lambda k: k[:, :, :1]),
        ("v", lambda v: v[:, :, :3]),
        ("v", lambda v: v.float()),
        ("log_decay", lambda g: g.expand(-1, -1, -1, 2)),
        ("beta", lambda beta: beta[..., :1]),
        ("state", lambda state: state.mT),
        ("starts", lambda starts: starts.long()),
    ],
)
def test_operands_that_do_not_fit_are_refused(field, change):
    x = sample(CALL._replace(documents=True), 2, 3)
    with pytest.raises(ZooError, match=rf"\b{field} must"):
        run(x._replace(**{field: change(getattr(x, field))}))


@pytest.mark.parametrize("kernel", ["auto", "triton", "xformers", ["xformers", "triton"]])
def test_softmax_kernels_leave_the_choice_open(kernel):
    choice = selection.choose(kernel, CALL)
    assert (choice.name, choice.passed_over) == ("torch", {"fla": "it needs a CUDA GPU"})


def test_names_are_obeyed_or_refused():
    x = sample(CALL, 1, 5)
    assert torch.equal(run(x, kernel="reference")[0], reference.scan(x)[0])
    with pytest.raises(ZooError, match="fla cannot run here, as it needs a CUDA GPU"):
        run(x, kernel="fla")
    with pytest.raises(ZooError, match="kernel cannot be 'trition'"):
        run(x, kernel="trition")


def test_a_model_may_name_fla_and_its_softmax_layers_choose_for_themselves():
    tokens = random_tokens(1, 5)
    with pytest.raises(ZooError, match="fla cannot run here"):
        random_model("gdn", "fla")(tokens)
    hybrid = {"layers": ["gdn", "gqa"]}
    for kernel, layers in ("fla", {}), (["fla", "torch"], hybrid):
        ours, plain = (random_model("gqa", each, **layers)(tokens) for each in (kernel, "torch"))
        assert torch.equal(ours, plain)


def test_a_gpu_without_fla_falls_back_and_says_why(monkeypatch):
    def missing(by_column):
        raise ModuleNotFoundError(name="fla")

    call = CALL._replace(device=torch.device("cuda"), dtype=torch.bfloat16)
    monkeypatch.setitem(sys.modules, "fla", None)
    assert "importing it raised" in selection.obstacle(call)
    monkeypatch.setattr(fla_backend, "_kernel", missing)
    with pytest.warns(UserWarning, match=r"not installed .*attention-zoo\[fla\]"):
        assert selection.choose("auto", call).name == "torch"


def stand_in(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens=None):
    """The recurrence, with fla-core's interface."""
    tokens = q, k, v, g.view(*beta.shape, -1), beta
    if cu_seqlens is None:
        return reference.scan(Operands(*tokens, initial_state, None, scale))
    assert len(q) == 1
    documents = [
        reference.scan(Operands(*(t[:, first:end] for t in tokens), state[None], None, scale))
        for state, (first, end) in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True)
    ]
    outs, states = zip(*documents, strict=True)
    return torch.cat(outs, dim=1), torch.cat(states)


@both_decays
@pytest.mark.parametrize("compiling", [False, True])
def test_fla_gets_each_document_with_its_own_state(monkeypatch, by_column, compiling):
    monkeypatch.setattr(fla_backend, "_kernel", lambda by_column: stand_in)
    if compiling:
        monkeypatch.setattr(fla_backend, "scan", lambda x: fla_backend._forward_op(*x))
    x = sample(CALL._replace(by_column=by_column), 3, 5)
    starts = torch.tensor([[0, 0, 1, 1, 0], [1, 0, 0, 0, 1], [0, 0, 0, 0, 0]]).bool()
    for each in (None, starts):
        assert_like_the_recurrence(x._replace(starts=each), fla_backend.scan)


@pytest.mark.parametrize(("error", "chosen"), [(1.0, "fla"), (1.1, "torch")])
def test_fla_runs_only_if_it_passes_its_check(monkeypatch, tmp_path, error, chosen):
    def kernel(scale, **given):
        return stand_in(scale=scale * error, **given)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fla_backend, "_kernel", lambda by_column: kernel)
    monkeypatch.setattr(fla_backend, "decline", lambda call: None)
    choice = selection.choose("auto", CALL._replace(dtype=torch.bfloat16, documents=True))
    assert choice.name == chosen
    assert chosen == "fla" or "its output is off by" in choice.passed_over["fla"]


@pytest.mark.gpu
@both_decays
@pytest.mark.parametrize("documents", [False, True])
def test_on_a_gpu(by_column, documents):
    call = Call(torch.device("cuda", 0), torch.float64, 4, 2, 64, 64, by_column, documents)
    assert_like_the_recurrence(sample(call, 2, 150))
    pytest.importorskip("fla")
    assert check_fla(call._replace(dtype=torch.bfloat16)) is None


@pytest.mark.parametrize("taps", [1, 3, 4, 7])
def test_the_depthwise_operator_equals_shifted_sums(taps):
    x, filters = torch.randn(2, 70, 5).requires_grad_(), torch.randn(5, taps).requires_grad_()
    outs = depthwise.convolve(x, filters), (x.unfold(1, taps, 1) * filters).sum(dim=-1)
    d_out = torch.randn_like(outs[0])
    ours, sums = ((out, *torch.autograd.grad(out, (x, filters), d_out)) for out in outs)
    torch.testing.assert_close(ours, sums, atol=1e-4, rtol=1e-5)
