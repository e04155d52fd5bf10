"""Time the attention kernels against their peers on one GPU, in bf16.

python -m benchmarks.gpu_kernels dense moba latent window sink score_mod gathered delta decode
TRITON_INTERPRET=1 python -m benchmarks.gpu_kernels dense --tiny
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.attention import passes, zoo
from benchmarks.gpu_decode import decode
from benchmarks.race import DEVICE, main, race
from zoo.kernels import Call, Routing, attend_gathered, delta_rule
from zoo.kernels.call import Operands
from zoo.kernels.delta import call as delta_call
from zoo.kernels.delta import trials as delta_trials
from zoo.kernels.trials import RelativeBias, sample

Contender = Callable[[Operands], Tensor]
CALL = Call(DEVICE, torch.bfloat16, 16, 16, 128, 0, 128)
TINY = Call(DEVICE, torch.float32, 2, 2, 16, 0, 16)


def compete(
    title: str,
    x: Operands,
    contenders: Mapping[str, Contender],
    given: Namespace,
    backward: bool = True,
    flops: float | None = None,
    learned: Sequence[Tensor] = (),
) -> None:
    works = {name: passes(attend, x, backward, learned) for name, attend in contenders.items()}
    rates = {"TFLOP/s": flops / 1e12} if flops else {}
    race(title, works, given, rates=rates, least_seconds=0.03)


def each_of(*kernels: str, **options: Any) -> dict[str, Contender]:
    return {f"zoo {kernel}": partial(zoo, kernel=kernel, **options) for kernel in kernels}


def sdpa(backend: SDPBackend, x: Operands) -> Tensor:
    v_dim = x.v.size(3)
    x = x.padded(x.q.size(3), x.q.size(3) if backend == SDPBackend.FLASH_ATTENTION else v_dim)
    q, k, v = (t.transpose(1, 2) for t in x[:3])
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=x.scale)
    return out.transpose(1, 2)[..., :v_dim]


def flex(length: int, device: torch.device) -> Contender:
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, device)
    compiled: Callable[..., Any] = flex_attention
    if device.type == "cuda":
        compiled = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs", dynamic=False)
    return lambda x: compiled(
        *(t.transpose(1, 2) for t in x[:3]), block_mask=mask, scale=x.scale
    ).transpose(1, 2)


LIBRARIES: dict[str, Contender] = {
    "PyTorch flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "PyTorch cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "xformers": partial(zoo, kernel="xformers"),
}
OURS = each_of("triton", "auto")


def dense(call: Call, given: Namespace) -> None:
    # The second and third shapes are ones that no tiling was chosen for.
    shapes = [(1, 48, 16)] if given.tiny else [(2, 8192, 128), (16, 1024, 64), (3, 5000, 96)]
    for batch, length, width in shapes:
        x = sample(call._replace(k_dim=width, v_dim=width), batch, length)
        flops = 2 * batch * call.heads * length**2 * width
        name = f"{batch} x {length}, heads of {width}"
        peers = LIBRARIES | {"FlexAttention": flex(length, call.device)}
        compete(f"forward, {name}", x, OURS | peers, given, backward=False, flops=flops)
        compete(f"both passes, {name}", x, OURS | LIBRARIES, given, flops=3.5 * flops)


def moba(call: Call, given: Namespace) -> None:
    routing = Routing(16, 2) if given.tiny else Routing(128, 8)
    lengths = [48] if given.tiny else [2**15, 2**16, 2**17]
    for length in lengths:  # what matters most comes first, in case time runs out
        x = sample(call, 2, length)
        compete(f"MoBA, 2 x {length}", x, each_of("triton", routing=routing), given)
        compete(f"dense, 2 x {length}", x, LIBRARIES, given)
    for length in lengths:
        x, ways = sample(call, 2, length), each_of("triton", "torch", "xformers", routing=routing)
        compete(f"MoBA's back ends, 2 x {length}", x, ways, given)
        compete(f"our dense, 2 x {length}", x, each_of("triton"), given)


def latent(call: Call, given: Namespace) -> None:
    """The attention of the paper's layers, from expanded keys on. Projections are left out."""
    heads, batch, length = (2, 1, 48) if given.tiny else (24, 8, 2048)
    for name, branches in ("MLA", 1), ("MLRA-4", 4):
        virtual = heads * branches
        shape = call._replace(heads=virtual, kv_heads=virtual, shared_dim=call.k_dim // 2)
        x = sample(shape, batch, length)
        x = x._replace(q=x.q[:, :, :heads].clone())
        ours = {label: partial(in_one_call, attend) for label, attend in OURS.items()}
        peers = {label: partial(by_branch, attend) for label, attend in LIBRARIES.items()}
        compete(f"{name}, {batch} x {length}", x, {**ours, **peers}, given)


def in_one_call(attend: Contender, x: Operands) -> Tensor:
    if (branches := x.k.size(2) // x.q.size(2)) == 1:
        return attend(x)
    out = attend(x._replace(q=x.q.repeat(1, 1, branches, 1)))
    return out.unflatten(2, (branches, -1)).sum(dim=2)


def by_branch(attend: Contender, x: Operands) -> Tensor:
    heads = x.q.size(2)
    if heads == x.k.size(2):
        return attend(x)
    branches = zip(x.k.split(heads, dim=2), x.v.split(heads, dim=2), strict=True)
    first, *rest = (attend(x._replace(k=k, v=v)) for k, v in branches)
    return sum(rest, first)


def window(call: Call, given: Namespace) -> None:
    length, sizes = (48, [8]) if given.tiny else (2**15, [128, 4096])
    x = sample(call, 2, length)
    for size in sizes:
        compete(
            f"A window of {size}, 2 x {length}", x, each_of("triton", "torch", window=size), given
        )
    compete(f"dense, 2 x {length}", x, each_of("triton", "torch"), given)


def sink(call: Call, given: Namespace) -> None:
    length = 48 if given.tiny else 8192
    x, logits = sample(call, 2, length), torch.randn(call.heads, device=call.device)
    ways = each_of("triton", "torch", "xformers", sink=logits)
    compete(f"Sinks that learn, 2 x {length}", x, ways, given, learned=[logits])
    compete(f"no sinks, 2 x {length}", x, each_of("triton", "torch", "xformers"), given)


def score_mod(call: Call, given: Namespace) -> None:
    length = 48 if given.tiny else 8192
    x, table = sample(call, 2, length), torch.randn(call.heads, 128, device=call.device)
    ways = each_of("torch", score_mod=RelativeBias(table))
    compete(f"A fixed relative bias, 2 x {length}", x, ways, given)
    compete(f"A relative bias that learns, 2 x {length}", x, ways, given, learned=[table])
    compete(f"no bias, 2 x {length}", x, each_of("torch"), given)


def delta(call: Call, given: Namespace) -> None:
    """Both passes of the delta rule. `torch` is first, since `fla` needs a GPU and its package."""
    length = 48 if given.tiny else 8192
    sizes = call.heads, call.heads, call.k_dim, call.v_dim

    def both_passes(x: delta_call.Operands, kernel: str) -> Tensor:
        tokens = [t.requires_grad_() for t in (x.q, x.k, x.v, x.log_decay, x.beta)]
        out, _ = delta_rule(*tokens, scale=x.scale, starts=x.starts, kernel=kernel)
        torch.autograd.grad(out, tokens, x.v.detach())
        return out.detach()[:, -256:]

    for name, by_column in ("gdn", False), ("kda", True):
        for documents in False, True:
            shape = delta_call.Call(call.device, call.dtype, *sizes, by_column, documents)
            x = delta_trials.sample(shape, 2, length)
            works = {f"zoo {k}": partial(both_passes, x, k) for k in ("torch", "fla")}
            title = f"{name}, 2 x {length}, {'many documents' if documents else 'one document'}"
            race(title, works, given, least_seconds=0.03)


def gathered(call: Call, given: Namespace) -> None:
    """Each query reads single keys, against dense attention to all of its past."""
    length, picks = (8, 4) if given.tiny else (2**14, 256)
    heads, width = call.heads, call.k_dim
    shapes = {
        "MLA": call._replace(shared_dim=width // 2),
        "GQA": call._replace(kv_heads=max(heads // 4, 1)),
        "one latent": call._replace(
            kv_heads=1, k_dim=4 * width, shared_dim=width // 2, v_dim=4 * width
        ),
    }
    ours: dict[str, Contender] = {
        f"zoo {name}": partial(by_index, kernel=name) for name in ("triton", "torch")
    }
    for name, shape in shapes.items():
        for what, queries in ("both passes", length), ("one step", 1):
            x = sample(shape._replace(gathered=picks), 1, length, queries)
            x = x._replace(k=x.v) if name == "one latent" else x
            title, trains = f"{name}, {what}, {length} keys", queries > 1
            compete(f"{title}, {picks} picks", x, ours, given, backward=trains)
            compete(f"{title}, dense", x, {"zoo auto": OURS["zoo auto"]}, given, backward=trains)


def by_index(x: Operands, kernel: str) -> Tensor:
    assert x.named is not None
    return attend_gathered(*x[:3], x.named, scale=x.scale, k_shared=x.k_shared, kernel=kernel)[0]


def run(part: Callable[[Call, Namespace], None], given: Namespace) -> None:
    if DEVICE.type != "cuda" and not given.tiny:
        raise SystemExit("There is no GPU here. --tiny runs without one.")
    part(TINY if given.tiny else CALL, given)


if __name__ == "__main__":
    parts = dense, moba, latent, window, sink, score_mod, gathered, delta, decode
    main(__doc__, {part.__name__: partial(run, part) for part in parts})
