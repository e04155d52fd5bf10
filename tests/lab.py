"""Run the `zoo` command in this process, as a user would in a folder of their own."""

import argparse
import inspect
from pathlib import Path

import pytest
import torch

from zoo.cli import main
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import read_metrics, read_record

SMALL = """
model: {attention: gqa, d_model: 32, n_layers: 2, n_heads: 4}
data: {path: text.txt, seq_len: 64, batch_size: 6, eval_tokens: 320}
optimizer: {lr: 1e-2, warmup: 2}
trainer:
  max_steps: 10
  val_check_interval: 4
  log_every_n_steps: 3
  precision: 32-true
  accelerator: cpu
"""


class Lab:
    def __init__(self, folder, capsys=None):
        self.folder, self.capsys = folder, capsys
        (folder / "text.txt").write_text(inspect.getsource(argparse))
        (folder / "small.yaml").write_text(SMALL)

    def zoo(self, *args):
        """What the command printed."""
        main([str(arg) for arg in args])
        return self.capsys.readouterr().out

    def fit(self, name, *args):
        return self.zoo("fit", "--config", "small.yaml", "--name", name, *args)

    def error(self, *args):
        """The message of a command that must be refused."""
        with pytest.raises(SystemExit) as stop:
            self.zoo(*args)
        assert stop.value.code == 2
        message = self.capsys.readouterr().err
        assert "error: " in message
        assert "Traceback" not in message
        return message

    def logs(self, name, version=0):
        return self.folder / "logs" / name / f"version_{version}"

    def checkpoint(self, name, version=0, stem="last"):
        return Path("checkpoints", name, f"version_{version}", f"{stem}.ckpt")

    def record(self, name, version=0):
        return read_record(self.logs(name, version))

    def curve(self, name, tag, version=0):
        lines = read_metrics(self.logs(name, version))
        return [(line["step"], line[tag]) for line in lines if tag in line]

    def assert_same_run(self, one, other, tolerance=0.0):
        """Equal weights and curves: bit for bit, unless given a tolerance."""
        a, b = (dict(Checkpoint(self.checkpoint(n)).weights()) for n in (one, other))
        torch.testing.assert_close(a, b, atol=50 * tolerance, rtol=0)
        for tag in ("train/loss", "train/tokens", "train/grad_norm", "train/lr", "val/loss"):
            a, b = (torch.tensor(self.curve(n, tag), dtype=torch.float64) for n in (one, other))
            assert len(a) > 1
            torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance)
