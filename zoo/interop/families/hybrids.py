"""Qwen3.5, of `gdn` and gated GQA, and Kimi Linear without experts, of `kda` and unrotated MLA."""

import math

import torch
from torch import Tensor

from zoo.interop.families import deepseek, llama, rotary
from zoo.interop.families.family import FULL, LINEAR, Config, Family, LayerType
from zoo.interop.families.links import Link, gains_from_zero, renamed, within

_TAPS = {"attention_args.taps": "linear_conv_kernel_dim"}


def _convolution(config: Config, *theirs: str) -> Link:
    """Their filters are `[columns, 1, taps]`, with the present token's tap last."""
    return Link(
        [f"conv.taps.{n}" for n in range(config["linear_conv_kernel_dim"])],
        [f"{name}.weight" for name in theirs],
        lambda *filters: torch.cat(filters).flatten(1).unbind(1)[::-1],
        lambda *taps: torch.stack(taps[::-1], dim=1)[:, None].chunk(len(theirs)),
    )


# Qwen3.5


def _gdn_links(config: Config) -> list[Link]:
    names = {"qkv": "in_proj_qkv", "gate": "in_proj_z", "beta": "in_proj_b", "decay": "in_proj_a"}
    links = [
        *renamed(names | {"norm": "norm", "output": "out_proj"}),
        _convolution(config, "conv1d"),
        Link(["a_log", "dt_bias"], ["A_log", "dt_bias"]),
    ]
    return within("attention", "linear_attn", links)


def _gated_links(config: Config) -> list[Link]:
    """Their `q_proj` holds each head's query and then its gate."""
    h = config["head_dim"]

    def apart(rows: Tensor) -> list[Tensor]:
        return [part.flatten(0, 1) for part in rows.unflatten(0, (-1, 2, h)).unbind(1)]

    def joined(*parts: Tensor) -> list[Tensor]:
        return [torch.stack([part.unflatten(0, (-1, h)) for part in parts], dim=1).flatten(0, 2)]

    def query_bias(bias: Tensor) -> list[Tensor]:
        query, gate = apart(bias)
        if gate.any():
            raise ValueError("the output gate cannot have biases that are not zero")
        return [query]

    links = [
        Link(["q.weight", "output_gate.weight"], ["q_proj.weight"], apart, joined),
        *llama.projections(config, {"k": "k_proj", "v": "v_proj"}),
        *gains_from_zero(llama.QK_NORMS),
    ]
    if config["attention_bias"]:
        links.append(Link(["q.bias"], ["q_proj.bias"], query_bias, lambda b: joined(b, 0 * b)))
    return within("attention", "self_attn", links)


def _read_qwen(config: Config) -> Config:
    layers, every = range(config["num_hidden_layers"]), config["full_attention_interval"]
    types = config.get("layer_types") or [LINEAR if (n + 1) % every else FULL for n in layers]
    turned = int(config["head_dim"] * (rotary.parameters(config)["partial_rotary_factor"] or 1))
    partial = None if turned == config["head_dim"] else turned
    return llama.heads(config) | {"layer_types": types, "_rope_dim": partial}


def _write_qwen(config: Config) -> Config:
    share = 1.0
    if turned := config.get("_rope_dim"):
        share = turned / config["head_dim"]
        if int(config["head_dim"] * share) < turned:  # they round down
            share = math.nextafter(share, 1)
    return {"partial_rotary_factor": share}


QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    {
        FULL: LayerType(
            {"attention": "gqa", "attention_args.qk_norm": True, "output_gate": True},
            llama.HEADS | llama.BIAS | {"attention_args.rope_dim": "_rope_dim"},
            _gated_links,
        ),
        LINEAR: LayerType(
            {"attention": "gdn", "rope": False},
            {
                "n_heads": "linear_num_value_heads",
                "attention_args.key_heads": "linear_num_key_heads",
                "attention_args.key_dim": "linear_key_head_dim",
                "attention_args.value_dim": "linear_value_head_dim",
                **_TAPS,
            },
            _gdn_links,
        ),
    },
    defaults={
        "max_position_embeddings": 32_768,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    on_read=_read_qwen,
    on_write=_write_qwen,
    supported=("attention_bias", "partial_rotary_factor"),
    norms=gains_from_zero,
    aliases={r"^language_model\.": ""},
    ignored=r"(visual|mtp)\..*",  # images, and drafts of further tokens
)


# Kimi Linear

_LINEAR_CONFIG = {  # the published spelling: the one that transformers gives it
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_NUMBERED = {"full_attn_layers": FULL, "kda_layers": LINEAR}  # lists of layers, counted from 1


def _kda_links(config: Config) -> list[Link]:
    gates = {"decay_down": "f_a", "decay_up": "f_b", "gate_down": "g_a", "gate_up": "g_b"}
    projections = {ours: f"{theirs}_proj" for ours, theirs in gates.items()}
    qkv = [f"{name}_proj.weight" for name in "qkv"]
    links = [
        *renamed(projections | {"beta": "b_proj", "norm": "o_norm", "output": "o_proj"}),
        Link(["qkv.weight"], qkv, lambda *parts: [torch.cat(parts)], lambda rows: rows.chunk(3)),
        _convolution(config, "q_conv1d", "k_conv1d", "v_conv1d"),
        Link(["a_log"], ["A_log"], lambda a: [a.flatten()], lambda a: [a.view(1, 1, -1, 1)]),
        Link(["dt_bias"], ["dt_bias"]),
    ]
    return within("attention", "self_attn", links)


def _read_kimi(config: Config) -> Config:
    given, layers = config.get("linear_attn_config") or {}, range(config["num_hidden_layers"])
    types: list[str | None] = [FULL if n and n % 4 == 0 else LINEAR for n in layers]
    if given.keys() >= _NUMBERED.keys():
        named = {number - 1: kind for key, kind in _NUMBERED.items() for number in given[key]}
        types = [named.get(n) for n in layers]
    return {
        **deepseek.read_latents(config),
        **{key: given[theirs] for theirs, key in _LINEAR_CONFIG.items() if theirs in given},
        "layer_types": config.get("layer_types") or types,
        "max_position_embeddings": config.get("model_max_length")
        or config["max_position_embeddings"],
        "rope_interleave": False,  # nothing is rotated, so no order of rows is better
    }


def _write_kimi(config: Config) -> Config:
    linear = {theirs: config[key] for theirs, key in _LINEAR_CONFIG.items() if key in config}
    for key, kind in _NUMBERED.items():
        linear[key] = [n for n, name in enumerate(config["layer_types"], 1) if name == kind]
    latents = deepseek.write_latents({"num_attention_heads": 32} | config)
    return latents | {"linear_attn_config": linear, "mla_use_nope": True}


KIMI_LINEAR = Family(
    "kimi_linear",
    "KimiLinearForCausalLM",
    {
        FULL: LayerType(deepseek.MLA | {"rope": False}, deepseek.LATENTS, deepseek.latent_links),
        LINEAR: LayerType(
            {"attention": "kda", "rope": False},
            {"n_heads": "linear_num_heads", "head_dim": "linear_head_dim", **_TAPS},
            _kda_links,
        ),
    },
    defaults={
        **deepseek.WIDTHS,
        "max_position_embeddings": 1_048_576,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    on_read=_read_kimi,
    on_write=_write_kimi,
    supported=deepseek.EXPERTS,
    ties=False,
    aliases={r"\.block_sparse_moe\.": ".mlp."},  # transformers saves dense layers so too
)
