"""A difference and its interval, as a reader sees them."""

import math
from collections.abc import Sequence

from zoo.studies.judging.statistics import Difference


def text(gap: Difference, digits: int = 4) -> str:
    return f"{gap.mean:+.{digits}f}{gap.interval(digits)}"


def strips(gaps: Sequence[Difference | None], width: int) -> list[str]:
    """Each as a line of text on one scale, with a bar at zero."""
    values = [x for gap in gaps if gap for x in (gap.mean, gap.low, gap.high) if math.isfinite(x)]
    left, right = min([0, *values]), max([0, *values])
    # One cell is spare, so that rounding zero's place pushes nothing off the strip.
    scale = (width - 2) / ((right - left) or 1)
    zero = math.ceil(-left * scale)

    def cell(x: float) -> int:
        """Rounded away from zero: only an interval that holds zero touches the bar."""
        away = math.copysign(math.ceil(min(abs(x) * scale, width)), x)
        return min(max(zero + int(away), 0), width - 1)

    lines = []
    for gap in gaps:
        line = [" "] * width
        if gap and gap.has_interval:
            for n in range(cell(gap.low), cell(gap.high) + 1):
                line[n] = "─"
        line[zero] = "┼" if line[zero] == "─" else "│"
        if gap:
            line[cell(gap.mean)] = "●"
        lines.append("".join(line))
    return lines
