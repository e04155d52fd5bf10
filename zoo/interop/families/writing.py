"""Export a model to transformers, as the plainest family that computes the same logits."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.attention import MLA
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.interop.building import build
from zoo.interop.families import FAMILIES, settings, tokens
from zoo.interop.families.family import LINEAR, Config, Family, Settings
from zoo.interop.families.links import converted
from zoo.interop.folders import CONFIG, GENERATION, write_folder
from zoo.model import Architecture, Transformer
from zoo.storage.saved import Saved

# With fewer, scores often tie: a score is zero when every indexer head's product is negative.
_ENOUGH_HEADS = 16


def write(saved: Saved, folder: Path, dtype: torch.dtype) -> None:
    """The model is built in float32, so that a weight with a gain folded in is rounded once."""
    saved, tokenizer = replace(saved, architecture=saved.as_it_ended), saved.tokenizer()
    shape = saved.architecture.resolved(saved.seq_len)
    if tokenizer is not None:
        tokenizer.require_fit(shape.vocab_size or 0)
        # The padding rows go: we never sample them, but others would.
        shape = replace(shape, vocab_size=tokenizer.vocab_size)
    family, config = choose(shape, tokenizer)
    if (heads := config.get("index_n_heads", _ENOUGH_HEADS)) < _ENOUGH_HEADS:
        logging.getLogger("zoo").warning(
            "With %d indexer heads, many of dsa's scores tie at zero. transformers has no rule "
            "for ties, so it will sometimes read other tokens, and give other logits.",
            heads,
        )
    links = [link.reversed() for link in family.links(family.resolved(config))]

    def weights() -> Iterator[tuple[str, Tensor]]:
        ours = _plain_weights(build(saved), config)
        for name, weight in converted(links, ours.items(), shape.label):
            yield name if name == "lm_head.weight" else f"model.{name}", weight.to(dtype)

    generation, type_name = tokens.special_ids(tokenizer), str(dtype).removeprefix("torch.")
    if set(config.get("layer_types", ())) == {LINEAR}:
        generation["use_cache"] = False  # their cache needs a softmax layer, to count tokens
    config |= generation | {"max_position_embeddings": saved.seq_len, "torch_dtype": type_name}
    files = {CONFIG: config, GENERATION: generation}
    if tokenizer is not None:
        files |= tokens.files(tokenizer)
    texts = {name: json.dumps(contents, indent=2) + "\n" for name, contents in files.items()}
    write_folder(folder, texts, weights)


def choose(shape: Architecture, tokenizer: Tokenizer | None) -> tuple[Family, Config]:
    """The first family whose config, read back, gives every setting of every layer."""
    ours, differences = settings.of_architecture(shape), {}
    for family in FAMILIES.values():
        if family.has_variants_of(ours) and _accepts(family, ours[0], tokenizer):
            tied = {"tie_embeddings": shape.tie_embeddings and family.ties}  # or else a copy
            layers = [layer | tied for layer in ours]
            config = family.config(layers)
            differences[family.name] = _differences(
                layers, family.settings(family.resolved(config))
            )
            if not differences[family.name]:
                return family, config
    refusal = f"transformers has no model type for {shape.label}"
    if not differences:
        variants = " with ".join(shape.variants)
        raise ZooError(f"{refusal}: model.attention {variants} has no counterpart.")
    nearest = min(
        differences,
        key=lambda n: (len(differences[n]), sum(d.theirs is None for d in differences[n])),
    )
    raise ZooError(
        f"{refusal}. The nearest is {nearest}, but {'; '.join(map(str, differences[nearest]))}."
    )


def _accepts(family: Family, layer: Settings, tokenizer: Tokenizer | None) -> bool:
    """Whether transformers can load it. Two families have limits that their tables do not show."""
    if family.name == "llama" and layer["d_model"] % layer["n_heads"]:
        return False
    return tokens.suits(family.name, tokenizer)


class _Difference(NamedTuple):
    setting: str
    layer: int
    ours: object
    theirs: object

    def __str__(self) -> str:
        value = "off" if self.ours is None else self.ours
        instead = "has no counterpart" if self.theirs is None else f"would be {self.theirs}"
        return f"model.{self.setting} ({value} in layer {self.layer}) {instead}"


def _differences(ours: list[Settings], theirs: list[Settings]) -> list[_Difference]:
    """The first layer in which each setting differs, unless another difference explains it."""
    found: dict[str, _Difference] = {}
    for index, (wanted, got) in enumerate(zip(ours, theirs, strict=True)):
        names = [name for name in wanted | got if wanted.get(name) != got.get(name)]
        for cause, prefix in (("rope", "rope"), ("routing.router", "routing.")):
            if cause in names:
                names = [name for name in names if name == cause or not name.startswith(prefix)]
        for name in names:
            found.setdefault(name, _Difference(name, index, wanted.get(name), got.get(name)))
    return list(found.values())


def _plain_weights(model: Transformer, config: Config) -> dict[str, Tensor]:
    """The weights with MLA's gains folded in, and with the config's vocabulary and head."""
    weights, rows = model.state_dict(), config["vocab_size"]
    for index, block in enumerate(model.blocks):
        if isinstance(layer := block.attention, MLA):
            # Not into the norms: an indexer reads the query latent before its gain.
            weights[f"blocks.{index}.attention.q_up.weight"] *= layer.q_gain
            weights[f"blocks.{index}.attention.kv_up"] *= layer.kv_gain
    weights["embedding.weight"] = weights["embedding.weight"][:rows]
    if not config["tie_word_embeddings"]:
        weights["head.weight"] = model.head_weight.detach()[:rows]
    return weights
