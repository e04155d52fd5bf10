"""Model folders as the Hugging Face hub lays them out, on this machine or on the hub."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from zoo.errors import ZooError, first_line
from zoo.storage.checkpoints import load_plain

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
GENERATION = "generation_config.json"
_WEIGHT_FILES = WEIGHTS, "pytorch_model.bin"  # in order of preference
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<inside>(/\w[\w.-]*)*)/?")


class Folder:
    """A local folder or `owner/repository[/folder]`, whose weights are fetched when first read."""

    def __init__(self, source: str | Path) -> None:
        self.name, self.path = str(source), Path(source).expanduser()
        self._hub: re.Match[str] | None = None
        self._revision: str | None = None
        if not self.path.is_dir():
            self._hub = _HUB_NAME.fullmatch(self.name)
            if self._hub is None:
                raise ZooError(f"'{source}' is not a file, a folder or a name on the hub.")
            self._fetch(CONFIG, GENERATION, TOKENIZER)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def text(self, name: str) -> str:
        try:
            return (self.path / name).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ZooError(f"{self.name} has no readable {name}.") from error

    def settings(self, name: str) -> dict[str, Any]:
        try:
            settings = json.loads(self.text(name))
        except json.JSONDecodeError as error:
            raise ZooError(f"{name} in {self.name} is not JSON: {error}.") from error
        if not isinstance(settings, dict):
            raise ZooError(f"{name} in {self.name} must hold settings by name.")
        return settings

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors, mapped from the disk one file at a time."""
        for file in self._weight_files():
            yield from _read(self.path / file).items()

    def _weight_files(self) -> list[str]:
        for name in _WEIGHT_FILES:
            index = f"{name}.index.json"
            self._fetch(name, index)
            if self.has(name):
                return [name]
            if self.has(index):
                if not isinstance(file_of := self.settings(index).get("weight_map"), dict):
                    raise ZooError(f"{index} in {self.name} has no weight_map.")
                self._fetch(*(shards := sorted(set(map(str, file_of.values())))))
                return shards
        raise ZooError(f"{self.name} has no {' or '.join(_WEIGHT_FILES)}.")

    def _fetch(self, *names: str) -> None:
        """Download those of the files that exist, all from the commit that was seen first."""
        if self._hub is None:
            return
        inside = self._hub["inside"].lstrip("/")
        try:
            snapshot = snapshot_download(
                self._hub["repository"],
                revision=self._revision,
                allow_patterns=[f"{inside}/{name}".lstrip("/") for name in names],
                tqdm_class=_BarIfSlow,
            )
        except Exception as error:  # the hub's errors come from several HTTP libraries
            cause = first_line(error)
            raise ZooError(
                f"'{self.name}' is not a file or a folder, and the hub does not give it: {cause}"
            ) from error
        self.path, self._revision = Path(snapshot, inside), Path(snapshot).name


class _BarIfSlow(tqdm):
    """A progress bar that appears only after two seconds."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2})


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        return load_plain(path)
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ZooError(f"{path} is missing, truncated or damaged.") from error


def require_new(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ZooError(f"{folder} already exists. Export to a new folder.")


def write_folder(
    folder: Path, texts: Mapping[str, str], weights: Callable[[], Iterable[tuple[str, Tensor]]]
) -> None:
    """`texts` are files by name. The folder gets its name only once it is whole and on the disk."""
    draft = folder.resolve().parent / f".{uuid.uuid4().hex[:8]}.partial"
    try:
        require_new(folder)
        draft.mkdir(parents=True)
        for name, text in texts.items():
            (draft / name).write_bytes(text.encode())
        save_file(_unshared(weights()), draft / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # safetensors makes its file private
        for path in draft.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        draft.rename(folder.resolve())  # fails if a file has appeared there since
    except (OSError, SafetensorError) as error:
        raise ZooError(f"Cannot export to {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _unshared(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A plugin may tie its weights, and safetensors refuses tensors that share memory."""
    tensors, seen = {}, set()
    for name, weight in weights:
        memory = weight.untyped_storage().data_ptr()
        tensors[name] = (weight.clone() if memory in seen else weight).contiguous()
        seen.add(memory)
    return tensors
