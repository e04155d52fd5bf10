"""Time per generated token, over a cache of random numbers.

python -m benchmarks.decoding llama deepseek untuned    # against transformers
python -m benchmarks.decoding shortcuts                 # against our own plain paths
python -m benchmarks.decoding ragged                    # unequal prompts, against the longest alone
"""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from benchmarks.race import DEVICE, DTYPES, INFERENCE, main, race
from zoo.attention import Attention
from zoo.model import Architecture, RoutingPolicy, Transformer
from zoo.model.measuring.timing import Work, decoding_step

GQA = Architecture("gqa", d_model=512, n_layers=4, n_heads=8, ffn_dim=1368, vocab_size=8192)
RANKS = {
    "kv_rank": 512,
    "q_rank": 512,
    "rope_dim": 64,
}  # DeepSeek-V3's latent, with its heads of 128
MLA = replace(GQA, attention="mla", attention_args=RANKS, head_dim=128)


def ours(shape: Architecture, batch: int, context: int, dtype: torch.dtype) -> Work:
    return decoding_step(Transformer(shape).to(DEVICE, dtype).eval(), batch, context)[0]


def theirs(shape: Architecture, batch: int, context: int, dtype: torch.dtype, static: bool) -> Work:
    import transformers

    site, args = shape.layer(0).site, shape.attention_args
    size = {
        "hidden_size": shape.d_model,
        "num_hidden_layers": shape.n_layers,
        "intermediate_size": shape.ffn_dim,
    }
    size |= {
        "num_attention_heads": shape.n_heads,
        "vocab_size": site.vocab_size,
        "max_position_embeddings": 2**20,
    }
    if shape.attention == "mla":
        config = transformers.DeepseekV3Config(
            **size,
            num_key_value_heads=shape.n_heads,
            kv_lora_rank=args["kv_rank"],
            q_lora_rank=args["q_rank"],
            qk_rope_head_dim=args["rope_dim"],
            qk_nope_head_dim=site.head_dim,
            v_head_dim=site.head_dim,
            first_k_dense_replace=shape.n_layers,
        )
    else:
        config = transformers.LlamaConfig(**size, num_key_value_heads=shape.n_heads // 4)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE).eval()
    token, first = (
        torch.ones(batch, 1, dtype=torch.long, device=DEVICE),
        transformers.DynamicCache(config=config),
    )
    cache = (
        transformers.StaticCache(config, context + 100)
        if static
        else transformers.DynamicCache(config=config)
    )
    with torch.inference_mode():
        model(token, cache=first)  # shows what this model caches
        for index, layer in enumerate(first.layers):
            noise = (
                torch.randn_like(t.expand(-1, -1, context, -1)) for t in (layer.keys, layer.values)
            )
            cache.update(*noise, index)
    return torch.inference_mode()(lambda: model(token, cache=cache).logits.argmax(-1).tolist())


def against_transformers(cases: list[tuple[Architecture, int, int]], given: Namespace) -> None:
    for shape, batch, context in cases:
        for name, dtype in DTYPES.items():
            size = shape, batch, 32 if given.tiny else context, dtype
            contenders = {
                "zoo": ours(*size),
                "transformers": theirs(*size, static=False),
                "transformers, static cache": theirs(*size, static=True),
            }
            race(
                f"{shape.attention}, d_model {shape.d_model}, {batch} × {context:,}, {name}",
                contenders,
                given,
            )


def shortcuts(given: Namespace) -> None:
    """One layer at the MLRA paper's sizes, with and without its variant's way of decoding."""
    context = 600 if given.tiny else 2**17 if DEVICE.type == "cuda" else 2**14
    layer = Architecture(
        d_model=96 if given.tiny else 3072, n_layers=1, n_heads=24, ffn_dim=8, vocab_size=50_304
    )

    def rebuilding(self: Attention, q: torch.Tensor, state: dict, ctx: object) -> torch.Tensor:
        if "k_a" not in state:
            return self.mix(q, state, ctx)
        k, v = (state[f"{x}_a"] @ state[f"{x}_b"] for x in "kv")
        return ctx.attend(q, k, v, scale=self.scale)

    for name in ("tpa", "eg_mla"):
        shape = replace(
            layer, attention=name, vocab_size=layer.vocab_size if name == "eg_mla" else 256
        )
        plain = Transformer(shape).to(DEVICE, INFERENCE).eval()
        plain.blocks[0].attention.decode = partial(rebuilding, plain.blocks[0].attention)
        contenders = {
            "zoo": ours(shape, 1, context, INFERENCE),
            "rebuilding all keys": decoding_step(plain, 1, context)[0],
        }
        race(f"{name} layer, {context:,} tokens", contenders, given)
    dense = replace(layer, vocab_size=256)
    routed = replace(dense, routing=RoutingPolicy(512, 3))
    contenders = {
        "zoo, routed": ours(routed, 1, context, INFERENCE),
        "zoo, dense": ours(dense, 1, context, INFERENCE),
    }
    race(f"moba layer, block 512, top-k 3, {context:,} tokens", contenders, given)


def ragged(given: Namespace) -> None:
    """Whole calls of `generate`: for one token, which is the prefill, and for 32."""
    long = torch.randint(256, (200 if given.tiny else 6000,)).tolist()
    small = Architecture("gqa", d_model=128, n_layers=2, n_heads=4)
    changes = {
        **{name: {"attention": name} for name in ("gqa", "moba", "hca", "gdn")},
        "mla in a window": {"attention": "mla", "window": 256},
    }
    batches = {"alone": [long], "with 31 of one token": [long] + [[n] for n in range(31)]}
    for (name, change), new in product(changes.items(), (1, 32)):
        model = Transformer(small.overridden(change).resolved(4096)).to(DEVICE).eval()
        contenders = {
            batch: partial(model.generate, prompts, new, temperature=0)
            for batch, prompts in batches.items()
        }
        race(f"{name}, {new} after a prompt of {len(long):,} tokens", contenders, given)


if __name__ == "__main__":
    other = {"d_model": 768, "n_heads": 12, "head_dim": 64, "n_layers": 3, "ffn_dim": 2048}
    narrow = {"attention_args": {"kv_rank": 256, "q_rank": 384, "rope_dim": 32}}
    parts = {
        "llama": partial(against_transformers, [(GQA, 1, 16_384), (GQA, 1, 128)]),
        "deepseek": partial(against_transformers, [(MLA, 1, 4096)]),
        "untuned": partial(
            against_transformers,
            [(replace(GQA, **other), 5, 3000), (replace(MLA, **other, **narrow), 3, 1500)],
        ),
        "shortcuts": shortcuts,
        "ragged": ragged,
    }
    main(__doc__, parts)
