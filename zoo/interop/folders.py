"""Model folders as the Hugging Face hub lays them out."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from zoo.errors import ZooError
from zoo.training.checkpoints import load_plain

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # in order of preference


def fetch(name: str) -> Path:
    """Download `owner/repository[/folder]`: its settings, its tokenizer and one set of weights."""
    from huggingface_hub import snapshot_download

    owner, repository, folder = [*name.split("/", 2), "", ""][:3]
    prefix = f"{folder}/" if folder else ""
    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            wanted = "config.json", "tokenizer.json", weights, f"{weights}.index.json"
            patterns = [prefix + pattern for pattern in wanted]
            local = Path(
                snapshot_download(f"{owner}/{repository}", allow_patterns=patterns), folder
            )
            if any(local.glob(weights)):
                break
    except Exception as error:  # the hub's errors come from several HTTP libraries
        cause = str(error).strip().partition("\n")[0]
        raise ZooError(
            f"'{name}' is not a file or a folder, and the hub does not give it: {cause}"
        ) from error
    return local


def read_weights(folder: Path) -> dict[str, Tensor]:
    for name in _WEIGHT_FILES:
        if (index := folder / f"{name}.index.json").exists():
            files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        elif (folder / name).exists():
            files = [name]
        else:
            continue
        return {key: tensor for file in files for key, tensor in _read(folder / file).items()}
    raise ZooError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}.")


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        return load_plain(path)
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ZooError(f"{path} is missing, truncated or damaged.") from error
