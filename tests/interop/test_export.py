import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import zoo
from tests.helpers import every_design, random_model, random_tokens
from tests.interop.llamas import BOS, EOS, EOT, edit_config, edit_weights
from zoo import interop
from zoo.interop import exported, folders
from zoo.storage.saved import Saved

FORMAT_1 = Path(__file__).with_name("format_1")


@every_design
def test_every_variant_comes_back_exactly(name, routing, tmp_path):
    model = random_model(name, routing=routing, tie_embeddings=False)
    exported.write(Saved(model.architecture, model.state_dict().items, lambda: None), tmp_path)
    loaded, tokens = zoo.load(tmp_path), random_tokens(2, 17)
    assert (loaded.architecture, loaded.tokenizer) == (model.architecture, None)
    assert torch.equal(loaded(tokens), model(tokens))


def test_a_run_is_exported_with_its_tokenizer_and_its_last_routing(lab):
    hybrid = "--model.routing.top_k=2", "--model.routing.full_after=0.5"
    lab.fit("run", "--data.tokenizer=bpe:300", "--trainer.max_steps=2", *hybrid)
    lab.zoo("export", lab.checkpoint("run"), "shared/run")
    run, loaded, tokens = (
        zoo.load(lab.checkpoint("run")),
        zoo.load("shared/run"),
        random_tokens(1, 64),
    )
    assert torch.equal(loaded(tokens), run(tokens))
    assert (loaded.routed, interop.read("shared/run").seq_len) == (False, 64)
    assert loaded.tokenizer.encode("self.parser") == run.tokenizer.encode("self.parser")
    assert len({file.stat().st_mode for file in Path("shared/run").iterdir()}) == 1


def test_an_export_loads_from_the_hub_with_its_special_ids(lab, llama, hub):
    lab.zoo("export", llama, "hub", "--dtype", "bf16")
    assert {w.dtype for w in load_file("hub/model.safetensors").values()} == {torch.bfloat16}
    assert str(llama) not in Path("hub/config.json").read_text()
    loaded = zoo.load("owner/name")
    assert torch.equal(loaded.head_weight, zoo.load(llama).head_weight.bfloat16().float())
    assert (loaded.tokenizer.bos_id, loaded.tokenizer.stop_ids) == (BOS, [EOS, EOT])


@pytest.mark.parametrize("format", interop.FORMATS)
def test_nothing_is_overwritten_or_half_written(lab, llama, monkeypatch, format):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    export = "export", f"--format={format}"
    before = set(lab.folder.rglob("*"))
    assert "already exists" in lab.error(*export, llama, llama)
    assert "already exists" in lab.error(*export, llama, "text.txt")
    with monkeypatch.context() as patch:
        patch.setattr(folders, "save_file", full_disk)
        assert "No space left" in lab.error(*export, llama, "out")
    edit_weights(llama, lambda weights: weights | {"lm_head.weight": torch.ones(3, 3)})
    assert "head.weight" in lab.error(*export, llama, "out")
    assert set(lab.folder.rglob("*")) == before


def test_format_1_still_loads():
    model, want = zoo.load(FORMAT_1), json.loads((FORMAT_1 / "expected.json").read_text())
    tokens = torch.tensor([model.tokenizer.encode_prompt(want["text"])])
    losses = model(tokens[:, :-1], targets=tokens[:, 1:]).each
    assert losses[0].tolist() == pytest.approx(want["losses"], abs=1e-4)
    assert model.tokenizer.stop_ids == [EOS, EOT]


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, format=2)
    with pytest.raises(zoo.ZooError, match=r"format 2.*Upgrade"):
        zoo.load(tmp_path)
