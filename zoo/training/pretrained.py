"""Stored weights, and what a run that starts from them may change."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch import Tensor

from zoo.data.prepare import cache_folder, setting_for
from zoo.data.tokenizer import Tokenizer, restore_tokenizer
from zoo.errors import ZooError
from zoo.model import Architecture
from zoo.training import recipes
from zoo.training.checkpoints import Checkpoint
from zoo.training.recipes import Recipe

# What fine-tuning may change. Another variant can have the same weights, as moba has mha's.
TUNABLE = "routing", "rope_base", "rope_scaling", "zero_init", "attention", "attention_args"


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


def from_checkpoint(checkpoint: Checkpoint) -> Saved:
    header, recipe = checkpoint.header, checkpoint.header["recipe"]
    return Saved(
        Architecture.from_dict(header["architecture"]),
        lambda: ((k.removeprefix("model."), v) for k, v in checkpoint.tensors("state_dict")),
        lambda: restore_tokenizer(header["tokenizer"]),
        header["routed"],
        recipe["data"]["seq_len"],
        recipe["data"]["mask_documents"],
        recipe["seed_everything"],
    )


Reader = Callable[[str], Saved]
"""`zoo.interop.read`, which is handed down because training does not import it."""


def base_layer(saved: Saved, cache_dir: str | None) -> Recipe:
    """The stored model's shape and tokenizer, as a layer beneath the user's."""
    shape = saved.architecture.to_dict() | ({} if saved.routed else {"routing": None})
    layer: Recipe = {"model": shape}
    if (tokenizer := saved.tokenizer()) is not None:
        layer["data"] = {"tokenizer": setting_for(tokenizer, cache_folder(cache_dir))}
    return recipes.literal(layer)


def require_fit(
    source: str, saved: Saved, shape: Architecture, tokenizer: Tokenizer, free: Collection[str]
) -> None:
    """Refuse a tokenizer, or any setting that is not `free`, other than the stored model's."""
    if (own := saved.tokenizer()) and not own.same_as(tokenizer):
        raise ZooError(
            f"data.tokenizer is not the one that {source} was trained with. Leave it out to use "
            "the model's own. To score other text with that, use `zoo eval`."
        )
    stored = saved.architecture.to_dict()
    for key, value in shape.to_dict().items():
        if key not in free and value != stored[key]:
            raise ZooError(f"model.{key} is {value}, but {source} has {stored[key]}.")
