"""`zoo.load` and `export`, for a source in any format that the zoo reads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zoo.errors import ZooError, suggest
from zoo.interop import exported, mlra
from zoo.interop.building import build
from zoo.interop.families import reading, writing
from zoo.interop.folders import CONFIG, Folder
from zoo.kernels import Kernel
from zoo.model import Transformer
from zoo.storage.checkpoints import LAST, Checkpoint, hint, is_checkpoint
from zoo.storage.saved import Saved, from_checkpoint, require_same_weights

FORMATS = "zoo", "transformers"


def load(
    source: str | Path,
    *,
    kernel: Kernel = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    **overrides: Any,
) -> Transformer:
    """A model in eval mode, with its `tokenizer` if it has one.

    Args:
        source: A checkpoint, a run's checkpoint folder, or a folder or hub name
            (`owner/repository[/folder]`) in a format that the zoo reads.
        kernel: The model's attention kernel.
        device: Where the weights go.
        dtype: Their type. They are converted one at a time.
        overrides: Settings of `Architecture` to replace. `attention_args`, `routing` and
            `rope_scaling` are merged by key, and `routing=None` turns routing off.
    """
    saved = _overridden(read(source), overrides)
    model = build(saved, kernel, device, dtype)
    model.tokenizer = saved.tokenizer()
    return model


def export(
    source: str | Path,
    folder: str | Path,
    dtype: torch.dtype = torch.float32,
    *,
    format: str = "zoo",
) -> None:
    """Write anything that `load` reads to a new folder, as safetensors with a config.

    Args:
        source: As for `load`.
        folder: A new or empty one.
        dtype: The type of the saved weights.
        format: `zoo` holds any model. `transformers` holds those that one of its model types can
            express, and otherwise the error names the setting that has no counterpart.
    """
    if format not in FORMATS:
        raise ZooError(f"There is no export format '{format}'. {suggest(format, FORMATS)}")
    saved, folder = read(source), Path(folder).expanduser()
    # Both build the model, so that weights which do not fit are refused now, not when loaded.
    if format == "transformers":
        writing.write(saved, folder, dtype)
    else:
        checked = replace(saved, weights=lambda: build(saved, dtype=dtype).state_dict().items())
        exported.write(checked, folder)


def read(source: str | Path) -> Saved:
    """What a source holds. Its weights are neither downloaded nor read until they are asked for."""
    path = Path(source).expanduser()
    if is_checkpoint(path):
        return from_checkpoint(Checkpoint(path))
    folder = Folder(source)
    if not folder.has(CONFIG):
        raise ZooError(f"{source} has neither a {LAST} nor a {CONFIG}.{hint(path)}")
    try:
        return _from_folder(folder, folder.settings(CONFIG))
    except KeyError as error:
        raise ZooError(f"{CONFIG} in {source} lacks {error}.") from error
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ZooError(f"{CONFIG} in {source} has an invalid setting: {error}.") from error


def _from_folder(folder: Folder, config: dict[str, Any]) -> Saved:
    kind = config.get("model_type")
    if kind == exported.MODEL_TYPE:
        return exported.read(folder, config)
    if kind == "gpt2" and config.get("architectures") == ["GPT"]:
        return mlra.read(config, dict(folder.weights()))  # only its tensors tell the variant
    return reading.read(folder, config)


def _overridden(saved: Saved, overrides: dict[str, Any]) -> Saved:
    if unknown := overrides.keys() - saved.architecture.to_dict().keys():
        raise ZooError(f"zoo.load cannot override {', '.join(sorted(unknown))}.")
    shape = saved.architecture.overridden(overrides).resolved(saved.seq_len)
    require_same_weights("this model", saved.architecture, shape)
    chosen = "routing" in overrides or shape.routing != saved.architecture.routing
    return replace(saved, architecture=shape, routed=shape.routed if chosen else saved.routed)
