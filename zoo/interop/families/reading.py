"""Read a folder that transformers saved."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from zoo.errors import ZooError, warn_once
from zoo.interop.families import FAMILIES, settings, tokens
from zoo.interop.families.family import Config, Family
from zoo.interop.families.links import converted
from zoo.interop.families.obstacles import obstacles
from zoo.interop.folders import TOKENIZER, Folder
from zoo.storage.saved import Saved

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def read(folder: Folder, config: Config) -> Saved:
    if (kind := config.get("model_type")) == "qwen3_5":
        config = _text_model(config)
    if (family := FAMILIES.get(str(config.get("model_type")))) is None:
        reasons = "; ".join(obstacles(config))
        raise ZooError(
            f"{folder.name} holds a model of type '{kind}', which zoo cannot read"
            + (f": it has {reasons}." if reasons else ".")
        )
    if found := obstacles(family.with_defaults(config), family.supported):
        raise ZooError(f"{folder.name} has {'; '.join(found)}, which zoo cannot represent.")
    try:
        config = family.resolved(config)
        shape = settings.as_architecture(family.settings(config))
    except ZooError as error:
        raise ZooError(f"{folder.name}: {error}") from error
    if not folder.has(TOKENIZER):
        warn_once(f"{folder.name} has no {TOKENIZER}. To train it, set data.tokenizer to its own.")
    links, tied = family.links(config), shape.tie_embeddings
    return Saved(
        shape,
        lambda: converted(links, _tensors(folder, family, tied), folder.name),
        lambda: tokens.read(folder, config),
        seq_len=config["max_position_embeddings"],
    )


def _text_model(config: Config) -> Config:
    """The text part of a multimodal model's config. Either level may tie the head."""
    text = config["text_config"]
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return config | text | {"model_type": "qwen3_5_text", "tie_word_embeddings": bool(tied)}


def _tensors(folder: Folder, family: Family, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """The folder's tensors, under the names that the family's table uses."""
    table = None  # a tied one may be saved under either of its names, or both
    for stored, weight in folder.weights():
        name = stored.removeprefix("model.")
        for pattern, meaning in family.aliases.items():
            name = re.sub(pattern, meaning, name)
        if re.fullmatch(family.ignored, name):
            continue
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise ZooError(f"{folder.name} has quantised weights: {stored} is {weight.dtype}.")
        if not (tied and name in (_EMBEDDING, _HEAD)):
            yield name, weight
        elif table is None:
            yield _EMBEDDING, (table := weight)
        elif not torch.equal(table, weight):
            raise ZooError(
                f"{folder.name} sets tie_word_embeddings, but its head and embedding differ."
            )
