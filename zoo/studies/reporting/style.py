"""How arms and axes look, the same in every figure."""

from collections.abc import Collection, Iterable
from typing import Any

from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from zoo.studies.judging.ranking import Arm
from zoo.studies.reporting.names import short

Look = dict[str, Any]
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
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3
}
LABELS = {
    "val/loss": "Validation loss",
    "test/loss": "Test loss",
    "train/loss": "Training loss",
    "val/perplexity": "Validation perplexity",
    "val/accuracy": "Validation accuracy",
    "val/bits_per_byte": "Validation bits per byte",
    "tokens": "Training tokens",
    "flops": "Training FLOPs",
    "seconds": "Training time (seconds)",
    "cache_bytes": "Cache (bytes per token)",
    "cache_bytes_per_device": "Cache on one device (bytes per token)",
    "cache_per_token": "Cache (numbers per token)",
    "total_parameters": "Parameters, with tables",
    "attended_share": "Share of causal pairs read",
}
# Searched for distance in Oklab, also as colour-blind readers see them. The first lie farthest
# apart, which is why colours go by an arm's place in its report and not by its variant.
_COLOURS = (
    *("#111111", "#0066cc", "#dd5500", "#ffbb22", "#661177", "#00ee99", "#22aaff", "#884400"),
    *("#bb2288", "#aaccff", "#006655", "#770022", "#dd77cc", "#2222aa", "#aaaa55", "#7777ff"),
)
# The three counts share no factor, so a colour that recurs has another marker and dash.
_MARKERS = "osD^vP<X>*dph"
_DASHES = "-", "--", "-.", (0, (6, 1.5)), (0, (4, 1.2, 1, 1.2, 1, 1.2))
_CONTROLS: list[Look] = [
    {"color": "#8c8c8c", "marker": "x", "linestyle": ":"},
    {"color": "#8c8c8c", "marker": "+", "linestyle": (0, (1, 4))},
]
RING: Look = {"marker": "o", "ms": 13, "mfc": "none", "mec": "0.45", "mew": 0.8}
SHORT = FuncFormatter(lambda x, _: _tick(x).replace("-", "−"))
POWERS = FuncFormatter(lambda x, _: f"{x:.3g}".replace("e+0", "e").replace("e+", "e"))  # of FLOPs


class Looks(dict[str, Look]):
    """By name, for one report. A new name, such as a published series', takes the next look."""

    def __missing__(self, name: str) -> Look:
        self[name] = look(sum(each not in _CONTROLS for each in self.values()))
        return self[name]


def look(n: int) -> Look:
    return {
        "color": _COLOURS[n % len(_COLOURS)],
        "marker": _MARKERS[n % len(_MARKERS)],
        "markeredgecolor": "0.15",  # or the pale ones would fade into the page
        "markeredgewidth": 0.4,
        "linestyle": _DASHES[n % len(_DASHES)],
    }


def styles(arms: Iterable[Arm], baselines: Collection[str] = ()) -> Looks:
    """Controls are grey and a baseline is black. The rest go by name, which no new seed changes."""
    ordered = sorted(arms, key=lambda a: (a.name not in baselines, a.runs[0].group, a.name))
    controls = dict.fromkeys(arm.name for arm in ordered if arm.is_control)
    looks = Looks(zip(controls, _CONTROLS, strict=False))
    return Looks({arm.name: looks[arm.name] for arm in ordered})


def _tick(x: float) -> str:
    return short(x) if abs(x) >= 1e4 or x % 1000 == 0 else f"{round(x, 12):.4g}"


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Plain numbers, and enough of them when the axis spans less than a decade."""
    steps = (1, 2, 5) if high / low < 200 else (1,)
    axis.set_major_locator(MaxNLocator(5) if high / low < 6 else LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(SHORT)
