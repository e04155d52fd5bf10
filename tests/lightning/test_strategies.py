import os
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import ROOT, python
from tests.lightning.stock import assert_same_weights, data, fitted, module, trainer
from tests.lightning.traffic import in_bf16
from tests.training.test_distributed import free_port, torchrun

pytestmark = pytest.mark.filterwarnings("ignore")

WITH_TESTS = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}


def test_two_ranks_train_resume_and_score_as_one_does_even_under_nccl(lab):
    launch = torchrun("--nproc-per-node=2", f"--master-port={free_port()}")
    script, path = Path(__file__).with_name("on_two_ranks.py"), WITH_TESTS
    printed = python(*launch, script, env=os.environ | path, timeout=400).stdout
    one = fitted(module({"name": "muon"}), max_steps=4, gradient_clip_val=1)
    wanted = trainer().validate(one, data())[0]["val/loss"]
    for losses in torch.load("scores.pt").values():
        assert losses == [pytest.approx(wanted, abs=2e-5)] * len(losses)
        assert len(set(losses)) == 1
    for name in ("ddp", "fsdp2", "whole"):
        assert_same_weights(one, zoo.load(f"{name}/step=4.ckpt"), 1e-4)
        halfway = zoo.LanguageModel.load_from_checkpoint(f"{name}/step=2.ckpt")
        fitted(halfway, ckpt_path=f"{name}/step=2.ckpt", max_steps=4, gradient_clip_val=1)
        assert_same_weights(one, halfway, 1e-4)
    with pytest.raises(zoo.ZooError, match="save_distributed_checkpoint=False"):
        zoo.load("apart/step=4.ckpt")
    loss = lab.record("sharded")["results"]["val/loss"]
    assert f"{loss:.6f}" in printed
    assert "test/loss" in printed
    assert lab.record("narrow")["results"]["val/loss"] == pytest.approx(loss, abs=0.1)
    _, alone = in_bf16(1)
    for first, second in torch.load("bf16.pt"):
        assert first == pytest.approx(alone[0], rel=2e-6)  # sharding has rounded nothing more
        assert second == pytest.approx(alone[1], rel=1e-3)  # a weight may round the other way


FROM_PYTHON = """
import zoo
from tests.lightning.stock import *

two = fitted(module(routing={"block_size": 4}), max_steps=4, devices=2, strategy="ddp_notebook")
assert_same_weights(two, fitted(module(routing={"block_size": 4}), max_steps=4), 1e-4)
assert two.model.tokenizer.name == "bytes" and two.model.routed

two, one = (zoo.fit("small.yaml", {"trainer.devices": n}) for n in (2, 1))
assert (two.record()["devices"], two.record()["status"], one.version) == (2, "finished", 1)
assert abs(two.results["val/loss"] - one.results["val/loss"]) < 1e-4
"""


def test_ranks_started_from_python_bring_their_results_back():
    python("-c", FROM_PYTHON, env=os.environ | WITH_TESTS, timeout=200)
