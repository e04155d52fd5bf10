"""The checkpoint format. Writing is atomic, and reading runs no code.

A checkpoint is one `torch.save` file of plain data:

    zoo          format, architecture, routed, tokenizer, recipe, the run's record, and so on
    global_step  optimiser steps taken
    state_dict   "model.NAME" -> weight
    optimizer    "model.NAME/STATE" -> tensor

A sharded run leaves its sharded tensors out, and `zoo["shards"]` names a folder beside the file
with each rank's rows of them. Replacing the one file thus switches checkpoints in either case.
`torch.distributed.checkpoint` is not used because its index is an unrestricted pickle.
"""

import pickle
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.files import atomic

FORMAT = 1
LAST = "last.ckpt"
TENSOR_SECTIONS = "state_dict", "optimizer"


class Checkpoint:
    """A file, or a folder's latest. Tensors are mapped from the disk, and joined on request."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if self.path.is_dir():
            if not (self.path / LAST).exists():
                raise ZooError(f"{path} has no {LAST}.{hint(self.path)}")
            self.path /= LAST
        self.contents = load_plain(self.path)
        if not isinstance(self.contents, dict) or not isinstance(self.contents.get("zoo"), dict):
            raise ZooError(f"{path} is not a zoo checkpoint.")
        self.header: dict[str, Any] = self.contents["zoo"]
        if self.header["format"] > FORMAT:
            raise ZooError(
                f"{path} has checkpoint format {self.header['format']}, and this release reads up "
                f"to {FORMAT}. Upgrade attention-zoo."
            )
        self.step: int = self.contents["global_step"]

    def tensors(self, section: str) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors of `state_dict` or `optimizer`."""
        yield from self.contents[section].items()
        if shards := self.header.get("shards"):
            folder = self.path.resolve().with_name(shards["folder"])
            if not folder.is_dir():
                raise ZooError(f"{self.path} is sharded, and needs the folder {folder} beside it.")
            ranks = [load_plain(shard_file(folder, r))[section] for r in range(shards["ranks"])]
            for name in ranks[0]:
                yield name, torch.cat([rank[name] for rank in ranks])


def hint(folder: Path) -> str:
    """For the folder of a run's logs, or of all its versions: where the newest checkpoint is."""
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


def write(path: Path, contents: Mapping[str, Any]) -> None:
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
