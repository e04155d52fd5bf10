"""The options and the examples against their equations, and `model.layers`."""

import math

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import ROOT, random_model, random_tokens
from zoo import Architecture, ZooError
from zoo.attention import plugin_files
from zoo.model import parallel
from zoo.model.measuring.cost import cache_per_device, measure
from zoo.model.measuring.diagnostics import diagnose

T, H, h = 14, 8, 8
AGE = torch.arange(T)[:, None] - torch.arange(T)


@pytest.fixture(autouse=True)
def _plugins():
    for file in (*(ROOT / "examples/one_file").glob("*.py"), ROOT / "tests/attention/designs.py"):
        plugin_files.load(file)


def first_layer(name, **settings):
    """The layer, an input of `[T, d]`, and its output."""
    model, x = random_model(name, **settings), torch.randn(T, 40)
    layer = model.blocks[0].attention
    return layer, x, layer(x[None], model.contexts(random_tokens(1, T))[0])[0][0]


def heads(x):
    x = x.view(len(x), -1, h).transpose(0, 1)
    return x.repeat_interleave(H // len(x), dim=0)


def turned(x, width):
    angle = torch.arange(T)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    z = torch.complex(x[..., : width // 2], x[..., width // 2 : width]) * (1j * angle).exp()
    return torch.cat([z.real, z.imag, x[..., width:]], dim=-1)


def output(layer, weights, v):
    return layer.output((weights @ v).transpose(0, 1).flatten(1))


def test_window_sink_norms_biases_and_partial_rope():
    args = {"qk_norm": True, "rope_dim": 4, "bias": True}
    layer, x, got = first_layer("gqa", window=5, sink=True, attention_args=args)
    q, k = (
        turned(F.rms_norm(heads(F.linear(x, w.weight, w.bias)), [h], norm.weight, 1e-6), 4)
        for w, norm in ((layer.q, layer.q_norm), (layer.k, layer.k_norm))
    )
    raised = (q @ k.mT / math.sqrt(h)).exp() * ((AGE >= 0) & (AGE < 5))
    weights = raised / (layer.sink.exp()[:, None, None] + raised.sum(-1, keepdim=True))
    torch.testing.assert_close(got, output(layer, weights, heads(layer.v(x))))


def test_forgetting_attention():
    layer, x, got = first_layer("forgetting")
    log_f = F.logsigmoid(layer.forget(x))
    decay = torch.stack([log_f[s + 1 : t + 1].sum(0) for t in range(T) for s in range(T)])
    scores = heads(layer.q(x)) @ heads(layer.k(x)).mT / math.sqrt(h) + decay.T.view(H, T, T)
    weights = scores.where(AGE >= 0, -torch.inf).softmax(-1)
    torch.testing.assert_close(got, output(layer, weights, heads(layer.v(x))))


def test_pooled_entries_share_a_softmax_with_the_window():
    layer, x, got = first_layer("compressed", attention_args={"size": 3}, window=2, rope=False)
    k, v = (torch.cat([t, t[:12].view(4, 3, h).mean(1)]) for t in (layer.k(x), layer.v(x)))
    complete = torch.arange(4) < (torch.arange(T)[:, None] + 1) // 3
    seen = torch.cat([(AGE >= 0) & (AGE < 2), complete], dim=1)
    weights = (heads(layer.q(x)) @ k.T / math.sqrt(h)).where(seen, -torch.inf).softmax(-1)
    torch.testing.assert_close(got, output(layer, weights, v))


def test_conv_is_a_residual_depthwise_convolution_of_both_normed_inputs():
    model, tokens = random_model("gqa", n_layers=1, conv=4), random_tokens(1, T)
    block, ctx, x = model.blocks[0], model.contexts(tokens)[0], model.embedding(tokens)

    def convolved(conv, z):
        filters = torch.stack(list(conv.taps)[::-1], dim=1)[:, None]
        return z + F.conv1d(F.pad(z.mT, (3, 0)), filters, groups=40).mT

    x = x + block.attention(convolved(block.attention_conv, block.attention_norm(x)), ctx)[0]
    x = x + block.ffn(convolved(block.ffn_conv, block.ffn_norm(x)))
    torch.testing.assert_close(model(tokens), model.logits(model.norm(x)))


def test_options_leave_the_other_weights_as_they_were():
    sizes = {"d_model": 64, "n_layers": 1, "ffn_dim": 32}
    plain = zoo.Transformer(Architecture(**sizes)).state_dict()
    more = zoo.Transformer(Architecture(**sizes, conv=4, sink=True)).state_dict()
    assert all(torch.equal(more[name], weight) for name, weight in plain.items())
    taps = torch.stack([weight for name, weight in more.items() if ".taps." in name])
    assert taps.shape == (8, 64)
    assert 0.49 < taps.abs().max() <= 0.5


def test_entries_override_the_settings_above_and_repeat():
    entries = ["mla", {"window": None, "attention_args": {"bias": True}}, {"rope_base": 5.0}]
    args = {"kv_heads": 4}
    design = Architecture("gqa", args, n_layers=5, window=9, layers=entries).resolved()
    assert [(x.attention, x.attention_args, x.site.window) for x in design.all_layers()] == [
        ("mla", {}, 9),
        ("gqa", {"kv_heads": 4, "bias": True}, None),
        ("gqa", args, 9),
        ("mla", {}, 9),
        ("gqa", {"kv_heads": 4, "bias": True}, None),
    ]
    assert design.label == (
        "(mla, window 9) + (gqa, kv_heads=4, bias=True) + "
        "(gqa, kv_heads=4, window 9, rope_base=5.0)"
    )
    assert Architecture.from_dict(design.to_dict()) == design


def test_routing_goes_with_its_variant():
    for top in ("moba", "mha"):
        design = Architecture(top, layers=["moba", "moba", "mha"]).resolved(seq_len=512)
        assert [x.blocks and x.blocks.block_size for x in design.all_layers()] == [32, 32, None, 32]
        assert design.label == "2 × (moba, top-3 of 32-blocks) + (mha)"
        assert not design.overridden({"routing": None}).routed
    design = Architecture(routing={"top_k": 2}, layers=["mla", {"routing": None, "window": 4}])
    assert [bool(layer.routing) for layer in design.all_layers()] == [True, False] * 2


def test_overrides_reach_the_entries_that_have_the_setting():
    design = Architecture(layers=["moba", {"window": 16}, {}]).resolved(seq_len=512)
    assert design.overridden({"routing": {"block_size": 4}, "window": 2}).label == (
        "(moba, top-3 of 4-blocks) + (mha, window 2) + (mha)"
    )
    assert design.overridden({"routing": None, "window": None}).label == "(moba) + 2 × (mha)"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 8, "routing": {}}, "both a window and routing"),
        ({"window": 8, "layers": ["gqa", "moba"]}, r"layers\[1\]: .*both a window and routing"),
        ({"window": 0}, "window must be above 0"),
        ({"conv": True}, "conv must be a whole number"),
        ({"layers": [{"sink": "yes"}]}, "sink must be true or false"),
        ({"layers": [{"windw": 8}]}, "Did you mean 'window'"),
        ({"layers": [{"d_model": 8}]}, "cannot set d_model"),
        ({"layers": [{"routing": {"full_after": 0.5}}]}, "for the whole model"),
        ({"layers": ["gqa"] * 5}, "5 entries, and n_layers is 2"),
        ({"layers": "gqa"}, "must be a list"),
        ({"layers": ["mla"], "attention_args": {"kv_heads": 2}}, "which no entry"),
        ({"layers": [7]}, "not 7"),
        ({"layers": ["gqaa"]}, "Did you mean 'gqa'"),
        ({"layers": ["decayed", "gqa"], "window": 8}, "window would have no effect.*window: null"),
        ({"layers": ["decayed"], "sink": True}, "sink would have no effect"),
        ({"layers": ["decayed"], "routing": {}}, "routing would have no effect"),
        ({"layers": ["compressed"], "routing": {}}, "both a window and routing"),
        ({"routing": {"router": "mobb"}}, "Did you mean 'moba'"),
        ({"attention_args": {"rope_dim": 3}}, "rope_dim must be even"),
        ({"attention_args": {"window": 3}}, "Set model.window instead"),
    ],
)
def test_what_cannot_take_effect_is_refused_at_construction(settings, message):
    with pytest.raises(ZooError, match=message):
        random_model("gqa", **settings)


BASE = {"d_model": 256, "n_layers": 4, "n_heads": 8}


def test_parameters_are_matched_over_each_layers_own_design():
    target = measure(Architecture("mha", **BASE)).parameters
    for settings in (
        {"layers": ["mqa", "mqa", "mqa", {"attention": "mla", "output_gate": True}]},
        {"conv": 16, "routing": {"router": "narrow_router", "router_args": {"width": 32}}},
    ):
        assert abs(measure(Architecture(**BASE, **settings)).parameters - target) <= 4 * 3 * 256 * 4


def test_costs_follow_what_is_read_and_kept():
    def cost(name="gqa", **settings):
        return measure(Architecture(name, **BASE, ffn_dim=8, **settings), 1000)

    full, windowed, mixed = cost(), cost(window=100), cost(layers=[{"window": 100}, {}])
    read = (100 * 101 / 2 + 900 * 100) / 1000
    saved = 4 * 6 * 8 * (32 + 32) * (500.5 - read)
    assert full.flops_per_token - windowed.flops_per_token == pytest.approx(saved)
    assert full.flops_per_token - mixed.flops_per_token == pytest.approx(saved / 2)
    assert windowed.attended_share == pytest.approx(read / 500.5)
    assert windowed.sequence_cache_bytes * 10 == full.sequence_cache_bytes == 4 * 1000 * 128 * 2
    gate = 4 * 6 * 256 * 8
    assert cost("forgetting").flops_per_token - full.flops_per_token == pytest.approx(gate)

    entries = sum((n + 1) // 50 for n in range(1000)) / 1000
    pooled = cost("compressed", attention_args={"size": 50})
    assert pooled.attended_share == pytest.approx((read + entries) / 500.5)
    on_top = pooled.flops_per_token - cost("mqa", window=100).flops_per_token
    assert on_top == pytest.approx(4 * 6 * 8 * 64 * entries)

    recurrent = cost("decayed")
    matrices = recurrent.attention_parameters - 4 * 4 + 4 * 3 * 256 * 8 + 256 * 256
    assert recurrent.flops_per_token == pytest.approx(6 * matrices + 4 * 6 * 8 * 4 * 4)
    assert recurrent.attended_share == 0
    learned, moba = (cost(routing={"router": name}) for name in ("narrow_router", "moba"))
    assert learned.attended_share == moba.attended_share


def test_a_hybrid_is_sharded_layer_by_layer():
    entries = [{"window": 5, "attention_args": {"bias": True, "qk_norm": True}}, "mlra4"]
    model = random_model("gqa", sink=True, layers=entries)
    assert zoo.testing.run("shards", model.architecture, length=75).status == "passed"
    assert cache_per_device(model.architecture, 2, 10) == 2 * h * 5 // 10 + 2.5 * h
    with pytest.raises(ZooError, match="NarrowRouter cannot be split"):
        parallel.shard(random_model("gqa", routing={"router": "narrow_router"}), 0, 2)


def test_diagnostics_see_the_window_the_sink_and_the_score_mod():
    model = random_model("alibi", n_layers=1, n_heads=1, window=2, sink=True)
    model.blocks[0].attention.q.weight.data.zero_()
    model.blocks[0].attention.sink.data.zero_()
    found = diagnose(model, random_tokens(1, 3), None)["layer_0"].scalars
    one, two = math.exp(-0.5), math.exp(-1)
    assert found["sink_mass"] == pytest.approx(1 / (2 + one))
    assert found["captured_mass"] == pytest.approx((1 + (1 + one) / (1 + one + two)) / 2)


def test_an_auxiliary_loss_trains_the_router_alone_and_is_no_part_of_the_score():
    model = random_model("gqa", routing={"router": "narrow_router", "block_size": 4})
    tokens = random_tokens(2, 30)
    loss = model(tokens, targets=tokens)
    plain = F.cross_entropy(model(tokens).mT, tokens, reduction="none")
    torch.testing.assert_close(loss.each, plain)
    torch.testing.assert_close(loss.total, plain.sum() + 60 * loss.auxiliary["ranking"])
    names, weights = zip(*model.named_parameters(), strict=True)
    both, alone = (
        torch.autograd.grad(x, weights, allow_unused=True) for x in (loss.total, plain.sum())
    )
    for name, got, want in zip(names, both, alone, strict=True):
        if ".router." in name:
            assert got.any()
            assert want is None
        else:
            torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
