"""Prefill with DeepSeek Sparse Attention, against transformers' DeepSeek-V3.2.

python -m benchmarks.sparse prefill untuned
python -m benchmarks.sparse routers    # each router against our own dense layer
"""

from argparse import Namespace
from functools import partial

import torch

from benchmarks.race import DEVICE, DTYPES, main, race
from zoo.model import Architecture, Transformer
from zoo.model.measuring import timing

RANKS = {"kv_rank": 128, "q_rank": 128, "rope_dim": 32}


def prefill(heads: int, length: int, top_k: int, given: Namespace) -> None:
    """One layer, with heads of 64, and an indexer of four such heads."""
    import transformers

    length, d_model = 300 if given.tiny else length, heads * 64
    routing = {"router": "dsa", "top_k": top_k, "router_args": {"heads": 4, "width": 64}}
    sizes = {"d_model": d_model, "n_heads": heads, "n_layers": 1, "ffn_dim": 2 * d_model}
    design = Architecture("mla", RANKS, routing, **sizes)
    config = transformers.DeepseekV32Config(
        **{"hidden_size": d_model, "intermediate_size": 2 * d_model, "num_hidden_layers": 1},
        **{"num_attention_heads": heads, "num_key_value_heads": heads, "vocab_size": 256},
        **{"kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 32},
        **{"qk_nope_head_dim": 64, "v_head_dim": 64, "mlp_layer_types": ["dense"]},
        **{"index_n_heads": 4, "index_head_dim": 64, "index_topk": top_k},
    )
    tokens = torch.randint(256, (1, length), device=DEVICE)
    for dtype in DTYPES.values():
        ours = Transformer(design).to(DEVICE, dtype).eval()
        theirs = (
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE).eval()
        )

        @torch.inference_mode()
        def peer(model: torch.nn.Module = theirs) -> list[int]:
            return model(tokens, logits_to_keep=1).logits.argmax(dim=-1).tolist()

        contenders = {"zoo": timing.prefill(ours, 1, length), "transformers": peer}
        race(f"{heads} heads, top-{top_k} of {length:,}, {dtype}", contenders, given)


def routers(given: Namespace) -> None:
    """One GQA layer that reads a quarter of the keys, with its indexer and that one's loss."""
    length = 256 if given.tiny else 2048
    blocks = {"block_size": 32, "top_k": length // 128}
    policies = {
        "dense": None,
        "moba": blocks,
        "msa": blocks | {"router": "msa"},
        "dsa": {"router": "dsa", "top_k": length // 4},
    }
    sizes = {"d_model": 256, "n_heads": 4, "n_layers": 1, "ffn_dim": 8}
    designs = {name: Architecture("gqa", routing=each, **sizes) for name, each in policies.items()}
    for dtype in DTYPES.values():
        steps, prefills = {}, {}
        for name, design in designs.items():
            steps[name] = timing.training_step(Transformer(design).to(DEVICE), 1, length, dtype)
            prefills[name] = timing.prefill(Transformer(design).to(DEVICE, dtype).eval(), 1, length)
        race(f"A training step of {length:,} tokens, {dtype}", steps, given)
        race(f"A prefill of {length:,} tokens, {dtype}", prefills, given)


if __name__ == "__main__":
    parts = {"prefill": partial(prefill, 4, 16_384, 256), "untuned": partial(prefill, 6, 5000, 100)}
    main(__doc__, parts | {"routers": routers})
