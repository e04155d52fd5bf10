"""What a study may ask to be drawn. It is checked before any run starts."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.storage.records import POSITION_RANGES

KINDS = "curves", "points", "differences", "positions", "scaling", "published"


@dataclass(frozen=True)
class Panel:
    """One pair of axes. docs/sweeps.md describes the keys."""

    kind: str
    title: str = ""
    x: str = "cache_bytes"
    y: str = "val/loss"
    xlabel: str = ""
    ylabel: str = ""
    log: str = ""
    group: str = ""
    arms: list = field(default_factory=list)
    levels: list = field(default_factory=list)
    skip: float = 0.0
    join: bool = False
    front: bool = False
    relative: bool = False
    sixteenth: int = 0
    dense: bool = False
    source: str = ""
    values: dict = field(default_factory=dict)
    laws: dict = field(default_factory=dict)


DEFAULT_FIGURES: dict[str, Any] = {
    "overview": [{"kind": "curves", "skip": 0.1}, {"kind": "points", "front": True, "log": "x"}]
}


def checked_figures(figures: Mapping[str, Any], arms: Collection[str]) -> dict[str, Any]:
    """Each figure as a list of panels."""
    listed = {str(k): v if isinstance(v, list) else [v] for k, v in figures.items()}
    for name, panels in listed.items():
        for panel in panels or [None]:
            if problem := _problem(panel, arms):
                raise ZooError(f"figures: {name}: {problem}")
    return listed


def _problem(given: Any, arms: Collection[str]) -> str | None:
    if not isinstance(given, dict) or given.get("kind") not in KINDS:
        return f"a panel needs a kind. The choices are: {', '.join(KINDS)}."
    defaults = asdict(Panel(""))
    for key, value in given.items():
        if key not in defaults:
            known = (f.name for f in fields(Panel))
            return f"'{key}' is not a panel's key. {suggest(str(key), known)}"
        wanted = type(defaults[key])
        if type(value) is not wanted and (wanted, type(value)) != (float, int):
            return f"{key} must be {wanted.__name__}, not {value!r}."
    panel = Panel(**given)
    for arm in map(str, panel.arms + panel.levels):
        if arm not in arms:
            return f"'{arm}' is not an arm. {suggest(arm, arms)}"
    if not 0 <= panel.sixteenth <= POSITION_RANGES:
        return f"sixteenth runs from 1 to {POSITION_RANGES}."
    if panel.kind == "published" and not panel.source:
        return "published values need a source."
    series = (v.values() if isinstance(v, dict) else [v] for v in panel.values.values())
    if not all(type(number) in (int, float) for numbers in series for number in numbers):
        return "each of values is a number, or `x: y` pairs."
    for law in panel.laws.values():
        if not isinstance(law, list) or [type(n) in (int, float) for n in law] != [True, True]:
            return "each of laws is [a, b]."
    return None
