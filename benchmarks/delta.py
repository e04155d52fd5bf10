"""The delta-rule variants against transformers' Qwen3.5 and Kimi Linear, without experts.

python -m benchmarks.delta gdn kda untuned    # training steps: clipped, fused AdamW
python -m benchmarks.delta decoding           # a step's time and memory, as the context grows
"""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.race import DEVICE, main, mixed_precision, race
from benchmarks.training import SMALL, zoo_step
from zoo.model import Architecture, Transformer
from zoo.model.measuring.timing import Work, decoding_step

GDN, KDA = replace(SMALL, attention="gdn"), replace(SMALL, attention="kda")
STEPS = {
    "gdn": [(GDN, 4, 1024)],
    "kda": [(KDA, 4, 1024)],
    "untuned": [
        (replace(GDN, d_model=192, n_heads=6, n_layers=3, ffn_dim=512), 12, 200),
        (replace(GDN, d_model=384, n_heads=3, n_layers=2, ffn_dim=1024), 1, 3000),
    ],
}


def their_config(shape: Architecture) -> Any:
    import transformers

    site, layers = shape.layer(0).site, shape.n_layers
    size = {
        "hidden_size": shape.d_model,
        "num_hidden_layers": layers,
        "intermediate_size": shape.ffn_dim,
        "vocab_size": site.vocab_size,
        "layer_types": ["linear_attention"] * layers,
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    size |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    if shape.attention == "kda":
        return transformers.KimiLinearConfig(
            **size,
            linear_num_heads=site.n_heads,
            linear_head_dim=site.head_dim,
            mlp_layer_types=["dense"] * layers,
        )
    return transformers.Qwen3_5TextConfig(
        **size,
        linear_num_key_heads=site.n_heads,
        linear_num_value_heads=site.n_heads,
        linear_key_head_dim=site.head_dim,
        linear_value_head_dim=site.head_dim,
    )


def their_step(shape: Architecture, batch: int, length: int, compiled: bool) -> Work:
    import transformers

    config = their_config(shape)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()
    tokens, targets = torch.randint(config.vocab_size, (2, batch, length), device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if compiled:  # by layer, as ours is: each unrolls its chunks, which is slow to compile
        for layer in model.model.layers:
            layer.compile(dynamic=False)

    def step() -> None:
        with mixed_precision():
            loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def steps(part: str, given: Namespace) -> None:
    for shape, batch, length in STEPS[part]:
        if given.tiny:
            shape, batch, length = replace(shape, n_layers=1), 1, 16
        torch.compiler.reset()
        contenders = {
            "zoo": zoo_step(shape, batch, length, compiled=True),
            "zoo, not compiled": zoo_step(shape, batch, length, compiled=False),
            "transformers": their_step(shape, batch, length, compiled=True),
            "transformers, not compiled": their_step(shape, batch, length, compiled=False),
        }
        size = f"{shape.n_layers} × {shape.d_model}, heads of {shape.layer(0).site.head_dim}"
        title = f"{shape.attention}, {size}, {batch} × {length:,} tokens"
        race(title, contenders, given, rates={"tokens/s": batch * length})


def decoding(given: Namespace) -> None:
    for shape in GDN, KDA:
        model, contenders = Transformer(shape).to(DEVICE).eval(), {}
        for context in (16, 64) if given.tiny else (128, 16_384, 1_048_576):
            step, cache = decoding_step(model, 1, context)
            contenders[f"{context:,}: {cache.nbytes / 1024:,.0f} KiB cached"] = step
        race(f"{shape.attention}, a decoding step after so many tokens", contenders, given)


if __name__ == "__main__":
    main(__doc__, {part: partial(steps, part) for part in STEPS} | {"decoding": decoding})
