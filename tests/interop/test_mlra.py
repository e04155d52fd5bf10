import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import zoo
from tests.helpers import ROOT

MODELS = ROOT / "tests/reference/models"


@pytest.mark.parametrize(
    "kernel", ["reference", "torch", pytest.param("triton", marks=pytest.mark.interpreter)]
)
@pytest.mark.parametrize("folder", sorted(MODELS.iterdir()), ids=lambda folder: folder.name)
def test_the_authors_numbers_are_reproduced(folder, kernel):
    model, want = zoo.load(folder, kernel=kernel), load_file(folder / "expected.safetensors")
    assert model.architecture.attention == folder.name.removesuffix("_gated").replace("_", "")
    assert not model.training
    rows = 1 if kernel == "triton" else 2  # the interpreter is slow, and has its own gradient tests
    tokens, targets = want["tokens"][:rows, :-1], want["tokens"][:rows, 1:]
    logits = model(tokens)
    torch.testing.assert_close(logits, want["logits"][:rows], atol=1e-4, rtol=0)
    if rows == 2:
        fused = model(tokens, targets=targets)[0] / targets.numel()
        for loss in (F.cross_entropy(logits.flatten(0, 1), targets.flatten()), fused):
            torch.testing.assert_close(loss, want["loss"], atol=1e-4, rtol=0)
            (grad,) = torch.autograd.grad(loss, model.embedding.weight)
            torch.testing.assert_close(grad, want["embedding_grad"], atol=1e-4, rtol=0)


def test_the_inference_is_reported_and_can_be_overridden(caplog):
    scaled = zoo.load(MODELS / "mlra_4")
    assert "Read as mlra4" in caplog.text
    assert "scale_latents" in caplog.text
    plain = zoo.load(MODELS / "mlra_4", attention_args={"scale_latents": False})
    tokens = torch.arange(9)[None]
    assert not torch.allclose(scaled(tokens), plain(tokens), atol=1e-3)


def test_a_tensor_that_we_cannot_place_is_refused(tmp_path):
    shutil.copytree(MODELS / "gqa", tmp_path, dirs_exist_ok=True)
    weights = torch.load(tmp_path / "pytorch_model.bin")
    torch.save(
        weights | {"transformer.h.1.attn.c_q.bias": torch.ones(64)}, tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(zoo.ZooError, match=r"attention\.q\.bias"):
        zoo.load(tmp_path)


def test_other_models_are_refused_by_type(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(zoo.ZooError, match="'bert'"):
        zoo.load(tmp_path)
