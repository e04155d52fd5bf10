"""Read the checkpoints of the MLRA authors (Liu et al., 2026, arXiv 2603.02188).

Their config does not name the variant, so it is inferred from the tensors' names and shapes.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.model import Architecture
from zoo.storage.saved import Saved

_GPT2_VOCABULARY = 50_257
_IN_BLOCK = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.c_fc1": "ffn.gate",
    "mlp.c_fc2": "ffn.up",
    "mlp.c_proj": "ffn.output",
}
_IN_ATTENTION = {
    **{"c_q": "q", "c_k": "k", "c_v": "v", "c_proj": "output"},
    **{"c_gated": "output_gate", "gated_proj": "output_gate"},
    **{"q_layernorm": "q_norm", "w_q": "q_up", "kv_proj": "kv", "W_rope_k": "k_rope"},
    **{f"c_qkv.W_{factor}_{x}": f"{x}.{factor.lower()}" for factor in "AB" for x in "qkv"},
    **{"q_a_proj": "q_down", "q_a_layernorm": "q_norm", "q_b_proj": "q_up"},
    "kv_a_proj_with_mqa": "kv_down",
}
# By the number of latents, and how many of them each head reads.
_LATENT_VARIANTS = {(1, 1): "mla", (2, 1): "gla2", (4, 1): "gla4", (4, 2): "mlra2", (4, 4): "mlra4"}


def read(config: Mapping[str, Any], weights: dict[str, Tensor]) -> Saved:
    try:
        first = _attention_weights(weights, 0)
        name, args, head_dim = _infer(config, first)
        tied = torch.equal(
            weights["transformer.wte.weight"],
            weights.get("lm_head.weight", weights["transformer.wte.weight"]),
        )
        architecture = Architecture(
            attention=name,
            attention_args=args,
            output_gate="attention.output_gate.weight" in first,
            d_model=config["n_embd"],
            n_layers=config["n_layer"],
            n_heads=config["n_head"],
            head_dim=head_dim,
            ffn_dim=config["intermediate_size"],
            vocab_size=config["vocab_size"],
            tie_embeddings=tied,
        )
    except KeyError as error:
        raise ZooError(f"This is not one of the MLRA authors' models: it lacks {error}.") from error
    message = f"Read as {architecture.label}."
    if name in _LATENT_VARIANTS.values():
        message += (
            " Its latents are taken to be scaled; for a no-scaling ablation, which looks the same, "
            "pass attention_args={'scale_latents': False}."
        )
    logging.getLogger("zoo").warning(message)

    def tokenizer() -> Tokenizer | None:
        fits = config["vocab_size"] >= _GPT2_VOCABULARY
        return load_tokenizer("openai-community/gpt2") if fits else None

    return Saved(architecture, lambda: _renamed(weights, architecture), tokenizer)


def _infer(
    config: Mapping[str, Any], first: Mapping[str, Tensor]
) -> tuple[str, dict[str, int], int]:
    """The variant, its options and the head width, from the first layer's attention weights."""
    heads = config["n_head"]
    if (up := first.get("attention.kv_up")) is not None:
        h = config["qk_nope_head_dim"]
        args = {
            "kv_rank": config["kv_lora_rank"],
            "q_rank": config["q_lora_rank"],
            "rope_dim": config["qk_rope_head_dim"],
        }
        return _LATENT_VARIANTS[len(up), len(up) * up.size(1) // (2 * h * heads)], args, h
    h = config["head_dim"]
    if "attention.q.a.weight" in first:
        return "tpa", {"q_rank": config["q_rank"], "kv_rank": config["rank"]}, h
    if "attention.q_up.weight" in first:
        return "mfa", {"width": h, "q_rank": config["share_q_dim"]}, h // 2
    if "attention.kv.weight" in first:
        kv_heads = len(first["attention.kv.weight"]) // h
        return "gta", {"kv_heads": kv_heads, "rope_dim": len(first["attention.k_rope.weight"])}, h
    kv_heads = len(first["attention.k.weight"]) // h
    if kv_heads in (heads, 1):
        return "mha" if kv_heads == heads else "mqa", {}, h
    return "gqa", {"kv_heads": kv_heads}, h


def _attention_weights(weights: Mapping[str, Tensor], layer: int) -> dict[str, Tensor]:
    prefix = f"transformer.h.{layer}.attn."
    theirs = {k.removeprefix(prefix): w for k, w in sorted(weights.items()) if k.startswith(prefix)}
    names = _IN_ATTENTION | ({"c_q": "q_down"} if "w_q.weight" in theirs else {})
    ours, gains, ups = {}, [], []
    for key, weight in theirs.items():
        if key.startswith("kv_a_layernorm"):
            gains.append(weight)
        elif key.startswith("kv_b_proj"):
            ups += [weight] if key.endswith(".weight") else list(weight.mT)
        else:
            module, _, leaf = key.rpartition(".")
            ours[f"attention.{names.get(module, module)}.{leaf}"] = weight
    if ups:
        ours |= {"attention.kv_norm.weight": torch.cat(gains), "attention.kv_up": torch.stack(ups)}
    return ours


def _renamed(weights: Mapping[str, Tensor], shape: Architecture) -> Iterator[tuple[str, Tensor]]:
    outer = {
        "transformer.wte.weight": "embedding.weight",
        "layernorm.weight": "norm.weight",
        "lm_head.weight": "head.weight",
    }
    for key, weight in weights.items():
        match = re.fullmatch(r"transformer\.h\.(\d+)\.(.+)\.weight", key)
        if match and match[2] in _IN_BLOCK:
            yield f"blocks.{match[1]}.{_IN_BLOCK[match[2]]}.weight", weight
        elif ".attn." not in key and not (key == "lm_head.weight" and shape.tie_embeddings):
            yield outer.get(key, key), weight  # a name that we do not know is refused on loading
    for layer in range(shape.n_layers):
        for key, weight in _attention_weights(weights, layer).items():
            yield f"blocks.{layer}.{key}", weight
