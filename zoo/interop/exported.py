"""The zoo's format for sharing a model: a folder that the hub can serve as it is.

config.json        the format's version, the architecture, and the tokenizer's special ids
model.safetensors  the state dict
tokenizer.json     unless the model reads bytes, or has no tokenizer
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from zoo.data.tokenizer import Tokenizer, restore_tokenizer
from zoo.errors import ZooError
from zoo.interop.folders import CONFIG, TOKENIZER, WEIGHTS, Folder
from zoo.model import Architecture
from zoo.storage.history import filled_architecture
from zoo.storage.saved import Saved

MODEL_TYPE = "attention-zoo"
FORMAT = 1
_PLAIN_FIELDS = "routed", "seq_len", "mask_documents", "seed"


def read(folder: Folder, config: Mapping[str, Any]) -> Saved:
    if config["format"] > FORMAT:
        raise ZooError(
            f"{folder.name} has export format {config['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade attention-zoo."
        )
    ids = config["tokenizer"]

    def tokenizer() -> Tokenizer | None:
        if ids is None:
            return None
        if ids == "bytes":
            return restore_tokenizer({})
        return restore_tokenizer(ids | {"name": folder.name, "json": folder.text(TOKENIZER)})

    shape = Architecture.from_dict(filled_architecture(config["architecture"]))
    return Saved(shape, folder.weights, tokenizer, **{key: config[key] for key in _PLAIN_FIELDS})


def write(saved: Saved, folder: Path) -> None:
    """The folder gets its name only once it is whole and on the disk."""
    draft = folder.resolve().parent / f".{uuid.uuid4().hex[:8]}.partial"
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ZooError(f"{folder} already exists. Export to a new folder.")
        draft.mkdir(parents=True)
        _fill(draft, saved)
        for path in draft.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        draft.rename(folder.resolve())  # fails if a file has appeared there since
    except (OSError, SafetensorError) as error:
        raise ZooError(f"Cannot export to {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fill(folder: Path, saved: Saved) -> None:
    config = {
        "model_type": MODEL_TYPE,
        "format": FORMAT,
        "architecture": saved.architecture.to_dict(),
        **{key: getattr(saved, key) for key in _PLAIN_FIELDS},
        "tokenizer": None,
    }
    if (tokenizer := saved.tokenizer()) is not None:
        state = tokenizer.state()
        del state["name"]  # often a path on the exporter's machine
        if "json" in state:
            (folder / TOKENIZER).write_bytes(state.pop("json").encode())
        config["tokenizer"] = state or "bytes"
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    save_file(_unshared(saved.weights()), folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors makes its file private


def _unshared(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A plugin may tie its weights, and safetensors refuses tensors that share memory."""
    tensors, seen = {}, set()
    for name, weight in weights:
        memory = weight.untyped_storage().data_ptr()
        tensors[name] = (weight.clone() if memory in seen else weight).contiguous()
        seen.add(memory)
    return tensors
