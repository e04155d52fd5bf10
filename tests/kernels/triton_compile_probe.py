"""Print, as JSON, what compiling finds. The interpreter must be off, so tests run it apart."""

import json

import torch

from benchmarks.triton_offline import distinct, launches, resources
from benchmarks.triton_resources import MODES, SHAPES, faults
from zoo.kernels import Call
from zoo.kernels.triton_backend import least_shared_memory

META = torch.device("meta")


def compiled(call, card):
    for launch in distinct(launches(call, card)):
        yield launch.kernel.__name__, resources(launch, launch.tilings[0], card)


def on_card(card):
    for shape, mode in [("128", "dense"), *([("MLA", "routed")] if card == 90 else [])]:
        for kernel, used in compiled(
            Call(META, torch.bfloat16, *SHAPES[shape], **MODES[mode]), card
        ):
            streams = mode == "dense" and kernel != "_summarise"
            yield f"{mode} {kernel}", faults(kernel, used, card, streams)
    # Keys for each head, and one vector as both key and value. The benchmarks try other cards.
    for shape in ("MLA", "MFA") if card == 90 else ():
        for kernel, used in compiled(
            Call(META, torch.bfloat16, *SHAPES[shape], gathered=256), card
        ):
            yield f"{shape} {kernel}", faults(kernel, used, card, kernel != "_summarise")


def in_float32():
    for options in MODES["routed"], {"gathered": 256}:
        call = Call(META, torch.float32, 2, 1, 140, 6, 24, **options)
        for kernel, used in compiled(call, 90):
            yield kernel, [used.matrix_units, used.shared_kib * 1024 / least_shared_memory(call)]


if __name__ == "__main__":
    found = {card: dict(on_card(card)) for card in (80, 90, 100)}
    print(json.dumps(found | {"float32": dict(in_float32())}))
