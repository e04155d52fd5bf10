"""Llama, and the families that add a window, biases, QK norms or layers without RoPE to it."""

from dataclasses import replace

from zoo.errors import ZooError
from zoo.interop.families.family import FULL, SLIDING, Config, Family, LayerType
from zoo.interop.families.links import Link, renamed, within, zero_bias

HEADS = {
    "n_heads": "num_attention_heads",
    "head_dim": "head_dim",
    "attention_args.kv_heads": "num_key_value_heads",
}
BIAS = {"attention_args.bias": "attention_bias"}
QK_NORMS = {"q_norm": "q_norm", "k_norm": "k_norm"}
_QKV = {"q": "q_proj", "k": "k_proj", "v": "v_proj"}
_WINDOW = {"window": "sliding_window"}
_QWEN = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def heads(config: Config) -> Config:
    count = config["num_attention_heads"]
    return {
        "num_key_value_heads": config.get("num_key_value_heads") or count,
        "head_dim": config.get("head_dim") or config["hidden_size"] // count,
        "attention_bias": bool(config.get("attention_bias")),
    }


def projections(config: Config, names: dict[str, str] = _QKV) -> list[Link]:
    """Links for the named projections and the output's, with their biases if there are any."""
    links = renamed(names | {"output": "o_proj"})
    if config["attention_bias"]:
        links += [*renamed(names, "bias"), zero_bias("o_proj", config["hidden_size"])]
    return links


def _plain(config: Config) -> list[Link]:
    return within("attention", "self_attn", projections(config))


def _biased(config: Config) -> list[Link]:
    return _plain(config) + within("attention", "self_attn", renamed(_QKV, "bias"))


def _normed(config: Config) -> list[Link]:
    return _plain(config) + within("attention", "self_attn", renamed(QK_NORMS))


def _and_sliding(full: LayerType) -> dict[str, LayerType]:
    return {FULL: full, SLIDING: replace(full, keys={**full.keys, **_WINDOW})}


def _read_llama(config: Config) -> Config:
    types = config.get("layer_types") or [FULL] * config["num_hidden_layers"]
    return heads(config) | {"layer_types": types}


def _read_mistral(config: Config) -> Config:
    if config.get("layer_types"):
        raise ZooError(
            "With layer_types, transformers takes a mistral for another type, ministral."
        )
    return _read_llama(config)


def _read_windows(config: Config, sliding: list[bool]) -> Config:
    """`sliding` are the layers that have the window, if there is one and `layer_types` is unset."""
    on = config["use_sliding_window"] and config["sliding_window"] is not None
    types = config.get("layer_types") or [SLIDING if on and each else FULL for each in sliding]
    if SLIDING in types and not on:
        raise ZooError(f"layer_types has {SLIDING}, which needs use_sliding_window and a size.")
    return heads(config) | {"layer_types": types}


def _read_qwen(config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    return _read_windows(config, [index >= config["max_window_layers"] for index in layers])


def _read_smollm3(config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    flags = config.get("no_rope_layers")  # despite its name, 1 for a layer that rotates
    flags = flags or [(index + 1) % config["no_rope_layer_interval"] for index in layers]
    rotated = [bool(flags[index]) for index in layers]
    return _read_windows(config, [not each for each in rotated]) | {"_rotated": rotated}


def _write_windows(config: Config) -> Config:
    size = config.get("sliding_window")
    return {"use_sliding_window": size is not None, "sliding_window": size}


def _write_qwen(config: Config) -> Config:
    """`max_window_layers` is for readers that predate `layer_types`."""
    first = [*config["layer_types"], SLIDING].index(SLIDING)
    return _write_windows(config) | {"max_window_layers": first}


def _write_smollm3(config: Config) -> Config:
    return _write_windows(config) | {"no_rope_layers": [int(on) for on in config["_rotated"]]}


_GQA = {"attention": "gqa", "attention_args.qk_norm": False}

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    {FULL: LayerType(_GQA, HEADS | BIAS, _plain)},
    defaults={"max_position_embeddings": 2048},
    on_read=_read_llama,
    on_write=lambda config: {},
    supported=("attention_bias",),
)
MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    {FULL: LayerType(_GQA | {"attention_args.bias": False}, HEADS | _WINDOW, _plain)},
    defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    on_read=_read_mistral,
    on_write=lambda config: {"sliding_window": config.get("sliding_window")},
    supported=("sliding_window",),
)
QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    _and_sliding(LayerType(_GQA | {"attention_args.bias": True}, HEADS, _biased)),
    defaults=_QWEN,
    on_read=lambda config: _read_qwen(config) | {"attention_bias": False},  # it has no such key
    on_write=_write_qwen,
    supported=("attention_bias", "sliding_window"),
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    _and_sliding(LayerType(_GQA | {"attention_args.qk_norm": True}, HEADS | BIAS, _normed)),
    defaults=_QWEN | {"head_dim": 128},
    on_read=_read_qwen,
    on_write=_write_qwen,
    supported=("attention_bias", "sliding_window"),
)
SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    _and_sliding(LayerType(_GQA, HEADS | BIAS | {"rope": "_rotated"}, _plain)),
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000.0,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "no_rope_layer_interval": 4,
    },
    on_read=_read_smollm3,
    on_write=_write_smollm3,
    supported=("attention_bias", "sliding_window"),
)
