"""The tile shapes that the tuner tries. `benchmarks/triton_resources.py` compiles and checks them.

The tables are for half precision, by the padded width of a key and a value together. In each list
the first is the best guess and the last is the lightest.
"""

from typing import NamedTuple

NARROWEST = 16  # what tl.dot accepts
TALLEST = 128  # no tile has more rows


def side_for(size: int) -> int:
    """The shortest side of a tile that covers `size`."""
    return max(1 << (size - 1).bit_length(), NARROWEST)


class Tiling(NamedTuple):
    rows: int  # that a program holds
    step: int  # rows of the other side that it streams at a time
    warps: int
    stages: int  # of the pipeline of loads

    def within(self, rows: int = TALLEST, step: int = TALLEST) -> "Tiling":
        """The same, but no larger than a block of keys on either side needs."""
        rows, step = side_for(rows), side_for(step)
        warps = self.warps if self.rows <= rows else min(self.warps, 4)
        return Tiling(min(self.rows, rows), min(self.step, step), warps, self.stages)


SMALLEST = Tiling(16, 16, 4, 1)  # the last resort

Table = dict[str, dict[int, list[tuple[int, int, int, int]]]]

_HOPPER: Table = {
    "forward": {
        128: [(128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3)],
        256: [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2)],
        320: [(128, 128, 8, 2), (128, 64, 8, 3), (64, 32, 4, 2)],
        512: [(128, 64, 8, 2), (64, 64, 8, 2)],
    },
    "query_backward": {
        128: [(128, 64, 8, 3), (64, 64, 4, 3)],
        256: [(128, 64, 8, 3), (64, 64, 4, 2)],
        320: [(128, 64, 8, 3), (64, 32, 4, 2)],
        512: [(128, 32, 8, 2), (64, 32, 8, 2)],
    },
    "key_backward": {
        128: [(128, 64, 8, 3), (64, 64, 4, 3)],
        256: [(128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 4, 3)],
        320: [(128, 32, 8, 3), (64, 32, 8, 3)],
        512: [(128, 32, 8, 2), (64, 32, 8, 2)],
    },
    "top_blocks": {
        256: [(64, 64, 4, 1), (128, 64, 8, 1)],
        512: [(128, 32, 8, 1), (64, 32, 4, 1)],
    },
    "chosen_forward": {
        128: [(64, 128, 4, 2), (128, 128, 8, 2)],
        256: [(128, 128, 8, 2), (64, 128, 4, 2), (64, 64, 4, 2)],
        320: [(128, 64, 8, 2), (64, 64, 4, 2)],
        512: [(128, 32, 8, 2), (64, 64, 8, 2)],
    },
    "chosen_backward": {
        128: [(128, 64, 8, 3), (64, 64, 4, 3)],
        256: [(128, 32, 8, 3), (64, 64, 8, 3)],
        320: [(128, 16, 8, 3), (64, 32, 8, 2)],
        512: [(64, 16, 8, 3), (32, 64, 8, 2)],
    },
}

_BLACKWELL: Table = {
    "forward": {
        256: [(128, 64, 8, 3), (64, 64, 4, 2)],
        320: [(128, 64, 8, 3), (64, 32, 8, 2)],
        512: [(128, 32, 8, 3), (64, 32, 8, 2)],
    },
    "query_backward": {
        256: [(128, 64, 8, 3), (64, 64, 4, 2)],
        320: [(128, 32, 8, 3), (64, 32, 4, 2)],
        512: [(128, 32, 8, 2), (64, 16, 8, 2)],
    },
    "key_backward": {
        256: [(128, 32, 8, 3), (64, 32, 8, 3)],
        320: [(128, 32, 8, 3)],
        512: [(64, 16, 8, 2)],
    },
    "top_blocks": {256: [(64, 64, 4, 1)], 512: [(128, 32, 8, 1)]},
    "chosen_forward": {320: [(128, 64, 8, 2), (64, 64, 4, 2)], 512: [(128, 32, 8, 2)]},
    "chosen_backward": {320: [(128, 32, 8, 2), (64, 32, 8, 3)], 512: [(64, 16, 8, 3)]},
}

# Within 99 KiB of shared memory, so that it also serves Ada and the smaller Ampere cards.
_AMPERE: Table = {
    "forward": {
        128: [(128, 64, 4, 3), (64, 64, 4, 3)],
        320: [(128, 32, 8, 3), (64, 32, 4, 3)],
        512: [(64, 32, 8, 2), (32, 32, 8, 2)],
    },
    "query_backward": {
        128: [(128, 64, 8, 3), (64, 64, 4, 3)],
        256: [(128, 32, 8, 2), (64, 32, 4, 2)],
        320: [(64, 16, 4, 2), (32, 32, 4, 2)],
        512: [(32, 32, 8, 2)],
    },
    "key_backward": {
        128: [(128, 32, 8, 3), (64, 32, 4, 3)],
        320: [(64, 32, 8, 2), (32, 32, 4, 2)],
        512: [(32, 32, 8, 2)],
    },
    "top_blocks": {
        128: [(64, 32, 4, 1)],
        256: [(64, 32, 4, 1), (64, 16, 4, 1)],
        320: [(64, 16, 4, 1)],
        512: [(16, 32, 4, 1)],
    },
    "chosen_forward": {
        128: [(128, 64, 4, 2), (64, 64, 4, 2)],
        320: [(64, 32, 4, 2)],
        512: [(64, 32, 8, 2)],
    },
    "chosen_backward": {
        128: [(128, 32, 8, 3), (64, 32, 4, 3)],
        256: [(64, 32, 8, 2)],
        512: [(32, 32, 8, 2)],
    },
}
LONGEST_SHORTLIST = max(
    len(rows)
    for card in (_HOPPER, _BLACKWELL, _AMPERE)
    for by_width in card.values()
    for rows in by_width.values()
)


def shortlist(
    kernel: str, capability: int, width: int, itemsize: int, routed: bool
) -> list[Tiling]:
    if itemsize == 4:  # true float32 uses no matrix units, and small tiles are all that fit
        return [Tiling(32, 32, 4, 2) if width <= 128 else SMALLEST]
    by_width = {9: _HOPPER, 10: _BLACKWELL}.get(capability // 10, _AMPERE)[kernel]
    rows = next((rows for most, rows in by_width.items() if width <= most), [SMALLEST])
    # Under routing the dense kernels sweep just one block, and carry the chosen blocks' share.
    own_block = routed and kernel in ("forward", "query_backward", "key_backward")
    return [Tiling(*row) for row in (rows[-1:] if own_block else rows)]


# Decoding, by the columns of cache that a program loads for each token. Rows are query heads. The
# first tiling that fits is used; `benchmarks/gpu_decode.py` times them all. From Hopper on, loads
# overlap a program's own products only with three stages or more.
_DECODING: dict[int, dict[int, list[tuple[int, int, int, int]]]] = {
    9: {
        256: [(32, 64, 4, 3), (32, 64, 4, 2)],
        320: [(32, 64, 4, 4), (32, 64, 4, 3)],
        512: [(32, 64, 4, 3), (32, 64, 8, 2)],
        576: [(32, 32, 4, 5), (32, 64, 8, 2)],
        640: [(32, 32, 8, 5), (32, 64, 8, 2)],
    },
    10: {
        256: [(32, 64, 4, 3), (32, 64, 4, 2)],
        512: [(32, 32, 4, 5), (32, 32, 8, 4)],
        640: [(32, 32, 8, 4), (32, 32, 8, 3)],
    },
    8: {
        256: [(32, 64, 4, 3), (16, 32, 4, 3)],
        640: [(16, 32, 4, 3), (16, 32, 8, 3)],
    },
}
_WIDEST_IN_PAIRS = 256  # two of Hopper's wider tilings do not fit a processor's shared memory


def decoding_shortlist(capability: int, width: int, itemsize: int, heads: int) -> list[Tiling]:
    if itemsize == 4:
        return [SMALLEST]
    by_width = _DECODING.get(capability // 10, _DECODING[8])
    rows = next((rows for most, rows in by_width.items() if width <= most), [SMALLEST])
    return [Tiling(min(most, side_for(heads)), *rest) for most, *rest in rows]


def decoders_per_processor(capability: int, width: int) -> int:
    return 1 if capability // 10 in (9, 10) and width > _WIDEST_IN_PAIRS else 2
