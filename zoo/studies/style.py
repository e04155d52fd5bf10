"""How arms and axes look, the same in every figure."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from itertools import chain, count
from typing import Any

from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from zoo.studies.names import short
from zoo.studies.ranking import Arm

RC: Any = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.3,
    "lines.markersize": 5,
    "svg.hashsalt": "zoo",
}
LABELS = {
    "val/loss": "Validation loss",
    "test/loss": "Test loss",
    "train/loss": "Training loss",
    "val/perplexity": "Validation perplexity",
    "val/accuracy": "Validation accuracy",
    "cache_bytes": "Cache per token (bytes at 16 bits)",
    "cache_per_token": "Cache per token (numbers)",
    "total_parameters": "Parameters, with tables",
    "attended_share": "Share of causal pairs read",
}
_COLOURS = (
    *("#c2185b", "#6a3d9a", "#b58be0", "#1b9e50", "#8c564b", "#9a9a00", "#1a1a1a", "#1f6fd0"),
    *("#f39c12", "#d62718", "#00a5b5", "#0b3a75", "#f078b4", "#6cc24a", "#a34a00", "#00675b"),
    *("#e6c200", "#7fb2f0", "#5c1a33", "#ff7f6b"),
)
SHORT = FuncFormatter(lambda x, _: short(x) if x >= 1e4 or x % 1000 == 0 else f"{x:.4g}")
_MARKERS = "sD^vP<oX>*hpd"
_CONTROL: dict[str, Any] = {"color": "0.55", "marker": "x", "linestyle": ":"}
_DASHES = "-", "--", "-."


def styles(arms: Iterable[Arm]) -> dict[str, dict[str, Any]]:
    """By name. A variant's plainest arm has that variant's look, whatever else is compared."""
    entries = entry_points(group="zoo.attention")
    variants = sorted(entry.name for entry in entries if entry.module.startswith("zoo."))
    named = {arm.name: arm for arm in arms}.values()
    ordered = sorted(
        named, key=lambda a: (a.name not in variants, bool(a.architecture["routing"]), a.name)
    )
    looks = {arm.name: _CONTROL for arm in [arm for arm in ordered if arm.is_control][:1]}
    free = list(range(len(_COLOURS)))
    for arm in ordered:
        variant = "" if arm.architecture["layers"] else arm.architecture["attention"]
        if arm.name not in looks and variant in variants and variants.index(variant) in free:
            free.remove(variants.index(variant))
            looks[arm.name] = look(variants.index(variant))
    spare = chain(reversed(free), count(len(_COLOURS)))
    looks |= {name: look(next(spare)) for name in sorted({a.name for a in named} - looks.keys())}
    return looks | {name: look(n) for n, name in enumerate(variants) if name not in looks}


def look(n: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[n % len(_COLOURS)],
        "marker": _MARKERS[n % len(_MARKERS)],
        "linestyle": _DASHES[n % len(_DASHES)],
    }


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Plain numbers, and enough of them when the axis spans less than a decade."""
    steps = (1, 2, 5) if high / low < 200 else (1,)
    axis.set_major_locator(MaxNLocator(5) if high / low < 6 else LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(SHORT)
