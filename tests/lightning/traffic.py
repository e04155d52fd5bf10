"""What two ranks send each other. `on_two_ranks.py` runs these checks in each of them."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from tests.lightning.stock import Points, data, fitted, module
from zoo.cli import main
from zoo.lightning.budget import Budget, Plan
from zoo.model import muon

# The delta rule has weights that autocast leaves in float32.
DESIGN = {"layers": ["gdn", "mla"], "n_layers": 2, "ffn_dim": 32, "zero_init": False}


class Counted(TorchDispatchMode):
    """The numbers in the whole tensors that FSDP2 gathers and reduces, by dtype."""

    def __init__(self):
        super().__init__()
        self.numbers = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        for kind, whole in (("allgather", 0), ("reduce_scatter", 1)):
            if func.namespace == "c10d" and kind in func.name():
                self.numbers[kind, args[whole].dtype] += args[whole].numel()
        return func(*args, **kwargs or {})


class LastStep(Callback):
    def on_train_batch_start(self, trainer, *_):
        self.counted = Counted().__enter__()

    def on_train_batch_end(self, trainer, *_):
        self.counted.__exit__(None, None, None)


def in_bf16(micro_batch_size, **options):
    points = Points()
    text = data(batch_size=6, micro_batch_size=micro_batch_size)
    options |= {"precision": "bf16-mixed", "max_steps": 2, "log_every_n_steps": 1, "logger": points}
    model = fitted(module(**DESIGN), text, limit_val_batches=0, **options)
    return model, [(line["train/loss"], line["train/grad_norm"]) for _, line in points.lines]


def check_fsdp2():
    """Three micro-batches on each rank. Gives the losses and the norms, with either plan."""
    sharded = {"devices": 2, "callbacks": [last := LastStep()]}
    model, once = in_bf16(1, strategy=zoo.FSDP2(), **sharded)
    padded = {n: -(-len(p) // 2) * 2 * p.numel() // len(p) for n, p in model.named_parameters()}
    narrow = sum(padded[n] for n, p in model.named_parameters() if "blocks" in n and p.dim() > 1)
    every = sum(padded.values())
    kinds = (
        ("allgather", torch.bfloat16),
        ("allgather", torch.float32),
        ("reduce_scatter", torch.float32),
    )
    assert last.counted.numbers == dict(zip(kinds, [narrow, every - narrow, every], strict=True))
    assert model(torch.zeros(1, 4, dtype=torch.long)).isfinite().all()
    with pytest.raises(zoo.ZooError, match="another precision"):
        fitted(model, strategy=zoo.FSDP2(), devices=2, max_steps=1)

    # One rank is short of memory, and the other must follow it.
    with patch.object(Budget, "_own_plan", lambda *_: [Plan(3, True), Plan(1)][dist.get_rank()]):
        model, often = in_bf16(None, strategy=zoo.FSDP2(), **sharded)
    assert model.plan == Plan(1, False)
    thrice = [6 * narrow, 3 * (every - narrow), 3 * every]
    assert last.counted.numbers == dict(zip(kinds, thrice, strict=True))
    return once, often


def check_muon_and_buckets():
    """Each rank orthogonalises half the matrices, and DDP's micro-batches add up in one bucket."""
    storages, taken = [], []

    def note(self):
        grads = [p.grad for p in self.parameters() if p.grad is not None]
        storages.append(len({id(grad.untyped_storage()) for grad in grads}))

    def counted(matrices, dtype, plain=muon.orthogonalise):
        taken.append(matrices.numel())
        return plain(matrices, dtype)

    flags = "-c", "small.yaml", "-c", "muon", "--trainer.devices=2", "--data.micro_batch_size=1"
    flags += ("--trainer.max_steps=3",)
    for strategy in ("fsdp2", "auto"):
        taken.clear()
        with (
            patch.object(zoo.LanguageModel, "on_after_backward", note),
            patch.object(muon, "orthogonalise", counted),
        ):
            main(["fit", *flags, f"--trainer.strategy={strategy}", f"--name={strategy}"])
        blocks = zoo.load(f"checkpoints/{strategy}/version_0").blocks
        assert sum(taken) == 3 * sum(p.numel() for p in blocks.parameters() if p.dim() > 1) / 2
    assert storages[-3:] == [1, 1, 1]
