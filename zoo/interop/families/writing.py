"""Write a model as the plainest family that computes the same."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from zoo.attention import MLA
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.interop.families import FAMILIES, settings, tokens
from zoo.interop.families.family import Config, Family, Settings
from zoo.interop.families.links import converted
from zoo.interop.folders import CONFIG, GENERATION, write_folder
from zoo.model import Architecture, Transformer
from zoo.storage.saved import Saved


def write(
    saved: Saved, build: Callable[[Saved], Transformer], folder: Path, dtype: torch.dtype
) -> None:
    """`build` gives the model in float32, so that what is folded into a weight is rounded once."""
    saved, tokenizer = replace(saved, architecture=saved.as_it_ended), saved.tokenizer()
    shape = saved.architecture.resolved(saved.seq_len)
    if tokenizer is not None:
        tokenizer.require_fit(shape.vocab_size or 0)
        # The padding rows go: we never sample them, but others would.
        shape = replace(shape, vocab_size=tokenizer.vocab_size)
    family, config = choose(shape, tokenizer)
    links = [link.reversed() for link in family.links(family.settled(config))]

    def weights() -> Iterator[tuple[str, Tensor]]:
        ours = _plain_weights(build(saved), config["vocab_size"])
        for name, weight in converted(links, ours.items(), shape.label):
            yield name if name == "lm_head.weight" else f"model.{name}", weight.to(dtype)

    ids, type_name = tokens.special_ids(tokenizer), str(dtype).removeprefix("torch.")
    config |= ids | {"max_position_embeddings": saved.seq_len, "torch_dtype": type_name}
    files = {CONFIG: config, GENERATION: ids, **(tokens.files(tokenizer) if tokenizer else {})}
    write_folder(
        folder, {name: json.dumps(f, indent=2) + "\n" for name, f in files.items()}, weights
    )


def choose(shape: Architecture, tokenizer: Tokenizer | None) -> tuple[Family, Config]:
    """The first family whose config, read back, gives every setting of every layer."""
    layers, faults = settings.of_architecture(shape), {}
    for family in FAMILIES.values():
        if family.has_variants_of(layers) and _accepts(family, layers[0], tokenizer):
            config = family.config(layers)
            faults[family.name] = _differences(layers, family.settings(family.settled(config)))
            if not faults[family.name]:
                return family, config
    refusal = f"transformers has no model type for {shape.label}"
    if not faults:
        variants = " with ".join(shape.variants)
        raise ZooError(f"{refusal}: model.attention {variants} has no counterpart.")
    nearest = min(faults, key=lambda name: len(faults[name]))
    raise ZooError(f"{refusal}. The nearest is {nearest}, but {'; '.join(faults[nearest])}.")


def _accepts(family: Family, layer: Settings, tokenizer: Tokenizer | None) -> bool:
    """Limits that transformers puts on a family, and that its mathematics does not."""
    if family.name == "llama" and layer["d_model"] % layer["n_heads"]:
        return False
    return tokens.suits(family.name, tokenizer)


def _differences(ours: list[Settings], theirs: list[Settings]) -> list[str]:
    """For each setting that differs, its first layer."""
    found: dict[str, str] = {}
    for index, (wanted, got) in enumerate(zip(ours, theirs, strict=True)):
        for name in wanted | got:
            if (value := wanted.get(name)) != (other := got.get(name)):
                # One line tells of routing, and of whether a layer rotates.
                topic = name if name.startswith("attention_args") else name.split(".")[0]
                if name.startswith("rope_") and wanted["rope"] != got["rope"]:
                    continue
                instead = "has no counterpart" if other is None else f"would be {other}"
                found.setdefault(topic, f"model.{name} ({value} in layer {index}) {instead}")
    return list(found.values())


def _plain_weights(model: Transformer, rows: int) -> dict[str, Tensor]:
    """Those of the same model with `scale_latents` off, and only `rows` tokens."""
    weights = model.state_dict()
    for index, block in enumerate(model.blocks):
        if isinstance(layer := block.attention, MLA):
            # Not into the norms: an indexer reads the query latent before its gain.
            weights[f"blocks.{index}.attention.q_up.weight"] *= layer.q_gain
            weights[f"blocks.{index}.attention.kv_up"] *= layer.kv_gain
    for name in weights.keys() & {"embedding.weight", "head.weight"}:
        weights[name] = weights[name][:rows]
    return weights
