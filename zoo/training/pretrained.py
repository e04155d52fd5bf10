"""Start a run from stored weights: `model.init_from`."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from filelock import FileLock
from torch import Tensor

from zoo.data.prepare import default_cache
from zoo.data.store import digest
from zoo.data.tokenizer import STATE_SUFFIX, Tokenizer
from zoo.errors import ZooError
from zoo.model import Architecture
from zoo.training import recipes
from zoo.training.files import atomic
from zoo.training.recipes import Recipe

_FREE = "routing", "rope_base", "rope_scaling", "zero_init"  # what fine-tuning may change


@dataclass(frozen=True)
class Saved:
    """A stored model in the zoo's terms. Its weights and tokenizer are read when asked for."""

    architecture: Architecture
    weights: Callable[[], Iterable[tuple[str, Tensor]]]
    tokenizer: Callable[[], Tokenizer | None]
    routed: bool = True
    seq_len: int = 2048  # this and the rest are as in its training
    mask_documents: bool = False
    seed: int = 0


Reader = Callable[[str], Saved]
"""`zoo.interop.read`, which is handed down because training does not import it."""


def base_layer(saved: Saved) -> Recipe:
    """The stored model's shape and tokenizer, as a layer beneath the user's."""
    shape = saved.architecture.to_dict() | ({} if saved.routed else {"routing": None})
    layer: Recipe = {"model": shape}
    if (tokenizer := saved.tokenizer()) is not None:
        layer["data"] = {"tokenizer": setting_for(tokenizer)}
    return recipes.literal(layer)


def require_fit(saved: Saved, architecture: Architecture, tokenizer: Tokenizer) -> None:
    stored = saved.architecture.to_dict()
    for key, value in architecture.to_dict().items():
        # Another name can have the same weights, as moba has mha's. Loading them is the test.
        if key not in (*_FREE, "attention", "attention_args") and value != stored[key]:
            raise ZooError(f"model.{key} is {value}, but model.init_from has {stored[key]}.")
    if (own := saved.tokenizer()) and own.state().get("json") != tokenizer.state().get("json"):
        raise ZooError(f"data.tokenizer is not {own.name}, which model.init_from was trained with.")


def setting_for(tokenizer: Tokenizer) -> str:
    """A `data.tokenizer` that gives this very tokenizer, which may exist only in a checkpoint."""
    if "json" not in (state := tokenizer.state()):
        return tokenizer.name
    path = default_cache().expanduser() / "tokenizers" / f"{digest(state)}{STATE_SUFFIX}"
    if not path.exists():
        with FileLock(f"{path}.lock"), atomic(path) as file:
            file.write(json.dumps(state).encode())
    return str(path)
