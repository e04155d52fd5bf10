"""The format of prepared data: a manifest, a tokenizer, and one flat file of ids per split."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.tokenizer import Tokenizer, restore_tokenizer
from zoo.errors import ZooError
from zoo.files import atomic

FORMAT = 1
MANIFEST = "zoo-data.json"
TOKENIZER = "tokenizer-state.json"


@dataclass(frozen=True)
class Split:
    path: Path
    dtype: str
    tokens: int
    documents: int

    def open(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r"))


class Prepared:
    """A finished folder of prepared data. It needs nothing outside itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = read_json(folder / MANIFEST)
            if manifest["format"] > FORMAT:
                raise ZooError(
                    f"data.path: {folder} has data format {manifest['format']}, and this release "
                    f"reads up to {FORMAT}. Upgrade attention-zoo, or prepare the data again."
                )
            self.fingerprint: str = manifest["fingerprint"]
            self.held_out: str | None = manifest.get("held_out")  # the same, of held-out splits
            self.settings: dict[str, Any] = manifest["settings"]
            self.splits = {
                name: Split(token_file(folder, i), manifest["dtype"], **counts)
                for i, (name, counts) in enumerate(manifest["splits"].items())
            }
            # A few short documents may happen to give nothing to a share.
            self.left_empty = [
                name
                for name, split in self.splits.items()
                if not split.tokens and name not in self.settings["paths"]
            ]
            for name in self.left_empty:
                del self.splits[name]
            self._tokenizer_state = read_json(folder / TOKENIZER)
            for split in self.splits.values():
                size = split.tokens * np.dtype(split.dtype).itemsize
                if (found := split.path.stat().st_size) != size:
                    raise OSError(f"{split.path.name} has {found} bytes, not {size}")
        except ZooError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ZooError(
                f"data.path: the prepared data in {folder} is damaged ({error}). "
                "Delete that folder and prepare the data again."
            ) from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return restore_tokenizer(self._tokenizer_state)


def token_file(folder: Path, index: int) -> Path:
    return folder / f"split-{index}.ids"


def id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")


def save_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    write_json(folder / TOKENIZER, tokenizer.state())


def saved_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / TOKENIZER
    return restore_tokenizer(read_json(path)) if path.exists() else None


def seal(
    folder: Path, names: Sequence[str], tokenizer: Tokenizer, settings: Mapping[str, Any]
) -> None:
    """Write the manifest for finished token files.

    The fingerprint covers the ids and not the sources, so it changes only when the tokens do.
    """
    dtype = id_type(tokenizer)
    splits, digests = {}, {}
    for index, name in enumerate(names):
        sha, tokens, documents = hashlib.sha256(), 0, 0
        with token_file(folder, index).open("rb") as stream:
            while data := stream.read(1 << 20):
                sha.update(data)
                ids = np.frombuffer(data, dtype)
                tokens += len(ids)
                documents += int(np.count_nonzero(ids == tokenizer.eos_id))
        splits[name], digests[name] = {"tokens": tokens, "documents": documents}, sha.hexdigest()
    manifest = {
        "format": FORMAT,
        "fingerprint": digest([digests, tokenizer.vocab_size, tokenizer.eos_id]),
        "held_out": digest({name: sha for name, sha in digests.items() if "/" in name}),
        "dtype": dtype.str,
        "splits": splits,
        "settings": settings,
    }
    write_json(folder / MANIFEST, manifest)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    with atomic(path, contested=True) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")
