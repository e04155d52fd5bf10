"""The least time that each Triton kernel could take on an H100. Derived, not measured.

python -m benchmarks.triton_floors

FLOPs count only the scores that are not masked. Bytes count each tensor that a launch is given
once, as if every repeated read hit the cache. The floor is the slower of the two. A decoding step's
bytes are those of the cache that it reads.
"""

from collections import Counter
from collections.abc import Iterator

import torch

from benchmarks.triton_offline import launches
from benchmarks.triton_steps import STEPS, step_work
from zoo.kernels import Call, Routing
from zoo.kernels.triton_backend.tiles import Strip

PEAK_FLOPS, PEAK_BYTES = 989e12, 3.35e12  # each second: the H100 SXM's nominal bf16 and HBM3 rates


def call(heads: int, shared_dim: int = 0, routing: Routing | None = None) -> Call:
    meta = torch.device("meta")
    return Call(meta, torch.bfloat16, heads, heads, 128, shared_dim, 128, routing=routing)


WORK = {  # a call, its batch and its length
    "Dense, 2 × 8K": (call(16), 2, 2**13),
    "MLA, 8 × 2K": (call(24, 64), 8, 2**11),
    "MLRA-4, 8 × 2K": (call(96, 64), 8, 2**11),
    **{f"MoBA, 2 × {k}K": (call(16, 0, Routing(128, 8)), 2, k * 2**10) for k in (32, 64, 128)},
}


def flops(call: Call, batch: int, length: int) -> dict[str, int]:
    block = call.routing.block_size if call.routing else length
    picks = call.routing.top_k - 1 if call.routing else 0
    token = torch.arange(length)
    earlier = token // block
    own, chosen, gates = (
        2 * batch * call.heads * int(scores.sum())
        for scores in (token % block + 1, earlier.clamp(max=picks) * block, earlier)
    )
    k, v = call.k_dim + call.shared_dim, call.v_dim
    return {
        "_forward": own * (k + v),
        "_query_backward": own * (2 * k + v),
        "_key_backward": own * (2 * k + 2 * v),
        "_top_blocks": gates * 3 * k,
        "_chosen_forward": chosen * (k + v),
        "_chosen_backward": chosen * (3 * k + 2 * v),
    }


def sizes(argument: object) -> Iterator[int]:
    if isinstance(argument, Strip):
        yield argument.data[..., : argument.width.value].nbytes
    elif isinstance(argument, torch.Tensor):
        yield argument.nbytes
    elif isinstance(argument, tuple):
        for part in argument:
            yield from sizes(part)


def floor_of(work: int, moved: int) -> tuple[float, str]:
    """Seconds, and what sets them."""
    return max((work / PEAK_FLOPS, "FLOPs"), (moved / PEAK_BYTES, "bytes"))


def print_decoding() -> None:
    print("| Step, 1 × 128K | GFLOP | MB | Floor, µs | Bound by |\n|---|--:|--:|--:|---|")
    for name, shape in STEPS.items():
        work, moved = step_work(shape, 1, 2**17)
        floor, bound = floor_of(work, moved)
        print(f"| {name} | {work / 1e9:.1f} | {moved / 1e6:,.0f} | {floor * 1e6:.0f} | {bound} |")


def print_training() -> None:
    print("| Work | Kernel | GFLOP | MB | Floor, ms | Bound by |\n|---|---|--:|--:|--:|---|")
    for name, (what, batch, length) in WORK.items():
        operations, traffic, total = flops(what, batch, length), Counter[str](), 0.0
        for launch in launches(what, 90, batch, length):
            traffic[launch.kernel.__name__] += sum(sizes(launch.arguments))
        for kernel, moved in traffic.items():
            work = operations.get(kernel, 0)
            floor, bound = floor_of(work, moved)
            total += floor
            figures = f"{work / 1e9:,.0f} | {moved / 1e6:,.0f} | {floor * 1e3:.2f}"
            print(f"| {name} | `{kernel}` | {figures} | {bound} |")
        print(f"| {name} | all | | | {total * 1e3:.2f} | |")


if __name__ == "__main__":
    print_training()
    print()
    print_decoding()
