"""`zoo.load`: tell what a source holds, and build its model."""

import json
from pathlib import Path
from typing import Any

import torch

from zoo.data.tokenizer import restore_tokenizer
from zoo.errors import ZooError
from zoo.interop import mlra
from zoo.interop.folders import fetch, read_weights
from zoo.kernels import Kernel
from zoo.model import Architecture, Transformer
from zoo.model.weights import load_weights
from zoo.training.checkpoints import Checkpoint
from zoo.training.pretrained import Saved


def load(source: str | Path, *, kernel: Kernel = "auto", **overrides: Any) -> Transformer:
    """A model in float32, on the CPU and in eval mode, with its `tokenizer` if it has one.

    Args:
        source: A checkpoint, a run's checkpoint folder, or a folder or hub name
            (`owner/repository[/folder]`) in a format that the zoo reads.
        kernel: The model's attention kernel.
        overrides: Settings of `Architecture` to replace, such as `routing`. `attention_args` is
            merged by key.
    """
    saved = read(source)
    settings = saved.architecture.to_dict()
    if unknown := overrides.keys() - settings.keys():
        raise ZooError(f"zoo.load cannot override {', '.join(sorted(unknown))}.")
    args = settings["attention_args"] | overrides.get("attention_args", {})
    architecture = Architecture.from_dict(settings | overrides | {"attention_args": args})
    model = Transformer(architecture, kernel=kernel)
    load_weights(model, saved.weights())
    if "routing" not in overrides:
        model.routed &= saved.routed
    model.tokenizer = saved.tokenizer()
    return model.to(torch.float32).eval()


def read(source: str | Path) -> Saved:
    path = Path(source).expanduser()
    if (path / "last.ckpt").is_file():
        path /= "last.ckpt"
    if path.is_file() or path.suffix == ".ckpt":
        return _from_checkpoint(Checkpoint(path))
    folder = path if path.is_dir() else fetch(str(source))
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise ZooError(f"{source} has neither a last.ckpt nor a readable config.json.") from error
    if config.get("model_type") == "gpt2" and config.get("architectures") == ["GPT"]:
        return mlra.read(config, read_weights(folder))
    raise ZooError(
        f"{source} holds a model of type '{config.get('model_type')}', which zoo cannot read."
    )


def _from_checkpoint(checkpoint: Checkpoint) -> Saved:
    header = checkpoint.header
    return Saved(
        Architecture.from_dict(header["architecture"]),
        lambda: ((k.removeprefix("model."), v) for k, v in checkpoint.tensors("state_dict")),
        lambda: restore_tokenizer(header["tokenizer"]),
        header["routed"],
    )
