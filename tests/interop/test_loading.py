import pytest
import torch

import zoo
from tests.helpers import random_model, random_tokens
from tests.interop.llamas import write_llama
from zoo import interop
from zoo.interop import exported
from zoo.model import Architecture, Transformer
from zoo.storage.saved import Saved

PLUGIN = """
import torch
from zoo.attention.grouped import MHA

class Table(MHA):
    def __init__(self, site):
        super().__init__(site)
        self.tables = [torch.linspace(1, 2, site.d_model)]
        self.k.weight = self.v.weight

    def project(self, x, ctx):
        return super().project(x * self.tables[0], ctx)

class Sketch(MHA):
    def __init__(self, site):
        super().__init__(site)
        self.register_buffer("sketch", torch.randn(site.d_model), persistent=False)

    def project(self, x, ctx):
        return super().project(x * self.sketch, ctx)
"""


def save(model, folder, **fields):
    saved = Saved(model.architecture, model.state_dict().items, lambda: None, **fields)
    exported.write(saved, folder)
    return folder


@pytest.mark.parametrize("name", ["table", "sketch"])
def test_a_plugin_keeps_its_tied_weights_and_unsaved_tensors(install, tmp_path, name):
    install("unsaved", PLUGIN, table="Table", sketch="Sketch")
    model = Transformer(Architecture(name, d_model=32, n_layers=1, zero_init=False), seed=7)
    loaded, tokens = zoo.load(save(model, tmp_path / "out", seed=7)), random_tokens(1, 9)
    assert torch.equal(loaded(tokens), model(tokens))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


def test_loading_draws_no_weights(llama):
    with torch.profiler.profile() as profile:
        model = zoo.load(llama, dtype=torch.bfloat16)
    operators = {event.name for event in profile.events()}
    assert "aten::copy_" in operators
    assert not operators & {"aten::normal_", "aten::uniform_"}
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_the_hub_is_asked_for_weights_only_when_they_are_read(tmp_path, hub):
    theirs = write_llama(tmp_path / "hub/small/v1", shard="40KB")
    saved = interop.read("owner/models/small/v1")
    assert saved.tokenizer().encode("ab") == [0, 1]
    assert all(name.endswith(".json") for name in hub)
    assert torch.equal(dict(saved.weights())["head.weight"], theirs.lm_head.weight)
    assert sum(name.endswith(".safetensors") for name in hub) > 1


def test_routing_overrides_merge_and_turn_off(tmp_path):
    model = random_model("moba", routing={"block_size": 4, "top_k": 1})
    folder, tokens = save(model, tmp_path / "out"), random_tokens(1, 300)
    policy = zoo.load(folder, routing={"top_k": 2}).architecture.routing
    assert (policy.block_size, policy.top_k) == (4, 2)
    torch.testing.assert_close(zoo.load(folder, routing=None)(tokens), random_model("mha")(tokens))
    with pytest.raises(zoo.ZooError, match="topk"):
        zoo.load(folder, routing={"topk": 2})


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", None, "neither a last.ckpt nor a config.json"),
        ("config.json", "{", "is not JSON"),
        ("config.json", "[]", "settings by name"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "cut short", "truncated or damaged"),
        ("tokenizer.json", "{}", "is not a tokenizer.json"),
    ],
)
def test_damaged_folders(llama, file, contents, message):
    (llama / file).unlink() if contents is None else (llama / file).write_text(contents)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(llama)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, hub):
    with pytest.raises(zoo.ZooError, match="not a file, a folder or a name on the hub"):
        zoo.load(tmp_path / "absent")
