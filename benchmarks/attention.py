"""Forward and backward passes of `zoo.kernels.attention` against PyTorch's fused attention.

python -m benchmarks.attention moba widths documents window score_mod
python -m benchmarks.attention fine    # against our own dense attention
python -m benchmarks.attention crossover    # draws docs/figures/moba.png
"""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import matplotlib
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.race import DEVICE, DTYPE, DTYPES, PRECISION, main, race
from zoo.kernels import Call, Routing, ScoreMod, attention, mask
from zoo.kernels.call import Operands
from zoo.kernels.trials import sample
from zoo.model.measuring.timing import Work
from zoo.studies.reporting.style import RC, log_ticks, look
from zoo.training.machine import device_name

CALL = Call(DEVICE, DTYPE, heads=4, kv_heads=4, k_dim=64, shared_dim=0, v_dim=64)


def passes(
    attend: Callable[[Operands], Tensor],
    x: Operands,
    backward: bool = True,
    learned: Sequence[Tensor] = (),
) -> Work:
    """The work gives the last few outputs, by which contenders are compared."""
    leaves = [t.requires_grad_(backward) for t in (*x.differentiable().values(), *learned)]
    d_out = x.v.new_empty(*x.q.shape[:3], x.v.size(3)).normal_()

    def work() -> Tensor:
        out = attend(x)
        if backward:
            torch.autograd.grad(out, leaves, d_out)
        return out.detach()[:, -256:]

    return work


def zoo(x: Operands, **options: Any) -> Tensor:
    options |= {"k_shared": x.k_shared, "positions": x.positions}
    return attention(x.q, x.k, x.v, scale=x.scale, **options)


def pytorch(x: Operands, visible: Tensor | None = None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in x[:3])
    out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, scale=x.scale)
    return out.transpose(1, 2)


def routed(
    given: Namespace, length: int, routing: Routing, dtype: str, **shape: Any
) -> dict[str, float]:
    x = sample(CALL._replace(dtype=DTYPES[dtype], **shape), 1, length)
    contenders = {
        "zoo MoBA": passes(partial(zoo, routing=routing), x),
        "PyTorch dense": passes(pytorch, x),
    }
    title = f"{length:,} tokens, heads of {x.q.size(3)}, {routing}"
    return race(f"{title}, {dtype}", contenders, given)


def moba(given: Namespace) -> None:
    for dtype in DTYPES:
        for length in (8192, 32_768):
            routed(given, length, Routing(512, 3), dtype)
    routed(
        given, 11_111, Routing(96, 6), PRECISION, k_dim=48, v_dim=48
    )  # nothing was tuned on this


def fine(given: Namespace) -> None:
    """Routing that reads a quarter of its blocks. Nothing was tuned on the last shape."""
    shapes: list[tuple[int, Routing, dict[str, Any]]] = [
        (2048, Routing(32, 16), {}),
        (2048, Routing(16, 32), {"kv_heads": 1}),
        (4096, Routing(32, 32), {}),
        (4096, Routing(64, 16), {"kv_heads": 2, "documents": True}),
        (2700, Routing(27, 25), {"heads": 6, "kv_heads": 3, "k_dim": 80, "v_dim": 80}),
    ]
    for (length, routing, shape), dtype, backward in product(shapes, DTYPES, (True, False)):
        x = sample(CALL._replace(dtype=DTYPES[dtype], **shape), 1, 200 if given.tiny else length)
        contenders = {
            "zoo dense": passes(zoo, x, backward),
            "zoo MoBA": passes(partial(zoo, routing=routing), x, backward),
        }
        work = "both passes" if backward else "forward"
        race(f"{length:,} tokens, {routing}, {shape}, {dtype}, {work}", contenders, given)


def crossover(given: Namespace) -> None:
    lengths = [2**n for n in range(9, 15)]
    ways: dict[str, Callable[[Operands], Tensor]] = {"PyTorch, dense": pytorch, "zoo, dense": zoo}
    ways |= {f"MoBA, block {n}, top-k 3": partial(zoo, routing=Routing(n, 3)) for n in (512, 64)}
    times = []
    for length in lengths:
        x = sample(CALL, 1, length)
        contenders = {name: passes(way, x) for name, way in ways.items()}
        times.append(race(f"{length:,} tokens", contenders, given))
    curves = {name: [each[name] for each in times] for name in ways}
    with matplotlib.rc_context(RC):
        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.subplots()
        for n, (label, seconds) in zip((6, 3, 9, 7), curves.items(), strict=True):
            axes.loglog(lengths, [1e3 * s for s in seconds], label=label, **look(n))
        axes.set(
            xlabel="Tokens",
            ylabel="Forward and backward (ms)",
            title=f"4 heads of 64, {PRECISION}, {device_name(DEVICE)}",
        )
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
        log_ticks(axes.yaxis, *axes.get_ylim())
        axes.legend()
        figure.savefig("docs/figures/moba.png", dpi=130)


def widths(given: Namespace) -> None:
    for name, dtype in DTYPES.items():
        x = sample(CALL._replace(dtype=dtype, k_dim=96), 2, 2048)
        contenders = {"zoo": passes(zoo, x), "PyTorch": passes(pytorch, x)}
        race(f"Keys of 96 and values of 64, 2 × 2,048 tokens, {name}", contenders, given)


def documents(given: Namespace) -> None:
    x = sample(CALL, 2, 4096)
    x = x._replace(
        positions=(
            torch.arange(4096, device=DEVICE) % torch.tensor([[700], [1500]], device=DEVICE)
        ).int()
    )
    visible = mask(x.q, x.k, positions=x.positions)
    contenders = {
        "zoo": passes(zoo, x),
        "PyTorch, with a mask": passes(partial(pytorch, visible=visible), x),
    }
    race(f"Documents of 700 and 1,500 tokens in 2 × 4,096, {PRECISION}", contenders, given)


def window(given: Namespace) -> None:
    shapes = [(name, 16_384, 512) for name in DTYPES] + [(PRECISION, 11_111, 300)]  # one untuned
    for name, length, size in shapes:
        x = sample(CALL._replace(dtype=DTYPES[name]), 1, length)
        contenders = {
            "zoo window": passes(partial(zoo, window=size), x),
            "PyTorch dense": passes(pytorch, x),
        }
        race(f"A window of {size} at {length:,} tokens, {name}", contenders, given)


def score_mod(given: Namespace) -> None:
    table = torch.randn(CALL.heads, 128, device=DEVICE)
    decay = (torch.rand(1, 4096, CALL.heads, device=DEVICE) / -100).cumsum(dim=1)
    biases: dict[str, tuple[Tensor, ScoreMod]] = {
        "relative bias": (table, lambda s, b, h, t, u: s + table[h, (t - u).clamp(0, 127)]),
        "forget gate": (decay, lambda s, b, h, t, u: s + decay[b, t, h] - decay[b, u, h]),
    }
    for name, dtype in DTYPES.items():
        x = sample(CALL._replace(dtype=dtype), 1, 4096)
        contenders = {"zoo dense": passes(zoo, x)} | {
            f"zoo {bias}": passes(partial(zoo, score_mod=function), x, learned=[tensor])
            for bias, (tensor, function) in biases.items()
        }
        race(f"A score_mod that learns, 4,096 tokens, {name}", contenders, given)


if __name__ == "__main__":
    parts = moba, fine, crossover, widths, documents, window, score_mod
    main(__doc__, {part.__name__: part for part in parts})
