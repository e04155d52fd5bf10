"""The zoo's format for sharing a model: a folder that the hub can serve as it is.

config.json        the format's version, the architecture, and the tokenizer's special ids
model.safetensors  the state dict
tokenizer.json     unless the model reads bytes, or has no tokenizer
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.data.tokenizer import Tokenizer, restore_tokenizer
from zoo.errors import ZooError
from zoo.interop.folders import CONFIG, TOKENIZER, Folder, write_folder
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
    config = {
        "model_type": MODEL_TYPE,
        "format": FORMAT,
        "architecture": saved.architecture.to_dict(),
        **{key: getattr(saved, key) for key in _PLAIN_FIELDS},
        "tokenizer": None,
    }
    texts = {}
    if (tokenizer := saved.tokenizer()) is not None:
        state = tokenizer.state()
        del state["name"]  # often a path on the exporter's machine
        if "json" in state:
            texts[TOKENIZER] = state.pop("json")
        config["tokenizer"] = state or "bytes"
    write_folder(folder, texts | {CONFIG: json.dumps(config, indent=2) + "\n"}, saved.weights)
