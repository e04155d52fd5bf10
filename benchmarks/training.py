"""Whole training steps against litgpt's model: default precision, compiled, clipped, fused AdamW.

pip install --no-deps litgpt
python -m benchmarks.training mha mla vocabulary untuned
python -m benchmarks.training study branches    # these need no litgpt, and are not compiled
python -m benchmarks.training gpt2 layers    # for a GPU
"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.race import DEVICE, DTYPE, main, mixed_precision, race
from zoo import kernels
from zoo.model import Architecture, Transformer
from zoo.model.measuring.cost import measure
from zoo.model.measuring.timing import Work, peak_flops, training_step
from zoo.model.optimizers import Optimization

SMALL = Architecture(d_model=256, n_layers=4, n_heads=4, ffn_dim=688, zero_init=False)
RANKS = {"kv_rank": 128, "q_rank": 128, "rope_dim": 32}
GPT2 = replace(SMALL, d_model=768, n_layers=12, n_heads=12, ffn_dim=2048, vocab_size=50_304)
STEPS = {
    "mha": [(SMALL, 4, 1024)],
    "mla": [(replace(SMALL, attention="mla", attention_args=RANKS), 4, 1024)],
    "vocabulary": [(replace(SMALL, vocab_size=50_304), 2, 1024)],
    "untuned": [
        (replace(SMALL, d_model=192, n_heads=6, n_layers=3, ffn_dim=512, vocab_size=8192), 12, 200),
        (replace(SMALL, d_model=384, n_heads=6, n_layers=2, ffn_dim=1024), 1, 3000),
    ],
    "gpt2": [(GPT2, 32, 1024)],
}


def litgpt_step(shape: Architecture, batch: int, length: int, chunk: int) -> Work:
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    site, latent = shape.layer(0).site, None
    if args := shape.attention_args:
        latent = {
            "q_lora_rank": args["q_rank"],
            "kv_lora_rank": args["kv_rank"],
            "qk_rope_head_dim": args["rope_dim"],
        }
        latent |= {"qk_nope_head_dim": site.head_dim, "v_head_dim": site.head_dim}
    config = Config(
        block_size=length,
        n_layer=shape.n_layers,
        n_embd=shape.d_model,
        n_head=shape.n_heads,
        padded_vocab_size=site.vocab_size,
        intermediate_size=shape.ffn_dim,
        latent_attention=latent,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
    )
    with DEVICE:
        model = GPT(config)
        tokens, targets = torch.randint(site.vocab_size, (2, batch, length))
    model.apply(model._init_weights)
    model.transformer.wte.weight = model.lm_head.weight
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss() -> torch.Tensor:
        return chunked_cross_entropy(model(tokens, lm_head_chunk_size=chunk), targets, chunk)

    compiled = torch.compile(loss, dynamic=False)

    def step() -> None:
        with mixed_precision():
            value = compiled()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def zoo_step(shape: Architecture, batch: int, length: int, compiled: bool) -> Work:
    model = Transformer(shape).to(DEVICE)
    if compiled:
        model.compile_blocks()
    return training_step(model, batch, length, DTYPE)


def steps(part: str, given: Namespace) -> None:
    for shape, batch, length in STEPS[part]:
        if given.tiny:
            shape, batch, length = replace(shape, n_layers=1, vocab_size=256), 1, 16
        torch.compiler.reset()
        contenders = {
            "zoo": zoo_step(shape, batch, length, compiled=True),
            "zoo, not compiled": zoo_step(shape, batch, length, compiled=False),
            "litgpt": litgpt_step(shape, batch, length, chunk=0),
        }
        if shape.layer(0).site.vocab_size > 10_000:
            contenders["litgpt, chunked loss"] = litgpt_step(shape, batch, length, chunk=256)
        size = f"{shape.n_layers} × {shape.d_model}, vocabulary {shape.layer(0).site.vocab_size:,}"
        title = f"{shape.attention}, {size}, {batch} × {length:,} tokens"
        race(title, contenders, given, rates={"tokens/s": batch * length})


def study(given: Namespace) -> None:
    """A study's step, as a share of the matrix peak. Give it one thread, as a study does."""
    shape, batch, length = Architecture(d_model=96, n_layers=2, n_heads=8), 16, 128
    model = Transformer(shape).to(DEVICE)
    optimizer = Optimization(name="muon").build(model, DTYPE)
    tokens, targets = torch.randint(model.vocab_size, (2, batch, length), device=DEVICE)

    def step() -> None:
        with mixed_precision():
            total = model(tokens, None, targets).total
        (total / targets.numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    flops = measure(shape, length).flops_per_token * batch * length
    share = 100 * flops / peak_flops(DEVICE, DTYPE)
    race("2 × 96, 8 heads, 16 × 128 tokens", {"zoo": step}, given, rates={"% of peak": share})


def branches(given: Namespace) -> None:
    batch, length = (1, 16) if given.tiny else (8, 512)
    shape = Architecture(d_model=256, n_layers=4, n_heads=8)
    contenders = {
        name: zoo_step(replace(shape, attention=name), batch, length, compiled=False)
        for name in ("mha", "mlra4")
    }
    race(f"4 × 256, {batch} × {length} tokens", contenders, given)


def by_branch(
    heads: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: object
) -> torch.Tensor:
    """One of PyTorch's calls for each branch, on joined keys."""
    parts = zip(*(x.split(heads, dim=2) for x in (q, k, v)), strict=True)
    outs = [kernels.attention(*part, **options | {"kernel": "torch"}) for part in parts]
    return torch.cat(outs, dim=2) if len(outs) > 1 else outs[0]


def layer_passes(
    name: str, d_model: int, heads: int, batch: int, length: int
) -> Iterator[tuple[str, Work]]:
    model = Transformer(
        Architecture(name, d_model=d_model, n_heads=heads, n_layers=1, ffn_dim=8)
    ).to(DEVICE)
    x = torch.randn(batch, length, d_model, device=DEVICE, requires_grad=True)
    (ctx,) = model.contexts(torch.zeros(batch, length, dtype=torch.long, device=DEVICE))
    layer = torch.compile(model.blocks[0].attention, dynamic=False)

    def both_passes(ctx: object) -> None:
        with mixed_precision():
            layer(x, ctx)[0].sum().backward()

    yield "zoo", partial(both_passes, ctx)
    yield (
        "a call per branch",
        partial(both_passes, replace(ctx, attention=partial(by_branch, heads))),
    )


def layers(given: Namespace) -> None:
    size = (64, 4, 1, 16) if given.tiny else (3072, 24, 8, 2048)
    for name in ("mla", "mlra4"):
        race(f"{name} layer, the paper's sizes", dict(layer_passes(name, *size)), given)


if __name__ == "__main__":
    parts = {part: partial(steps, part) for part in STEPS}
    parts |= {"study": study, "branches": branches, "layers": layers}
    main(__doc__, parts)
