"""Stock Trainers in each process of a torchrun launch. It writes what the test then checks."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loops import utilities
from lightning.pytorch.strategies import ModelParallelStrategy

import zoo
from tests.lightning import traffic
from tests.lightning.stock import data, module, trainer
from zoo.cli import main
from zoo.training.machine import leave_group_at_exit

leave_group_at_exit()
# The one place where Lightning computes differently under NCCL.
utilities.dist = SimpleNamespace(get_backend=lambda: "nccl")
modes = []
note_mode = LambdaCallback(
    on_validation_start=lambda *_: modes.append(torch.is_inference_mode_enabled())
)
STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp2": zoo.FSDP2,
    "whole": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
    "apart": lambda: ModelParallelStrategy(2, 1),
}
scores = {}
for name, strategy in STRATEGIES.items():
    options = {"devices": 2, "max_steps": 4, "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    keep = ModelCheckpoint(name, "{step}", every_n_train_steps=2, save_top_k=-1)
    model, text = module({"name": "muon"}), data(batch_size=6)
    first = trainer(strategy=strategy(), callbacks=[keep, note_mode], **options)
    first.validate(model, text)
    first.fit(model, text)
    again, resumed = trainer(strategy=strategy(), **options), module({"name": "muon"})
    again.fit(resumed, text, ckpt_path=f"{name}/step=2.ckpt")
    fresh = trainer(strategy=strategy(), devices=2)
    scores[name] = [
        first.validate(model, text)[0]["val/loss"],
        again.validate(resumed, text)[0]["val/loss"],
        fresh.test(module(), text, ckpt_path=f"{name}/step=4.ckpt")[0]["test/loss"],
    ]
assert modes.count(True) == 2 * len(STRATEGIES)

loaded = zoo.LanguageModel.load_from_checkpoint("ddp/step=4.ckpt")
scores["loaded"] = [
    trainer(strategy=zoo.FSDP2(), devices=2).validate(loaded, data())[0]["val/loss"]
]
with pytest.raises(zoo.ZooError, match="no tensor parallelism"):
    trainer(strategy=ModelParallelStrategy(), devices=2, max_steps=1).fit(module(), data())

sharded = "--config=small.yaml", "--trainer.devices=2", "--trainer.strategy=fsdp2"
main(["fit", *sharded, "--name=sharded"])
main(["fit", *sharded, "--name=narrow", "--trainer.precision=bf16-true"])
for command in ("validate", "test"):
    main([command, "--ckpt_path=checkpoints/sharded/version_0"])
curves = traffic.check_fsdp2()
traffic.check_muon_and_buckets()
if first.is_global_zero:
    torch.save(curves, "bf16.pt")
    scores["alone"] = [
        trainer(devices=1).validate(module(), data(), "ddp/step=4.ckpt")[0]["val/loss"]
    ]
    torch.save(scores, "scores.pt")
