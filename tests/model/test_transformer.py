import pytest
import torch
import torch.nn.functional as F

from tests.helpers import ROUTABLE, every_variant, random_model, random_tokens
from zoo.kernels import aten
from zoo.model import Architecture, Transformer, linears, loss
from zoo.model.weights import unused_routers

SMALL = {"d_model": 64, "n_layers": 2, "n_heads": 8, "ffn_dim": 96}


@every_variant
def test_weights_outside_attention_do_not_depend_on_the_variant(name):
    ours, mha = (Transformer(Architecture(n, **SMALL), seed=3).state_dict() for n in (name, "mha"))
    shared = [key for key in mha if ".attention." not in key]
    assert all(torch.equal(ours[key], mha[key]) for key in shared)
    other_seed = Transformer(Architecture(name, **SMALL), seed=4).state_dict()
    assert not torch.equal(ours["embedding.weight"], other_seed["embedding.weight"])


def test_the_initial_weights():
    before = torch.get_rng_state()
    block = Transformer(Architecture("tpa", d_model=256)).blocks[0]
    assert torch.equal(torch.get_rng_state(), before)
    assert block.ffn.up.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert not block.ffn.output.weight.any()
    assert not block.attention.output.weight.any()
    assert block.attention.q.a.weight.max().item() == pytest.approx(
        (6 / (6 * 264)) ** 0.5, rel=0.01
    )
    assert block.attention.k.b.weight.max().item() == pytest.approx(
        (6 / (32 * 258)) ** 0.5, rel=0.01
    )
    ablation = Transformer(Architecture(d_model=256, zero_init=False)).blocks[0]
    assert ablation.attention.output.weight.std().item() == pytest.approx(0.02, rel=0.02)


def test_recomputation_keeps_the_gradients_of_shared_state():
    tokens, grads, passes = random_tokens(2, 12), [], []
    for recompute in (False, True):
        model = random_model("eg_mla", n_layers=4, attention_args={"layer_group": 3})
        model.recompute = recompute
        model.blocks[1].attention.register_forward_hook(lambda *_, on=recompute: passes.append(on))
        model(tokens, targets=tokens)[0].backward()
        grads.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*grads)
    assert passes == [False, True, True]


@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
@pytest.mark.parametrize("rows", [(1, 1), (3, 2), (2, 70), (0, 1)])
@pytest.mark.parametrize("outputs", [256, 301])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inference_takes_other_products_to_the_same_result(
    monkeypatch, onednn, rows, outputs, dtype
):
    monkeypatch.setattr(aten, "ONEDNN_LEADS", onednn)
    monkeypatch.setattr(aten, "MKL_AT_HOME", False)
    monkeypatch.setattr(aten, "HAS_AMX", True)
    layer = torch.nn.Linear(260, outputs, dtype=dtype)
    x = torch.randn(*rows, 520, dtype=dtype)[..., ::2]
    want = layer(x)
    linears.adopt(layer)
    assert type(layer) is linears.Linear
    with torch.no_grad():
        torch.testing.assert_close(layer(x), want, rtol=0, atol=1e-5 + 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.05), (torch.float16, 0.01)]
)
def test_the_sliced_loss_is_cross_entropy(monkeypatch, dtype, tolerance):
    monkeypatch.setitem(loss._LOGITS_AT_ONCE, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight = (
        torch.randn(3, 101, 16).requires_grad_(),
        (torch.randn(50, 16) / 4).requires_grad_(),
    )
    targets = random_tokens(3, 101)
    targets[1, 40:] = -100
    want = F.cross_entropy((hidden @ weight.T).transpose(1, 2), targets, reduction="none")
    with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None):
        total, each, _ = loss.head_loss(hidden, weight, targets)
    torch.testing.assert_close(each, want, atol=tolerance, rtol=0)
    grads = (torch.autograd.grad(value / 7, [hidden, weight]) for value in (total, want.sum()))
    torch.testing.assert_close(*grads, atol=tolerance, rtol=0)


def test_the_loss_in_bf16_holds_for_logits_of_any_size():
    torch.manual_seed(0)
    shifts = torch.tensor([-200.0, -90, -44, -36, 0, 30, 38, 90, 200]).repeat(4)[:, None]
    # Whole numbers, which bf16 holds exactly.
    hidden = torch.cat([torch.randint(-1, 2, (36, 6)), shifts], dim=1).requires_grad_()
    weight = F.pad(torch.randint(-1, 2, (50, 6)).float(), (0, 1), value=1).requires_grad_()
    targets = torch.randint(50, (36,)).index_fill(0, torch.arange(9), -100)
    want = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    with torch.autocast("cpu", torch.bfloat16):
        total, each, _ = loss.head_loss(hidden, weight, targets)
    torch.testing.assert_close(each, want, atol=0.01, rtol=0)
    grads = (torch.autograd.grad(value, [hidden, weight]) for value in (total, want.sum()))
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.05), (torch.float16, 0.01)]
)
@pytest.mark.parametrize(("share", "teachers_rows"), [(1.0, 56), (0.3, 50), (0.7, 64)])
def test_the_sliced_loss_with_a_teacher(monkeypatch, dtype, tolerance, share, teachers_rows):
    monkeypatch.setitem(loss._LOGITS_AT_ONCE, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 101, 16), torch.randn(56, 16) / 4
    lesson = loss.Lesson(torch.randn(3, 101, 24), torch.randn(teachers_rows, 24) / 4, share)
    targets, learned = random_tokens(3, 101), [hidden.requires_grad_(), weight.requires_grad_()]
    targets[1, 40:] = -100
    log_q = (hidden @ weight.T).log_softmax(-1)
    p = F.pad((lesson.hidden @ lesson.weight[:56].T).softmax(-1), (0, max(0, 56 - teachers_rows)))
    divergence = F.kl_div(log_q, p, reduction="none")[targets >= 0].sum()
    each = F.nll_loss(log_q.transpose(1, 2), targets, reduction="none")
    total = share * divergence + (1 - share) * each.sum()
    with (
        torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None),
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        got = loss.head_loss(hidden, weight, targets, lesson=lesson)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert max(s[0] for s in shapes if len(s) == 2 and s[1] in (56, teachers_rows)) == 101
    torch.testing.assert_close(got.each, each, atol=tolerance, rtol=0)
    sums = [got.total, got.divergence], [total, divergence]
    torch.testing.assert_close(*sums, atol=0, rtol=tolerance / 10)
    grads = (torch.autograd.grad(value / 7, learned) for value in (got.total, total))
    torch.testing.assert_close(*grads, atol=tolerance, rtol=0)


@every_variant
def test_blocks_compile_whole_and_once_for_any_document_layout(name):
    torch.compiler.reset()
    routing = {"block_size": 4, "top_k": 2, "full_layers": [-1] if name == "mla" else []}
    routing = routing if name in ROUTABLE else None
    model, graphs = random_model(name, n_layers=4, routing=routing, output_gate=True), []
    tokens = random_tokens(2, 16)
    layouts = [
        torch.stack([torch.arange(16) % (n // 2 + 1), torch.arange(16) % (7 + n % 2)])
        for n in range(20)
    ]
    want, names = model(tokens, layouts[-1]), model.state_dict().keys()

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model.blocks:
        block.compile(fullgraph=True, backend=counting)
    for positions in layouts:
        got = model(tokens, positions)
    assert len(graphs) == (2 if name == "mla" else 1)  # a routed block and a full one
    assert model.state_dict().keys() == names  # so checkpoints pass between compiled and eager
    torch.testing.assert_close(got, want)


def test_a_router_that_has_only_buffers_keeps_what_was_saved():
    model = random_model("moba")
    model.blocks[0].router.register_buffer("planes", torch.randn(3))
    saved = ["blocks.0.router.planes", "blocks.1.router.planes", "norm.weight"]
    assert unused_routers(model, saved) == ["blocks.1.router.planes"]
