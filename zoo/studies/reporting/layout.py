"""What a study may ask to be drawn. It is checked before any run starts."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.storage.records import POSITION_RANGES
from zoo.studies.reporting.spending import SPENT

_TEXT = "kind", "title", "xlabel", "ylabel"
KEYS = {
    "curves": (*_TEXT, "log", "group", "arms", "x", "y", "skip"),
    "points": (*_TEXT, "log", "group", "arms", "x", "y", "join", "front", "levels"),
    "differences": (*_TEXT, "group", "arms"),  # a logarithm would hide all that are below zero
    "positions": (*_TEXT, "log", "group", "arms", "relative"),
    "lengths": (*_TEXT, "group", "arms", "relative"),
    "rates": (*_TEXT, "group", "arms"),
    "scaling": (*_TEXT, "log", "arms", "sixteenth", "dense", "skip"),
    "published": (*_TEXT, "log", "y", "source", "values", "laws"),
}
Groups = Mapping[str, Collection[str]]  # their arms, by name


@dataclass(frozen=True)
class Panel:
    """One pair of axes. docs/reports.md describes the keys."""

    kind: str
    title: str = ""
    x: str = ""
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

    def __post_init__(self) -> None:
        if not self.x:
            object.__setattr__(self, "x", "tokens" if self.kind == "curves" else "cache_bytes")


def checked_figures(figures: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    """Each figure as a list of panels. `values.require_known` checks what they plot."""
    checked: dict[str, Any] = {}
    for name, given in figures.items():
        panels = checked[str(name)] = list(map(_with_names_as_text, _listed(given)))
        for panel in panels:
            if problem := _wrong_key(panel) or _wrong_value(Panel(**panel), groups):
                raise ZooError(f"figures: {name}: {problem}")
    return checked


def _listed(given: Any) -> list[Any]:
    return given if given and isinstance(given, list) else [given]


def _with_names_as_text(panel: Any) -> Any:
    """YAML reads an arm or a group named 64 as a number."""
    if not isinstance(panel, dict):
        return panel
    names: dict[str, Any] = {
        key: list(map(str, panel[key]))
        for key in ("arms", "levels")
        if type(panel.get(key)) is list
    }
    if type(panel.get("group")) in (int, float):
        names["group"] = str(panel["group"])
    return panel | names


def _wrong_key(given: Any) -> str | None:
    if not isinstance(given, dict) or (kind := str(given.get("kind"))) not in KEYS:
        return f"a panel needs a kind. The choices are: {', '.join(KEYS)}."
    defaults = asdict(Panel(""))
    for key, value in given.items():
        if key not in KEYS[kind]:
            return f"'{key}' is not a key of a {kind} panel. {suggest(str(key), KEYS[kind])}"
        wanted = type(defaults[key])
        if type(value) is not wanted and (wanted, type(value)) != (float, int):
            return f"{key} must be {wanted.__name__}, not {value!r}."
    return None


def _wrong_value(panel: Panel, groups: Groups) -> str | None:
    if (group := panel.group or next(iter(groups))) not in groups:
        return f"'{group}' is not a group. {suggest(group, filter(None, groups))}"
    drawn = list(groups) if panel.kind == "scaling" else [group]
    arms = {arm for name in drawn for arm in groups[name]}
    for arm in panel.arms + panel.levels:
        if arm not in arms:
            where = f" of {' or '.join(drawn)}" if group else ""
            return f"'{arm}' is not an arm{where}. {suggest(arm, arms)}"
    if panel.kind == "curves" and panel.x not in SPENT:
        return f"x of a curves panel is one of {', '.join(SPENT)}, not '{panel.x}'."
    if panel.log not in ("", "x", "y", "xy"):
        return f"log must be x, y or xy, not '{panel.log}'."
    if panel.relative and "y" in panel.log:
        return "log: y would hide the relative losses that are below zero."
    if not 0 <= panel.skip < 1:
        return f"skip is a share of training, from 0 to below 1, not {panel.skip}."
    if not 0 <= panel.sixteenth <= POSITION_RANGES:
        return f"sixteenth runs from 1 to {POSITION_RANGES}."
    if panel.kind == "published" and not panel.source:
        return "published values need a source."
    if panel.kind == "published" and not (panel.values or panel.laws):
        return "a published panel needs values or laws."
    series = (v.values() if isinstance(v, dict) else [v] for v in panel.values.values())
    if not all(type(number) in (int, float) for numbers in series for number in numbers):
        return "each of values is a number, or `x: y` pairs."
    for law in panel.laws.values():
        if not isinstance(law, list) or [type(n) in (int, float) for n in law] != [True, True]:
            return "each of laws is [a, b]."
    return None
