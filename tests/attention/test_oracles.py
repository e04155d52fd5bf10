"""Layers whose whole models the zoo cannot load, against transformers' own, layer by layer."""

import pytest
import torch
import transformers

from tests.helpers import random_model, random_tokens

COMMON = {"vocab_size": 50, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 1}
two_sizes = pytest.mark.parametrize(
    ("d", "heads", "h", "length"), [(40, 4, 8, 29), (48, 6, 16, 70)]
)


def theirs(config, length):
    """Their first attention layer's weights, input and output."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    layer, seen = model.layers[0].self_attn, {}
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.2)

    def note(_, args, kwargs, out):
        seen.update(x=args[0] if args else kwargs["hidden_states"], out=out[0])

    layer.register_forward_hook(note, with_kwargs=True)
    with torch.no_grad():
        model(random_tokens(2, length))
    return layer.state_dict(), seen["x"], seen["out"]


def require_same(model, weights, x, want):
    block = model.blocks[0]
    own = {name for name in block.state_dict() if name.startswith(("attention.", "router."))}
    assert weights.keys() == own
    block.load_state_dict(weights, strict=False)
    got = block.attention(x, model.contexts(random_tokens(*x.shape[:2]))[0])[0]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def projections(stored):
    names = {"q": "q", "k": "k", "v": "v", "output": "o"}
    return {f"attention.{a}.weight": stored[f"{b}_proj.weight"] for a, b in names.items()}


@two_sizes
def test_a_window_with_sinks(d, heads, h, length):
    config = transformers.AutoConfig.for_model(
        "granite_swa",
        **COMMON | {"hidden_size": heads * h, "intermediate_size": 8, "sliding_window": 7},
        **{"num_attention_heads": heads, "num_key_value_heads": 2},
        **{"attention_multiplier": h**-0.5, "layer_types": ["sliding_attention"]},
    )
    stored, x, want = theirs(config, length)
    sizes = {"d_model": heads * h, "n_heads": heads, "head_dim": h}
    model = random_model("gqa", attention_args={"kv_heads": 2}, window=7, sink=True, **sizes)
    require_same(model, projections(stored) | {"attention.sink": stored["sinks"]}, x, want)


@two_sizes
def test_msa(d, heads, h, length):
    config = transformers.MiniMaxM3VLTextConfig(
        **COMMON | {"hidden_size": d, "dense_intermediate_size": 8, "mlp_layer_types": ["dense"]},
        **{"num_attention_heads": heads, "num_key_value_heads": 2, "head_dim": h},
        **{"index_n_heads": 2, "index_head_dim": h, "index_block_size": 4, "index_topk_blocks": 3},
        layer_types=["indexed_attention"],
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    )
    stored, x, want = theirs(config, length)
    weights = projections(stored)
    for name in "qk":
        weights[f"attention.{name}_norm.weight"] = 1 + stored[f"{name}_norm.weight"]
        weights[f"router.{name}_norm.weight"] = 1 + stored[f"indexer.{name}_norm.weight"]
        weights[f"router.{name}.weight"] = stored[f"indexer.{name}_proj.weight"]
    model = random_model(
        "gqa",
        **{"d_model": d, "n_heads": heads, "head_dim": h},
        attention_args={"kv_heads": 2, "qk_norm": True, "rope_dim": h // 2},
        routing={"router": "msa", "block_size": 4, "top_k": 3},
    )
    require_same(model, weights, x, want)


@two_sizes
@pytest.mark.parametrize("name", ["csa", "hca"])
def test_compressed_attention(name, d, heads, h, length):
    kind = {"csa": "compressed_sparse_attention", "hca": "heavily_compressed_attention"}[name]
    r, size = h // 2, 4 if name == "csa" else 6
    config = transformers.DeepseekV4Config(
        **COMMON | {"hidden_size": d, "moe_intermediate_size": 8, "mlp_layer_types": ["moe"]},
        **{"n_routed_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": heads},
        **{"head_dim": h, "q_lora_rank": 12, "o_groups": 2, "o_lora_rank": 10},
        **{"index_n_heads": 24, "index_head_dim": h, "index_topk": 3, "sliding_window": 5},
        **{"layer_types": [kind], "compress_rates": {kind: size}, "partial_rotary_factor": 0.5},
    )
    stored, x, want = theirs(config, length)
    # They turn neighbouring columns, and the zoo turns a head's two halves.
    order = torch.cat([torch.arange(h - r), torch.arange(h - r, h).view(-1, 2).T.flatten()])

    def halves(name, axis=0):
        weight = stored[name].movedim(axis, 0)
        return weight.unflatten(0, (-1, h))[:, order].flatten(0, 1).movedim(0, axis)

    def compressor(ours, prefix):
        return {
            f"{ours}.values.weight": halves(f"{prefix}.kv_proj.weight"),
            f"{ours}.logits.weight": halves(f"{prefix}.gate_proj.weight"),
            f"{ours}.bias": halves(f"{prefix}.position_bias", 1),
            f"{ours}.norm.weight": halves(f"{prefix}.kv_norm.weight"),
        }

    weights = compressor("compressor", "compressor") | {
        "q_down.weight": stored["q_a_proj.weight"],
        "q_norm.weight": stored["q_a_norm.weight"],
        "q_up.weight": halves("q_b_proj.weight"),
        "kv.weight": halves("kv_proj.weight"),
        "kv_norm.weight": halves("kv_norm.weight"),
        "out_down": halves("o_a_proj.weight", 1).unflatten(0, (2, -1)),
        "output.weight": stored["o_b_proj.weight"],
        "sink": stored["sinks"],
    }
    args = {"size": size, "window": 5, "q_rank": 12, "rope_dim": r, "groups": 2, "out_rank": 10}
    if name == "csa":
        args |= {"top_k": 3, "index_heads": 24}  # so many that no two scores tie at zero
        weights |= compressor("index_compressor", "compressor.indexer") | {
            "index_q.weight": halves("compressor.indexer.q_b_proj.weight"),
            "index_weights.weight": stored["compressor.indexer.scorer.weights_proj.weight"],
        }
    sizes = {"d_model": d, "n_heads": heads, "head_dim": h, "rope_base": 160_000.0}
    model = random_model(name, attention_args=args, **sizes)
    require_same(model, {f"attention.{key}": w for key, w in weights.items()}, x, want)
