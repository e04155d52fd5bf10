"""Seconds of training steps to a validation loss of 1.88 on Tiny Shakespeare's last tenth.

python -m benchmarks.time_to_loss tiny_shakespeare.txt

The baseline is GPT-2's architecture with the settings that nanoGPT's README gives for a CPU. Both
sides score all of the last tenth, in sequences of 64 characters.
"""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.optimizers import SMALL, fit
from zoo.model.memory import retain_freed_memory
from zoo.model.optimizers import Optimization

WIDTH, LAYERS, HEADS, LENGTH, BATCH, STEPS = 128, 4, 4, 64, 12, 2000


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        sizes = (1, 3), (1, 1), (1, 4), (4, 1)
        self.qkv, self.mixed, self.up, self.down = (
            nn.Linear(a * WIDTH, b * WIDTH, bias=False) for a, b in sizes
        )
        for layer in (self.qkv, self.mixed, self.up, self.down):
            residual = layer in (self.mixed, self.down)
            nn.init.normal_(layer.weight, std=0.02 / (2 * LAYERS) ** (0.5 * residual))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mixed(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def baseline(path: str) -> tuple[float, float, int]:
    torch.manual_seed(0)
    letters, text = torch.tensor(list(Path(path).read_bytes())).unique(return_inverse=True)
    train, held_out = text.tensor_split([int(0.9 * len(text))])
    tables = [nn.Parameter(0.02 * torch.randn(rows, WIDTH)) for rows in (len(letters), LENGTH)]
    body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
    weights = [*tables, *body.parameters()]
    groups = [
        {"params": [w for w in weights if w.dim() == n], "weight_decay": 0.1 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    schedule = Optimization(lr=1e-3, warmup=100, decay="cosine", final_lr=0.1)

    def loss(windows: Tensor) -> Tensor:
        logits = body(F.embedding(windows[:, :-1], tables[0]) + tables[1]) @ tables[0].T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    windows, began = train.unfold(0, LENGTH + 1, 1), time.perf_counter()
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = schedule.lr_at(step, STEPS)
        loss(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        return (
            seconds,
            loss(held_out.unfold(0, LENGTH + 1, LENGTH)).item(),
            sum(w.numel() for w in weights),
        )


def zoo(path: str, *, seed: int, **settings: object) -> tuple[float, float, int]:
    record = fit(SMALL | {"data.path": path, "seed_everything": seed} | settings)
    results = record["results"]
    return (
        results["train/tokens"] / results["perf/tokens_per_s"],
        results["val/loss"],
        record["cost"]["parameters"],
    )


if __name__ == "__main__":
    retain_freed_memory()
    path, line = sys.argv[1], "{:<26} {:6.1f} s  loss {:.3f}  {:,} parameters"
    print(line.format("nanoGPT's settings", *baseline(path)), flush=True)
    ours = {
        "Muon and conv": {
            "config": "muon",
            "model.conv": 4,
            "model.n_heads": 2,
            "model.tie_embeddings": False,
            "data.batch_size": 24,
            "trainer.max_steps": 100,
        },
        "Muon": {"config": "muon", "trainer.max_steps": 180},
        "AdamW": {"optimizer.lr": 4e-3, "trainer.max_steps": 340},
    }
    for name, settings in ours.items():
        for seed in (1, 2, 3):  # the settings were chosen on seed 0
            print(
                line.format(f"zoo, {name}, seed {seed}", *zoo(path, seed=seed, **settings)),
                flush=True,
            )
