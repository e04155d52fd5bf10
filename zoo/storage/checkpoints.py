"""The checkpoint format. Writing is atomic, and reading runs no code.

A checkpoint is Lightning's own, with a header of plain data under `zoo`.

A sharded run stores `{"zoo_shard": N}` for each sharded tensor, and the header's `shards` names a
folder beside the file with a list of each rank's rows. Replacing the one file thus switches
checkpoints in either case. `torch.distributed.checkpoint` is not used because its index is an
unrestricted pickle.
"""

import pickle
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo import registered
from zoo.errors import ZooError
from zoo.files import atomic
from zoo.model.weights import Rows, is_sharded, whole
from zoo.storage import format_1
from zoo.storage.history import filled_record, with_filled_settings

FORMAT = 2
LAST = "last.ckpt"
CLI_INSTANTIATOR = "_instantiator"  # a private key that LightningCLI adds to the hyperparameters
_SHARD = "zoo_shard"
_FOR_TRAINING = "optimizer_states", "lr_schedulers", "callbacks", "current_model_state"


class Checkpoint:
    """A file, or a folder's last.ckpt, upgraded to `FORMAT`. Its tensors are memory-mapped."""

    def __init__(self, path: str | Path) -> None:
        self.path = _file(Path(path).expanduser())
        self._stored = load_plain(self.path)
        if not isinstance(self._stored, dict) or not isinstance(self._stored.get("zoo"), dict):
            raise ZooError(f"{path} is not a zoo checkpoint.")
        header = self._stored["zoo"]
        self._format, self._shards = header["format"], header.get("shards")
        if self._format > FORMAT:
            raise ZooError(
                f"{path} has checkpoint format {self._format}, and this release reads up to "
                f"{FORMAT}. Upgrade attention-zoo."
            )
        self.header = filled_header(format_1.header(header) if self._format == 1 else header)
        self.step: int = self._stored["global_step"]
        if record := self.header["record"]:
            registered.note_files(record["plugin_files"])

    @cached_property
    def contents(self) -> dict[str, Any]:
        """What Lightning restores from, with `Rows` for each sharded tensor."""
        contents, ranks = self._stored, self._ranks()

        def rows(node: Any) -> Any:
            stored_apart = isinstance(node, dict) and _SHARD in node
            return Rows([rank[node[_SHARD]] for rank in ranks]) if stored_apart else node

        if self._format == 1:
            contents = format_1.contents(contents, ranks)
        elif ranks:
            contents = _mapped(contents, rows)
        arguments = without_class_names(contents.get("hyper_parameters", {}))
        arguments |= self.header["architecture"]
        return contents | {"zoo": self.header, "hyper_parameters": arguments}

    @property
    def resumable(self) -> bool:
        return "lr_schedulers" in self.contents

    def joined(self, only_weights: bool = False) -> dict[str, Any]:
        """The contents, with whole tensors."""
        left_out = _FOR_TRAINING if only_weights else ()
        kept = {key: value for key, value in self.contents.items() if key not in left_out}
        return _mapped(kept, whole)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The transformer's weights, whole and one at a time."""
        for name, stored in self.contents["state_dict"].items():
            if name.startswith("model."):
                yield name.removeprefix("model."), whole(stored)

    def _ranks(self) -> list[Any]:
        if not self._shards:
            return []
        folder = self.path.resolve().with_name(self._shards["folder"])
        if not folder.is_dir():
            raise ZooError(f"{self.path} is sharded, and needs the folder {folder} beside it.")
        return [load_plain(shard_file(folder, rank)) for rank in range(self._shards["ranks"])]


def is_checkpoint(source: str | Path) -> bool:
    path = Path(source).expanduser()
    return path.is_file() or path.suffix == ".ckpt" or (path / LAST).is_file()


def filled_header(header: Mapping[str, Any]) -> dict[str, Any]:
    record = header["record"] and filled_record(header["record"])
    return with_filled_settings({**header, "record": record, "shards": None})


def without_class_names(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """LightningCLI adds these, and `load_from_checkpoint` would import what they name."""
    return {k: v for k, v in hyperparameters.items() if k not in (CLI_INSTANTIATOR, "_class_path")}


def _file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / ".metadata").exists():
        raise ZooError(
            f"{path} is from ModelParallelStrategy, whose index is a pickle that could run code. "
            "Resume it with that strategy and save_distributed_checkpoint=False, and save again."
        )
    if not (path / LAST).exists():
        raise ZooError(f"{path} has no {LAST}.{hint(path)}")
    return path / LAST


def hint(folder: Path) -> str:
    """A sentence that points from a run's logs, or its parent folder, to its newest checkpoint."""
    home = Path(*("checkpoints" if part == "logs" else part for part in folder.parts))
    found = [*home.glob(LAST), *home.glob(f"version_*/{LAST}")]
    newest = max(found, key=lambda file: file.stat().st_mtime, default=None)
    return f" Did you mean {newest.parent}?" if newest else ""


def load_plain(path: Path) -> Any:
    """Tensors and plain data from a `torch.save` file."""
    if not path.is_file():
        raise ZooError(f"{path} is not a file.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ZooError(
            f"{path} holds more than tensors and plain data, so it is not loaded."
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise ZooError(f"{path} is truncated, damaged or not a checkpoint.") from error


def shard_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.pt"


def split_off_rows(contents: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
    """The contents without their sharded tensors, and this rank's rows of those."""
    rows: list[Tensor] = []

    def set_aside(node: Any) -> Any:
        if not is_sharded(node):
            return node
        rows.append(node.to_local())
        return {_SHARD: len(rows) - 1}

    return _mapped(contents, set_aside), rows


def _mapped(node: Any, change: Callable[[Any], Any]) -> Any:
    if (changed := change(node)) is not node:
        return changed
    if isinstance(node, dict):
        return {key: _mapped(each, change) for key, each in node.items()}
    return [_mapped(each, change) for each in node] if isinstance(node, list) else node


def write(path: Path, contents: object) -> None:
    try:
        with atomic(path) as file:
            torch.save(contents, file)
    except (OSError, RuntimeError) as error:  # PyTorch reports a failed write as RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise ZooError(f"Cannot save {path}: {cause}. Earlier checkpoints are whole.") from error


def remove_stale_shards(path: Path, keep: str | None) -> None:
    """Delete shard folders of the file's earlier contents, and of saves that were cut short."""
    ours = re.compile(rf"{re.escape(path.stem)}\.[0-9a-f]{{8}}\.shards")
    for folder in path.parent.iterdir():
        if ours.fullmatch(folder.name) and folder.name != keep:
            shutil.rmtree(folder)
