"""The module and the data in Lightning's own Trainer."""

import lightning as L
import torch

import zoo

SHAPE = {"attention": "gqa", "d_model": 16, "n_layers": 1, "n_heads": 4}
OPTIMIZER = {"lr": 1e-2, "warmup": 2}


def module(optimizer=None, **settings):
    return zoo.LanguageModel(**SHAPE | settings, optimizer=OPTIMIZER | (optimizer or {}))


def data(**settings):
    """An epoch is five steps of twelve sequences."""
    given = {"path": "short.txt", "val": "val.txt", "test": "val.txt", "seq_len": 16}
    return zoo.TextData(**given | {"batch_size": 12} | settings)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in options.get("callbacks", ()))
    return L.Trainer(**quiet | {"accelerator": "cpu", "enable_checkpointing": saves} | options)


def fitted(model=None, text=None, ckpt_path=None, **options):
    model = model or module()
    trainer(**options).fit(model, text or data(), ckpt_path=ckpt_path)
    return model


def assert_same_weights(one, other, tolerance=0.0):
    one, other = (getattr(each, "model", each).state_dict() for each in (one, other))
    torch.testing.assert_close(one, other, atol=tolerance, rtol=0)


class Points(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.lines = []

    def log_metrics(self, metrics, step):
        self.lines.append((step, metrics))

    def curve(self, tag):
        return [(step, line[tag]) for step, line in self.lines if tag in line]
