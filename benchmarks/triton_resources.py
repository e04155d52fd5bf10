"""Compile every shipped tiling at the papers' shapes, and check what it takes. Needs no GPU.

python -m benchmarks.triton_resources [--cards 80 86 90 100] [--shapes MLA] [--modes decoding]
"""

import argparse
from itertools import product
from typing import Any

import torch
import triton

from benchmarks.triton_driver import SHARED_KIB, on_card
from benchmarks.triton_offline import Resources, decoding_launches, distinct, launches, resources
from benchmarks.triton_steps import STEPS, full_step
from zoo.kernels import Call, Routing
from zoo.kernels.triton_backend.launch import Launch

SHAPES = {  # query heads, key heads, and the widths of the key, its shared part and the value
    "64": (16, 16, 64, 0, 64),
    "128": (16, 16, 128, 0, 128),
    "GTA": (24, 6, 64, 64, 128),
    "MLA": (24, 24, 128, 64, 128),
    "MFA": (24, 1, 256, 0, 256),
}
MODES: dict[str, dict[str, Any]] = {
    "dense": {},
    "documents": {"documents": True},  # a window takes the same kernels
    "routed": {"documents": True, "routing": Routing(128, 8), "lse": True},
}
MATRIX_UNITS = {80: "mma", 86: "mma", 90: "wgmma", 100: "tcgen05"}
NO_PRODUCTS = "_deal", "_summarise", "_merge"


def launches_of(shape: str, mode: str, card: int) -> list[Launch]:
    """Empty if the mode has no such shape."""
    meta = torch.device("meta")
    if mode == "decoding" and shape in STEPS:
        return decoding_launches(full_step(STEPS[shape], 1, 2**17, meta), card)
    if mode in MODES and shape in SHAPES:
        return distinct(launches(Call(meta, torch.bfloat16, *SHAPES[shape], **MODES[mode]), card))
    return []


def faults(kernel: str, used: Resources, card: int, streams: bool) -> list[str]:
    """What falls short. Only a kernel that `streams` several tiles has loads to pipeline."""
    checks = {
        "matrix units": kernel in NO_PRODUCTS or used.matrix_units == MATRIX_UNITS[card],
        "pipelining": used.pipelined or not streams,
    }
    return [name for name, passed in checks.items() if not passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, nargs="+", choices=SHARED_KIB, default=SHARED_KIB)
    shapes, modes = list(SHAPES | STEPS), [*MODES, "decoding"]
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    options = parser.parse_args()
    print("card   shape   mode      kernel           tiling         KiB regs spill units   async")
    spills, faulty = [], 0
    for card, shape, mode in product(options.cards, options.shapes, options.modes):
        for launch in launches_of(shape, mode, card):
            kernel = launch.kernel.__name__
            usage = {}
            for tiling in launch.tilings:
                try:
                    with on_card(card):
                        usage[tiling] = resources(launch.start(tiling))
                except triton.OutOfResources as error:
                    faulty += 1
                    print(f"sm_{card:<3} {shape:7} {mode:9} {kernel:16} {tiling} FAULT: {error}")
            for tiling, used in usage.items():
                one_tile = kernel == "_chosen_forward" and tiling.step >= launch.constants["BLOCK"]
                found = faults(kernel, used, card, streams=tiling.stages > 1 and not one_tile)
                # A large tile that spills a little may still win, if the tuner has a choice.
                if all(other.spilled for other in usage.values()):
                    found.append("every tiling spills")
                spills.append(used.spilled)
                faulty += bool(found)
                print(
                    f"sm_{card:<3} {shape:7} {mode:9} {kernel:16} {'/'.join(map(str, tiling)):13}",
                    f"{used.shared_kib:4.0f} {used.registers:4} {used.spilled:5}",
                    f"{used.matrix_units:7} {'yes' if used.pipelined else 'no':5}",
                    *(f"FAULT: {name}" for name in found),
                    flush=True,
                )
    if not spills:
        parser.error("none of these modes has any of these shapes")
    print(
        f"Triton {triton.__version__}: {len(spills)} compiled, {faulty} with faults;",
        f"{sum(map(bool, spills))} spill, by at most {max(spills)} bytes a thread",
    )
    raise SystemExit(faulty > 0)


if __name__ == "__main__":
    main()
