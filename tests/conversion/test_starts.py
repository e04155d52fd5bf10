"""The weights that a conversion starts from, and the fit that follows."""

import argparse
import inspect

import pytest
import torch

from tests.helpers import DSA, MSA, ROUTED, every_variant, random_model
from zoo import attention, register
from zoo.attention import Attention, linear, split_heads
from zoo.conversion import designs
from zoo.conversion.converting import convert
from zoo.conversion.settings import Conversion
from zoo.data.datamodule import TextData
from zoo.errors import ZooError

SIZE = {"d_model": 48, "n_heads": 4, "head_dim": 8, "vocab_size": 256}
TWO = {"attention_args": {"kv_heads": 2}}
YARN = {"factor": 4.0, "original_length": 16, "yarn": True}
# Not text, so that it also tries directions which the conversion's sample lacks.
TOKENS = torch.randint(256, (2, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(inspect.getsource(argparse))
    return TextData(str(file), seq_len=48, seed=0)


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch):
    monkeypatch.setattr("zoo.conversion.converting._SAMPLE_TOKENS", 512)


def original(name="gqa", **settings):
    return random_model(name, **SIZE | settings).eval()


def converted(old, data, changes, steps=0, **how):
    args = {"attention_args": None} if "attention" in changes else {}
    wanted = old.architecture.overridden(args).overridden(changes).resolved(48)
    design = designs.with_suited_options(old.architecture, wanted).resolved(48)
    how = Conversion(tokens=steps * 192, step_tokens=192, **how)
    return convert(old, design, data, how, torch.float32)


def divergence(old, new, data):
    tokens = next(iter(data.val_dataloader()[0]))["tokens"]
    p, q = (model(tokens).log_softmax(-1) for model in (old, new))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def mla(name="mla", **args):
    return {"attention": name, "attention_args": {"norm_latents": False} | args}


@pytest.mark.parametrize(
    ("name", "settings", "changes"),
    [
        ("gqa", TWO, {"attention": "mha"}),
        ("gqa", TWO | {"rope_scaling": YARN}, {"attention": "mha"}),
        ("mqa", {"attention_args": {"rope_dim": 4}}, {"attention": "gqa"} | TWO),
        ("mqa", {"attention_args": {"bias": True, "qk_norm": True}}, {"attention": "mha"}),
        ("mqa", {}, mla(kv_rank=8, rope_dim=8)),
        ("mqa", {}, mla(kv_rank=8, rope_dim=16)),
        ("mqa", {"rope_scaling": YARN}, mla(kv_rank=8, rope_dim=8, scale_latents=True)),
        ("mqa", {"attention_args": {"rope_dim": 4}}, mla(kv_rank=12, rope_dim=4)),
        ("gqa", TWO | {"rope": False}, mla(kv_rank=32)),
        ("gqa", TWO | {"rope": False}, mla("gla2", kv_rank=32)),
        ("mqa", {}, mla("gla4", kv_rank=32, rope_dim=8)),
        ("gqa", TWO, {"output_gate": True}),
        ("gqa", TWO, {"sink": True}),
        ("gqa", TWO, {"conv": 3}),
        ("gqa", TWO, {"window": 48}),
        ("mla", {}, {"conv": 2, "sink": True, "output_gate": True}),
    ],
)
def test_a_design_that_can_say_the_same_keeps_the_logits(data, name, settings, changes):
    old = original(name, **settings)
    new = converted(old, data, changes).model
    assert new.architecture != old.architecture
    torch.testing.assert_close(new(TOKENS), old(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [mla(kv_rank=16, rope_dim=8), {"attention": "mqa"}])
def test_key_heads_that_differ_by_a_turn_and_a_size_merge_exactly(data, changes):
    """Averaging such heads, or mixing them by real numbers, would lose them."""
    old, generator = original(**TWO), torch.Generator().manual_seed(1)
    for block in old.blocks:
        k, v = block.attention.k.weight.data, block.attention.v.weight.data
        turned = torch.complex(k[:4], k[4:8]) * torch.randn(
            4, 1, dtype=torch.cfloat, generator=generator
        )
        k[8:] = torch.cat([turned.real, turned.imag])
        v[8:] = torch.randn(8, 8, generator=generator) / 3 @ v[:8]
    new = converted(old, data, changes).model
    torch.testing.assert_close(new(TOKENS), old(TOKENS), atol=1e-4, rtol=0)


@every_variant
def test_every_variant_converts_and_the_fit_brings_it_nearer(data, name):
    old = original(**TWO) if name in ("mha", "moba") else original("mha")
    changes = {"attention": name} | ({"routing": ROUTED} if name == "moba" else {})
    before = {key: weight.clone() for key, weight in old.state_dict().items()}
    started, fitted = (converted(old, data, changes, n).model for n in (0, 30))
    if name == "mha":  # an exact start is not spoilt
        torch.testing.assert_close(fitted(TOKENS), old(TOKENS), atol=1e-4, rtol=0)
    else:
        assert divergence(old, fitted, data) < divergence(old, started, data)
    assert fitted.architecture.attention == name
    torch.testing.assert_close(old.state_dict(), before, atol=0, rtol=0)
    assert fitted.blocks[0].ffn.up.weight.data_ptr() == old.blocks[0].ffn.up.weight.data_ptr()


@pytest.mark.parametrize("name", ["mqa", "mla", "gla2", "mlra2", "mlra4", "gta", "mfa", "eg_mla"])
def test_a_closed_form_beats_copying_what_fits(data, monkeypatch, name):
    old, changes = original(**TWO), {"attention": name}
    if name in ("mla", "gla2", "mlra2", "mlra4", "eg_mla"):
        changes["attention_args"] = {"kv_rank": 32, "q_rank": 40}
    with_hook = divergence(old, converted(old, data, changes).model, data)
    monkeypatch.setattr(attention.variant(name), "start_from", Attention.start_from)
    assert with_hook < 0.8 * divergence(old, converted(old, data, changes).model, data)


def test_a_plugin_starts_by_its_own_hook(data):
    class Renamed(Attention):
        def __init__(self, site, groups=1):
            super().__init__(site, qk_dim=site.head_dim, v_dim=site.head_dim)
            self.sizes = [n * site.head_dim for n in (site.n_heads, groups, groups)]
            self.joined, self.groups = linear(site.d_model, sum(self.sizes)), groups

        def project(self, x, ctx):
            q, k, v = (split_heads(y, 8) for y in self.joined(x).split(self.sizes, -1))
            return ctx.rope(q), {"k": ctx.rope(k), "v": v}

        @classmethod
        def defaults_from(cls, original):
            return {"groups": original.kv_heads}

        def start_from(self, original):
            heads = original.regroup(self.groups, 8, 8)
            self.joined.weight.copy_(
                torch.cat([heads.q / self.scale, heads.k, heads.v]).flatten(0, 1)
            )
            self.output.weight.copy_(heads.joined_output)

    register("renamed", Renamed)
    old = original(**TWO)
    new = converted(old, data, {"attention": "renamed"}).model
    torch.testing.assert_close(new(TOKENS), old(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("routing", [DSA, MSA | {"block_size": 2, "top_k": 4}], ids=["dsa", "msa"])
def test_an_indexer_learns_to_choose_what_the_attention_wants(data, routing):
    old = original("mqa", n_layers=1, n_heads=2)
    old.blocks[0].attention.q.weight.data *= 4  # so that a few tokens matter, as after training
    random, fitted = (converted(old, data, {"routing": routing}, n).model for n in (0, 40))
    fitted.load_state_dict(old.state_dict(), strict=False)  # so that only the indexer can gain
    assert divergence(old, fitted, data) < 0.8 * divergence(old, random, data)
    assert not fitted.architecture.routing.warmup


def test_a_sink_starts_with_the_weight_of_what_its_window_drops(data):
    """With scores of zero and values that the text does not predict, the rest averages out."""
    old = original(n_layers=1, **TWO)
    layer, tokens = old.blocks[0].attention, next(iter(data.val_dataloader()[0]))["tokens"]
    mean = old.blocks[0].attention_norm(old.embedding(tokens)).mean(dim=(0, 1)).detach()
    layer.q.weight.data.zero_()
    layer.v.weight.data -= (layer.v.weight.data @ mean).outer(mean) / mean.square().sum()
    plain, sunk = (converted(old, data, {"window": 6, "sink": s}).model for s in (False, True))
    assert divergence(old, sunk, data) < divergence(old, plain, data)
    dropped = torch.arange(1, 43).median().log()  # by the 42 queries that lose any
    assert any(torch.allclose(sunk.blocks[0].attention.sink, dropped - less) for less in range(3))


@pytest.mark.parametrize(
    "changes", [{"attention": "gdn"}, {"window": 2}, {"routing": ROUTED}, {"attention": "mqa"}]
)
def test_a_hybrid_keeps_the_layer_that_matters(data, changes):
    old = original(n_layers=3, **TWO)
    for number in 0, 2:
        old.blocks[number].attention.output.weight.data *= 0.001
    new, harm = converted(old, data, changes, keep_layers=1)
    assert designs.changed_layers(old.architecture, new.architecture) == [0, 2]
    assert harm[1] > 100 * max(harm[0], harm[2])
    assert divergence(old, new, data) < harm[1] / 100


def test_layers_that_share_a_state_convert_but_not_one_by_one(data):
    old, shared = original(**TWO), {"attention": "eg_mla", "attention_args": {"layer_group": 2}}
    started, fitted = (converted(old, data, shared, n).model for n in (0, 12))
    assert divergence(old, fitted, data) < divergence(old, started, data)
    with pytest.raises(ZooError, match="share their states"):
        converted(old, data, shared, keep_layers=1)


@pytest.mark.parametrize("together", [0, 1])
def test_each_stage_of_the_fit_helps_and_is_undone_if_it_harms(data, together):
    old, changes = original(**TWO), {"attention": "mqa"}
    started = converted(old, data, changes).model
    fitted = converted(old, data, changes, 30, together=together).model
    assert divergence(old, fitted, data) < 0.95 * divergence(old, started, data)
    wild = converted(old, data, changes, 3, together=together, rate=300).model
    torch.testing.assert_close(wild.state_dict(), started.state_dict(), atol=0, rtol=0)


def test_a_fit_that_diverges_gives_no_model(data):
    with pytest.raises(ZooError, match="diverged"):
        converted(original(**TWO), data, {"attention": "mqa"}, 3, rate=1e30)
