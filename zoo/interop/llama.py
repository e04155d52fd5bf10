"""Llama-family checkpoints, as the transformers library saves them.

Many other model types have the same tensor names and differ only in their code, so a type is read
only if it is known to compute what the zoo does.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zoo.attention.rope import RopeScaling
from zoo.data.tokenizer import JsonTokenizer, Tokenizer
from zoo.errors import ZooError
from zoo.interop.folders import GENERATION, TOKENIZER, Folder
from zoo.model import Architecture
from zoo.storage.saved import Saved

Config = Mapping[str, Any]

DEFAULTS: dict[str, Config] = {  # by model type: what transformers assumes for an absent key
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
}
_FEATURES: dict[str, Config] = {  # what the zoo lacks: the keys for it, and their harmless values
    "biases": {"attention_bias": False, "mlp_bias": False, "bias": False},
    "a sliding window": {"sliding_window": None},
    "an activation other than SiLU": {"hidden_act": "silu", "hidden_activation": "silu"},
    "partial rotary embeddings": {"partial_rotary_factor": 1},
    "interleaved rotary embeddings": {"rope_interleaved": False},
    "attention that is not causal": {"is_causal": True},
    "QK norms": {"qk_norm": False, "use_qk_norm": False, "qk_layernorm": False},
    "experts": {"num_experts": 0, "num_local_experts": 0, "n_routed_experts": 0},
    "multipliers": {
        "attention_multiplier": None,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    },
}
_IMPLIED_BY_TYPE = {"qwen2": "biases", "qwen3": "QK norms", "olmo2": "QK norms"}
_OUTSIDE_BLOCKS = {"embed_tokens": "embedding", "norm": "norm", "lm_head": "head"}
_IN_BLOCK = {
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.q",
    "self_attn.k_proj": "attention.k",
    "self_attn.v_proj": "attention.v",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn.gate",
    "mlp.up_proj": "ffn.up",
    "mlp.down_proj": "ffn.output",
}


def read(folder: Folder, config: Config) -> Saved:
    config = {**DEFAULTS[config["model_type"]], **config}
    if found := obstacles(config):
        raise ZooError(f"{folder.name} has {'; '.join(found)}, which zoo cannot represent.")
    shape = _architecture(config)
    if not folder.has(TOKENIZER):
        logging.getLogger("zoo").warning(
            "%s has no %s. To train it, set data.tokenizer to its own.", folder.name, TOKENIZER
        )
    return Saved(
        shape,
        lambda: _weights(folder, shape.tie_embeddings),
        lambda: _tokenizer(folder, config),
        seq_len=config["max_position_embeddings"],
    )


def obstacles(config: Config) -> list[str]:
    """What the config asks for that the zoo's transformer does not compute."""
    settings = {**config, **_rope(config)}
    if config.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    found = [
        f"{feature} ({key}: {json.dumps(settings[key])})"
        for feature, harmless in _FEATURES.items()
        for key, value in harmless.items()
        if settings.get(key) not in (None, value)
    ]
    if settings["rope_type"] not in ("default", "linear", "llama3"):
        found.append(f"RoPE of type '{settings['rope_type']}'")
    if config.get("quantization_config"):
        found.append("quantised weights (quantization_config)")
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        found.append("modelling code of its own (auto_map)")
    if implied := _IMPLIED_BY_TYPE.get(str(config.get("model_type"))):
        found.append(implied)
    return found


def _rope(config: Config) -> dict[str, Any]:
    """The settings from transformers 5's `rope_parameters`, or from the keys that preceded it."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layer = any(isinstance(value, dict) for value in given.values())
    return {
        "rope_type": "per layer" if by_layer else given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10_000),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **given,
        **{key: config[key] for key in config.keys() & {"original_max_position_embeddings"}},
    }


def _architecture(config: Config) -> Architecture:
    heads, rope = config["num_attention_heads"], _rope(config)
    kv_heads = config.get("num_key_value_heads") or heads
    scaling = None
    if rope["rope_type"] == "linear":
        scaling = RopeScaling(rope["factor"])
    elif rope["rope_type"] == "llama3":
        turns = rope["low_freq_factor"], rope["high_freq_factor"]
        scaling = RopeScaling(rope["factor"], rope["original_max_position_embeddings"], *turns)
    return Architecture(
        attention="mha" if kv_heads == heads else "gqa",
        attention_args={} if kv_heads == heads else {"kv_heads": kv_heads},
        d_model=config["hidden_size"],
        n_layers=config["num_hidden_layers"],
        n_heads=heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        ffn_dim=config["intermediate_size"],
        vocab_size=config["vocab_size"],
        rope_base=float(rope["rope_theta"]),
        rope_scaling=scaling,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tie_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _weights(folder: Folder, tied: bool) -> Iterator[tuple[str, Tensor]]:
    table = None  # a tied one may be saved under either of its names, or both
    for theirs, weight in folder.weights():
        if theirs.endswith("rotary_emb.inv_freq"):  # old files hold what the config implies
            continue
        if (ours := _our_name(theirs)) is None:
            raise ZooError(f"{folder.name} has a tensor that zoo cannot place: {theirs}.")
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise ZooError(f"{folder.name} has quantised weights: {theirs} is {weight.dtype}.")
        if not (tied and ours in ("embedding.weight", "head.weight")):
            yield ours, weight
        elif table is None:
            yield "embedding.weight", (table := weight)
        elif not torch.equal(table, weight):
            raise ZooError(
                f"{folder.name} sets tie_word_embeddings, but its head and embedding differ."
            )


def _our_name(theirs: str) -> str | None:
    match = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.weight", theirs)
    if match is None:
        return None
    layer, part = match.groups()
    prefix, names = (f"blocks.{layer}.", _IN_BLOCK) if layer else ("", _OUTSIDE_BLOCKS)
    return f"{prefix}{names[part]}.weight" if part in names else None


def _tokenizer(folder: Folder, config: Config) -> Tokenizer | None:
    if not folder.has(TOKENIZER):
        return None
    source, spec = folder.text(TOKENIZER), folder.settings(TOKENIZER)
    if _drop_spare_tokens(spec, config["vocab_size"]):
        source = json.dumps(spec)
    generation = folder.settings(GENERATION) if folder.has(GENERATION) else {}
    named = [config.get("eos_token_id"), generation.get("eos_token_id")]
    ids = [i for each in named for i in (each if isinstance(each, list) else [each])]
    # Some configs keep the library's default id, which in their vocabulary is ordinary text.
    special = {token["id"] for token in spec.get("added_tokens", ()) if token["special"]}
    ends = [i for i in dict.fromkeys(ids) if i is not None and i in special]
    eos_id, bos_id = ends[0] if ends else None, _first_id(spec.get("post_processor") or {})
    return JsonTokenizer(folder.name, source, eos_id, bos_id, ends[1:])


def _drop_spare_tokens(spec: dict[str, Any], rows: int) -> bool:
    """Remove special tokens beyond the embedding, such as a late `<pad>`: no text needs them."""
    added = spec.get("added_tokens", ())
    spare = {token["content"] for token in added if token["special"] and token["id"] >= rows}
    spec["added_tokens"] = [token for token in added if token["content"] not in spare]
    if isinstance(vocab := spec.get("model", {}).get("vocab"), dict):
        spec["model"]["vocab"] = {token: i for token, i in vocab.items() if token not in spare}
    return bool(spare)


def _first_id(processor: Config) -> int | None:
    """The token that a tokenizer puts before any text. Configs name one even where it does not."""
    for step in processor.get("processors", [processor]):
        if step.get("type") == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            return step["special_tokens"][step["single"][0]["SpecialToken"]["id"]]["ids"][0]
    return None
