"""What must hold for every option, store and mix of layers, built in or from a plugin."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.helpers import ROOT, random_model, random_tokens
from zoo.attention import plugin_files
from zoo.kernels.score_mods import tiled
from zoo.model import Cache
from zoo.model.checking import soundness
from zoo.model.checking.subject import in_pieces
from zoo.model.decoding import reading, stepping
from zoo.model.measuring import timing
from zoo.model.measuring.cost import measure
from zoo.model.measuring.diagnostics import diagnose

ROUTED = {"block_size": 4, "top_k": 2}
OPTIONS = {"window": 5, "sink": True, "conv": 3}
DESIGNS = {
    **{f"{name}, all options": (name, OPTIONS) for name in ("gqa", "gta", "tpa", "mlra2")},
    "shared latents in a ring": ("eg_mla", OPTIONS | {"attention_args": {"layer_group": 2}}),
    "a window of one": ("mqa", {"window": 1, "rope": False}),
    "routed with a sink": ("mlra2", {"routing": ROUTED, "sink": True, "conv": 2}),
    "grouped options": ("gqa", {"attention_args": {"qk_norm": True, "rope_dim": 2, "bias": True}}),
    "hybrid": ("gqa", {"n_layers": 4, "layers": ["decayed", {"window": 6}, "mla", "moba"]}),
    "latents under two windows": (
        "eg_mla",
        {"attention_args": {"layer_group": 2}, "layers": [{"window": 3}, {"window": 7}]},
    ),
    "a ring that a full layer reads": ("first_values", {"layers": [{"window": 3}, {}]}),
    "a ring read in and out of order": ("gqa", {"window": 6, "layers": ["gqa", "first_values"]}),
    "forgetting": ("forgetting", {}),
    "forgetting in a window": ("forgetting", {"window": 6, "sink": True}),
    "forgetting, routed": ("forgetting", {"routing": ROUTED}),
    "distances in a window": ("alibi", {"window": 6}),
    "rebuilt keys in a ring": ("alibi_on_latents", {"window": 6}),
    "rebuilt keys, routed": ("alibi_on_latents", {"routing": ROUTED}),
    "conv_kv": ("conv_kv", {"window": 4}),
    "value_residual": ("value_residual", {"n_layers": 3, "layers": [{"window": 4}, {}, {}]}),
    "compressed": ("compressed", {"attention_args": {"size": 3}, "sink": True}),
    "two windows": ("local_and_global", {}),
    "learned router": ("mla", {"routing": ROUTED | {"router": "narrow_router"}}),
    "shifted": ("shifted", {}),
}
every_design = pytest.mark.parametrize("design", DESIGNS)
CLOSE = {"atol": 5e-5, "rtol": 1e-5}


@pytest.fixture(autouse=True)
def _plugins(monkeypatch):
    for file in (*(ROOT / "examples/one_file").glob("*.py"), ROOT / "tests/attention/designs.py"):
        plugin_files.load(file)
    monkeypatch.setattr(soundness, "require_for_decoding", lambda *_: None)  # these tests do it


def model_of(design, **more):
    name, settings = DESIGNS[design]
    return random_model(name, **settings | {"n_heads": 4} | more)


@every_design
def test_chunks_steps_and_padding_give_the_full_pass(design, monkeypatch):
    monkeypatch.setattr(reading, "tokens_at_once", lambda now: 4)
    model, tokens = model_of(design), random_tokens(3, 40)
    with torch.no_grad():
        alone = [model(row[None, start:]) for row, start in zip(tokens, (0, 2, 13), strict=True)]
    sizes = [1, 1, 2, 1, 9, *[1] * 8, 2, 11, *[1] * 5]
    torch.testing.assert_close(in_pieces(model, tokens[:1], sizes), alone[0], **CLOSE)
    together = in_pieces(model, tokens, sizes, padding=[0, 2, 13])
    for row, want in zip(together, alone, strict=True):
        torch.testing.assert_close(row[None, -want.size(1) :], want, **CLOSE)


@every_design
def test_packed_documents_recomputed_have_the_gradients_of_separate_ones(design):
    model, tokens, lengths = model_of(design), random_tokens(1, 38), [5, 14, 1, 18]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    weights = list(model.parameters())
    separate = sum(model(part, targets=part).total for part in tokens.split(lengths, dim=1))
    model.recompute = True
    packed = model(tokens, positions, tokens).total
    torch.testing.assert_close(packed, separate)
    got, want = (torch.autograd.grad(x, weights) for x in (packed, separate))
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-4)


@every_design
def test_a_replayed_step_equals_an_ordinary_one(design, monkeypatch):
    """A trace, like a CUDA graph, freezes all that the host decided while it was recorded."""
    alike = "layers" not in DESIGNS[design][1] and "shared" not in design
    model, prompts = model_of(design, **{"n_layers": 1} if alike else {}), [[1], [4, 5, 6]]
    want, traces = model.generate(prompts, 24, temperature=0), []

    def trace(step, example):
        step(example)
        traces.append(make_fx(step, _error_on_data_dependent_ops=False)(example))
        return traces[-1]

    steppers, start = [], stepping.Stepper.__init__
    monkeypatch.setitem(stepping._CAPTURE, "cpu", trace)
    monkeypatch.setattr(stepping.Stepper, "__init__", lambda *a: start(*a) or steppers.append(a[0]))
    assert model.generate(prompts, 24, temperature=0) == want
    assert len(traces) == 1
    assert steppers[0].replay is not None


@pytest.mark.gpu
@every_design
def test_a_cuda_graph_serves_every_design(design):
    model, tokens = model_of(design, kernel="auto").cuda(), random_tokens(2, 40).cuda()
    step = stepping.Stepper(model, Cache(model, 2, 40))
    with torch.no_grad():
        got = torch.stack([step(column) for column in tokens.T], dim=1)
        torch.testing.assert_close(got, model(tokens), atol=1e-4, rtol=1e-4)
    assert step.replay is not None


@every_design
def test_the_stated_cache_is_the_allocated_one_and_diagnostics_are_finite(design):
    model = model_of(design)
    found = diagnose(model, random_tokens(1, 30), (torch.arange(30) % 19)[None])
    assert {name.rstrip("+") for name in found} == {f"layer_{n}" for n in range(len(model.blocks))}
    assert (
        torch.tensor([x for each in found.values() for x in each.scalars.values()]).isfinite().all()
    )
    cost = measure(model.architecture, 100)
    assert Cache(model.bfloat16(), 3, 100).nbytes == 3 * cost.sequence_cache_bytes


@pytest.mark.parametrize("design", ["hybrid", "compressed", "learned router", "value_residual"])
def test_designs_compile_without_a_break(design):
    model, tokens = model_of(design), random_tokens(1, 9)
    positions = (torch.arange(9) % 7)[None]
    want = model(tokens, positions, tokens).total
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(tokens, positions, tokens).total, want)


@pytest.mark.interpreter
@pytest.mark.parametrize("design", ["gqa, all options", "compressed", "learned router"])
def test_triton_trains_and_decodes_them(design):
    model, tokens = model_of(design, n_layers=1, n_heads=1), random_tokens(1, 15)
    results = []
    for model.kernel in ("torch", "triton"):
        grads = torch.autograd.grad(model(tokens, targets=tokens).total, list(model.parameters()))
        results.append([in_pieces(model, tokens, [8, 1, 5, 1]), *grads])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("design", ["forgetting", "learned router", "gqa, all options"])
def test_training_memory_is_linear(design, monkeypatch):
    monkeypatch.setattr(tiled, "_SCORES_AT_ONCE", 2**18)  # or one tile would hold all the scores
    model = model_of(design, n_layers=1, n_heads=1)

    def memory(length):
        tokens = random_tokens(1, length)
        work = lambda: model(tokens, targets=tokens).total.backward()  # noqa: E731
        return timing.extra_memory(work, torch.device("cpu"))

    assert memory(4096) < min(2.5 * memory(2048), 4096**2 * 4)


def test_a_router_cannot_read_the_future_or_a_block_twice():
    model = random_model("gqa", n_layers=1, routing={"router": "by_token", "block_size": 4})
    tokens = random_tokens(1, 40)
    tokens[0, 0] = 3  # so it names blocks 3, 3, 1 and 102
    layer, ctx, x = model.blocks[0].attention, model.contexts(tokens)[0], torch.randn(1, 40, 40)
    reach = torch.autograd.functional.jacobian(lambda x: layer(x, ctx)[0][0, [9, 30]].sum(-1), x)
    read = [row[0].any(dim=-1).nonzero()[:, 0].tolist() for row in reach]
    assert read == [[4, 5, 6, 7, 8, 9], [4, 5, 6, 7, 12, 13, 14, 15, 28, 29, 30]]
    torch.testing.assert_close(in_pieces(model, tokens, [20, 1, 18, 1]), model(tokens), **CLOSE)


def test_caches_that_do_not_grow():
    for name, settings, nbytes in [
        ("gqa", {"window": 5}, 2 * 5 * (2 * 2 * 8) * 4),
        ("gqa", {"window": 5, "conv": 4}, 2 * (5 * (2 * 2 * 8) + 2 * 3 * 40) * 4),
        ("decayed", {}, 2 * 8 * 4 * 4 * 4),
    ]:
        model = random_model(name, **settings)
        assert Cache(model, 1, 50).nbytes == Cache(model, 1, 10**9).nbytes == nbytes
    # The first layer's values are blended in as they come, so its window still frees them.
    model = model_of("value_residual")
    assert Cache(model, 1, 100).nbytes == (4 + 100 + 100) * (2 * 8) * 4
