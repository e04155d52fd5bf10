"""The tile shapes that the tuner tries."""

from typing import NamedTuple

TALLEST = 128  # no tile has more rows


class Tiling(NamedTuple):
    rows: int  # that a program holds
    step: int  # rows of the other side that it streams at a time
    warps: int
    stages: int  # of the pipeline of loads

    def within(self, rows: int = TALLEST, step: int = TALLEST) -> "Tiling":
        """The same, but no larger than a block of keys on either side needs."""
        rows, step = (max(1 << (size - 1).bit_length(), 16) for size in (rows, step))
        warps = self.warps if self.rows <= rows else min(self.warps, 4)
        return Tiling(min(self.rows, rows), min(self.step, step), warps, self.stages)


SMALLEST = Tiling(16, 16, 4, 1)


def shortlist(kernel: str, capability: int, width: int, itemsize: int) -> list[Tiling]:
    return [Tiling(64, 32, 4, 2)]
