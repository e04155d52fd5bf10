"""A stored model of any format, and what a run that starts from it may change."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.data.tokenizer import Tokenizer, restore_tokenizer
from zoo.errors import ZooError
from zoo.model import Architecture
from zoo.model.layer import Layer
from zoo.storage.checkpoints import Checkpoint

# What fine-tuning may change. Another variant can have the same weights, as moba has mha's.
TUNABLE = (
    *("routing", "window", "rope", "rope_base", "rope_scaling", "zero_init"),
    *("attention", "attention_args", "layers"),
)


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

    @property
    def as_it_ended(self) -> Architecture:
        """The architecture at its last step: past any router's warm-up, and past `full_after`."""
        return self.architecture.warmed_up() if self.routed else self.architecture.without_routing()

    def weights_for(self, architecture: Architecture) -> Iterable[tuple[str, Tensor]]:
        """The weights, less those of any router that `architecture` replaces with another."""
        pairs = zip(self.architecture.all_layers(), architecture.all_layers(), strict=True)
        replaced = tuple(
            f"blocks.{old.site.layer}.router."
            for old, new in pairs
            if old.routing and new.routing and not new.has_router_of(old)
        )
        return (each for each in self.weights() if not each[0].startswith(replaced))

    def digest(self) -> str:
        """A hash of the weights' values, whatever their file, format or order."""
        each = [
            (name, hashlib.sha256(weight.to(torch.float32).contiguous().numpy().data).hexdigest())
            for name, weight in self.weights()
        ]
        return hashlib.sha256(repr(sorted(each)).encode()).hexdigest()[:16]


def from_checkpoint(checkpoint: Checkpoint) -> Saved:
    header, recipe = checkpoint.header, checkpoint.header["recipe"]
    return Saved(
        Architecture.from_dict(header["architecture"]),
        checkpoint.weights,
        lambda: header["tokenizer"] and restore_tokenizer(header["tokenizer"]),
        header["routed"],
        recipe["data"]["seq_len"],
        recipe["data"]["mask_documents"],
        recipe["seed_everything"],
    )


def require_same_architecture(
    source: str, stored: Architecture, architecture: Architecture, free: Collection[str]
) -> None:
    before = stored.to_dict()
    for key, value in architecture.to_dict().items():
        if key not in free and value != before[key]:
            raise ZooError(f"model.{key} is {value}, but {source} has {before[key]}.")


def require_same_weights(source: str, stored: Architecture, architecture: Architecture) -> None:
    """Refuse a design that the stored weights do not fit, without reading them."""
    if (stored.d_model, stored.n_layers) != (architecture.d_model, architecture.n_layers):
        return  # no conversion would help
    for old, new in zip(stored.all_layers(), architecture.all_layers(), strict=True):
        if old != new and _weight_shapes(old, new) != _weight_shapes(new, old):
            raise ZooError(
                f"Layer {old.site.layer} of {source} is {old.label}, whose weights do not fit "
                f"{new.label}. Use zoo convert, or add --config convert to zoo fit."
            )


def _weight_shapes(layer: Layer, other: Layer) -> list[dict[str, torch.Size]]:
    """A router counts only if both layers have it. Any other starts afresh."""
    same = layer.has_router_of(other)
    with torch.device("meta"):
        attention = layer.build_attention()
        parts = attention, layer.build_conv(""), layer.build_router(attention) if same else None
    return [
        {k: v.shape for k, v in part.state_dict().items()} for part in parts if part is not None
    ]


def require_same_tokenizer(source: str, stored: Tokenizer | None, given: Tokenizer) -> None:
    if stored is not None and not stored.same_as(given):
        raise ZooError(
            f"data.tokenizer is not the one that {source} was trained with. Leave it out to use "
            "the model's own. To score other text with that, use `zoo eval`."
        )
