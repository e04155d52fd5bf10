"""Time the attention kernels against their peers on one GPU, in bf16.

python -m benchmarks.gpu_kernels {dense,moba,latent,decode} [--out FILE.jsonl]
TRITON_INTERPRET=1 python -m benchmarks.gpu_kernels dense --tiny
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.gpu_decode import decoding_races
from zoo.kernels import Call, Routing, attention
from zoo.kernels.call import Operands
from zoo.kernels.trials import sample

Contender = Callable[[Operands], Tensor]
ROUNDS = 5
LEAST_SECONDS = 0.03  # of each timing: short calls are repeated until they take this long


@dataclass
class Race:
    """Contenders that get the same operands. Their outputs are compared with the first's."""

    name: str
    x: Operands
    contenders: dict[str, Contender]
    backward: bool = True
    flops: float | None = None


def zoo(kernel: str, x: Operands, routing: Routing | None = None) -> Tensor:
    return attention(*x[:3], scale=x.scale, k_shared=x.k_shared, routing=routing, kernel=kernel)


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
    "xformers": partial(zoo, "xformers"),
}
OURS: dict[str, Contender] = {f"zoo {name}": partial(zoo, name) for name in ("triton", "auto")}


def dense(call: Call, tiny: bool) -> Iterator[Race]:
    # The second and third shapes are ones that no tiling was chosen for.
    for batch, length, width in (
        [(1, 48, 16)] if tiny else [(2, 8192, 128), (16, 1024, 64), (3, 5000, 96)]
    ):
        x = sample(call._replace(k_dim=width, v_dim=width), batch, length)
        flops = 2 * batch * call.heads * length**2 * width
        name = f"{batch} x {length}, heads of {width}"
        peers = LIBRARIES | {"FlexAttention": flex(length, call.device)}
        yield Race(f"forward, {name}", x, OURS | peers, backward=False, flops=flops)
        yield Race(f"both passes, {name}", x, OURS | LIBRARIES, flops=3.5 * flops)


def moba(call: Call, tiny: bool) -> Iterator[Race]:
    routing = Routing(16, 2) if tiny else Routing(128, 8)
    for length in [48] if tiny else [2**15, 2**16, 2**17]:
        x = sample(call, 2, length)
        routed: dict[str, Contender] = {
            f"zoo {name}": partial(zoo, name, routing=routing)
            for name in ("triton", "torch", "xformers")
        }
        yield Race(f"MoBA, 2 x {length}", x, routed)
        yield Race(f"dense, 2 x {length}", x, {"zoo triton": OURS["zoo triton"]} | LIBRARIES)


def latent(call: Call, tiny: bool) -> Iterator[Race]:
    """The attention of the paper's layers, from expanded keys on. Projections are left out."""
    heads, batch, length = (2, 1, 48) if tiny else (24, 8, 2048)
    for name, branches in ("MLA", 1), ("MLRA-4", 4):
        virtual = heads * branches
        shape = call._replace(heads=virtual, kv_heads=virtual, shared_dim=call.k_dim // 2)
        x = sample(shape, batch, length)
        x = x._replace(q=x.q[:, :, :heads].clone())
        ours = {label: partial(in_one_call, attend) for label, attend in OURS.items()}
        peers = {label: partial(by_branch, attend) for label, attend in LIBRARIES.items()}
        yield Race(f"{name}, {batch} x {length}", x, {**ours, **peers})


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


def run(race: Race) -> Iterator[dict[str, Any]]:
    """Warm every contender up, then time them in turn. One that fails is reported as failed."""
    device = race.x.q.device
    leaves = [t.requires_grad_(race.backward) for t in race.x[:4] if t is not None]
    d_out = torch.randn(*race.x.q.shape[:3], race.x.v.size(3), device=device, dtype=race.x.q.dtype)

    def step(label: str) -> Tensor:
        out = race.contenders[label](race.x)
        if race.backward:
            torch.autograd.grad(out, leaves, d_out)
        return out.detach()

    def seconds(label: str, repeats: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step(label)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / repeats

    rows, repeats, first = {}, {}, None
    for label in race.contenders:
        try:
            tail = step(label)[:, -256:].float().cpu()
        except Exception as error:
            yield {"contender": label, "failed": f"{type(error).__name__}: {error}"[:300]}
            continue
        first = tail if first is None else first
        rows[label] = {"contender": label, "mean difference": (tail - first).abs().mean().item()}
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        repeats[label] = int(LEAST_SECONDS / seconds(label, 1)) + 1
        if device.type == "cuda":  # operands included, and nothing of another contender's
            rows[label]["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
    rounds = [{label: seconds(label, repeats[label]) for label in rows} for _ in range(ROUNDS)]
    for label, row in rows.items():
        median = statistics.median(times[label] for times in rounds)
        rate = {"TFLOP/s": race.flops / median / 1e12} if race.flops else {}
        yield row | {"ms": median * 1e3} | rate


def main() -> None:
    parts = {part.__name__: part for part in (dense, moba, latent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*parts, "decode"])
    parser.add_argument("--out", type=Path, help="gets a line of JSON as each result is known")
    parser.add_argument(
        "--tiny", action="store_true", help="toy sizes on a CPU: times mean nothing"
    )
    options = parser.parse_args()
    if options.tiny:
        call, card = Call(torch.device("cpu"), torch.float32, 2, 2, 16, 0, 16), "CPU"
    elif torch.cuda.is_available():
        call = Call(torch.device("cuda", 0), torch.bfloat16, 16, 16, 128, 0, 128)
        card = torch.cuda.get_device_name()
    else:
        parser.error("there is no GPU here; --tiny runs without one")
    if options.part == "decode":
        results = decoding_races(call, options.tiny)
    else:
        results = ((race.name, run(race)) for race in parts[options.part](call, options.tiny))
    ours_failed = False
    with options.out.open("w") if options.out else nullcontext() as file:
        for name, rows in results:
            print(name)
            for row in rows:
                shown = (f"{k} {v:.4g}" if isinstance(v, float) else v for k, v in row.items())
                print("   ", ", ".join(shown), flush=True)
                ours_failed |= "failed" in row and row["contender"] in OURS
                if file:
                    print(json.dumps({"race": name, "card": card} | row), file=file, flush=True)
    raise SystemExit(ours_failed)


if __name__ == "__main__":
    main()
