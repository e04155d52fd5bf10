"""Forward and backward passes of `zoo.kernels.attention` against PyTorch's fused attention.

python -m benchmarks.attention moba widths documents
python -m benchmarks.attention crossover    # draws docs/figures/moba.png
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import matplotlib
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.race import DEVICE, main, race
from zoo.kernels import Call, Routing, attention
from zoo.kernels.call import Operands
from zoo.kernels.reference import visible
from zoo.kernels.trials import sample
from zoo.model.timing import Work
from zoo.studies.style import RC, log_ticks, look
from zoo.training.machine import device_name

CALL = Call(DEVICE, torch.bfloat16, heads=4, kv_heads=4, k_dim=64, shared_dim=0, v_dim=64)
DTYPES = {"bf16": torch.bfloat16, "float32": torch.float32}


def passes(attend: Callable[[Operands], Tensor], x: Operands, backward: bool = True) -> Work:
    """The work gives the last few outputs, by which contenders are compared."""
    leaves = [t.requires_grad_(backward) for t in x[:4] if t is not None]
    d_out = torch.randn_like(x.v[:, :, : x.q.size(2)])

    def work() -> Tensor:
        out = attend(x)
        if backward:
            torch.autograd.grad(out, leaves, d_out)
        return out.detach()[:, -256:]

    return work


def zoo(x: Operands, routing: Routing | None = None, kernel: str = "auto") -> Tensor:
    options = {"k_shared": x.k_shared, "positions": x.positions, "routing": routing}
    return attention(*x[:3], scale=x.scale, kernel=kernel, **options)


def pytorch(x: Operands, mask: Tensor | None = None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in x[:3])
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=x.scale)
    return out.transpose(1, 2)


def routed(
    given: Namespace, length: int, routing: Routing, dtype: str, **shape: int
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
    routed(given, 11_111, Routing(96, 6), "bf16", k_dim=48, v_dim=48)  # nothing was tuned on this


def crossover(given: Namespace) -> None:
    lengths = [2**n for n in range(9, 15)]
    ways = {"PyTorch, dense": pytorch, "zoo, dense": zoo}
    ways |= {f"MoBA, block {n}, top-k 3": partial(zoo, routing=Routing(n, 3)) for n in (512, 64)}
    times = []
    for length in lengths:
        x = sample(CALL, 1, length)
        contenders = {name: passes(way, x) for name, way in ways.items()}
        times.append(race(f"{length:,} tokens", contenders, given))
    curves = {name: [each[name] for each in times] for name in ways}
    with matplotlib.rc_context(RC):
        axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
        for n, (label, seconds) in zip((6, 3, 9, 7), curves.items(), strict=True):
            axes.loglog(lengths, [1e3 * s for s in seconds], label=label, **look(n))
        axes.set(
            xlabel="Tokens",
            ylabel="Forward and backward (ms)",
            title=f"4 heads of 64, bf16, {device_name(DEVICE)}",
        )
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
        log_ticks(axes.yaxis, *axes.get_ylim())
        axes.legend()
        axes.figure.savefig("docs/figures/moba.png", dpi=130)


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
    mask = visible(x.positions, 4096)[:, None]
    contenders = {
        "zoo": passes(zoo, x),
        "PyTorch, with a mask": passes(partial(pytorch, mask=mask), x),
    }
    race("Documents of 700 and 1,500 tokens in 2 × 4,096, bf16", contenders, given)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (moba, crossover, widths, documents)}
    main(__doc__, parts)
