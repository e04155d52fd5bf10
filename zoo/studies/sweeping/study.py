"""A study file: which recipes to compare, and what to draw."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, require_positive, suggest
from zoo.studies.judging.by_condition import name_of
from zoo.studies.judging.exams import HarnessTask, checked_tasks
from zoo.studies.judging.results import STARVED, WINDOW_LOCAL, require_smallest_difference
from zoo.studies.reporting.layout import checked_figures
from zoo.studies.sweeping import conditions, controls
from zoo.training import recipes
from zoo.training.recipes import Recipe

MAX_RUNS = 1000
_GROUP_KEYS = {
    "base": (str, dict, list),
    "arms": (dict, list),
    "grid": (dict,),
    "baseline": (str,),
    "control": (int, dict),
    "starved": (int, str, dict, list),
}
_CONDITION_KEYS = {key: _GROUP_KEYS[key] for key in ("base", "arms", "control", "starved")}
_SCALE_KEYS = _GROUP_KEYS | {
    "groups": (dict,),
    "conditions": (dict,),
    "seeds": (int, list),
    "axes": (list,),
    "learning_rates": (list,),
    "match": (str,),
    "metric": (str,),
    "smallest_difference": (float, int),
    "max_runs": (int,),
    "figures": (dict,),
    "plugins": (str, list),
    "lengths": (list,),
    "tasks": (list,),
}


@dataclass
class Group:
    """Arms that are ranked against one another. Each is a list of overlays on the base recipe.

    `block_local` and `starved` say whether the study adds those controls.
    """

    name: str
    arms: dict[str, list[Recipe]]
    baseline: str
    base: list[Recipe]
    block_local: bool = False
    starved: bool = False


@dataclass
class Study:
    name: str
    question: str
    groups: list[Group]
    seeds: list[int]
    axes: list[str]
    learning_rates: list[float] = field(default_factory=list)
    match: str | None = None
    metric: str = "val/loss"
    smallest_difference: float | None = None
    max_runs: int | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, list[str]] = field(default_factory=dict)  # as `Design.conditions`
    lengths: list[int] = field(default_factory=list)
    tasks: list[HarnessTask] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.seeds or not _distinct(self.seeds, int) or min(self.seeds) < 0:
            raise ZooError("seeds must be a count, or a list of different whole numbers.")
        if not _distinct(self.learning_rates, int, float):
            raise ZooError("learning_rates must be a list of different numbers.")
        if not _distinct(self.lengths, int) or min(self.lengths, default=2) < 2:
            raise ZooError("lengths must be a list of different whole numbers, from 2.")
        if not all(isinstance(axis, str) for axis in self.axes):
            raise ZooError("axes must be a list of settings, such as [model.n_heads].")
        if self.match not in (None, "parameters", "flops", "cache"):
            raise ZooError(f"match must be parameters, flops or cache, not '{self.match}'.")
        if len({group.starved for group in self.groups if STARVED in group.arms}) > 1:
            raise ZooError(f"starved adds an arm named {STARVED}, and there is one already.")
        require_smallest_difference(self.smallest_difference)
        if self.max_runs is not None and self.max_runs not in range(1, MAX_RUNS + 1):
            raise ZooError(f"max_runs must be from 1 to {MAX_RUNS:,}, not {self.max_runs!r}.")
        self.figures = checked_figures(self.figures, {g.name: g.arms for g in self.groups})

    @property
    def all_axes(self) -> list[str]:
        """The settings in which arms may differ: the listed ones, and those that the sweep sets."""
        searched = ["optimizer.lr"] if self.learning_rates else []
        matched = "trainer.max_steps" if self.match == "flops" else "model.ffn_dim"
        return [*self.axes, *searched, *([matched] if self.match else [])]


def load(name: str, scale: str | None = None, seeds: int | None = None, **keys: Any) -> Study:
    """A file or a bundled study, at one of its scales: by default the first.

    The seeds and any other `keys`, unless None, replace its own.
    """
    path = recipes.locate(name, recipes.bundled("studies"))
    try:
        study = _load(path, scale, seeds)
    except ZooError as error:
        raise ZooError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    return replace(study, **{key: value for key, value in keys.items() if value is not None})


def _load(path: Path, scale: str | None, seed_count: int | None) -> Study:
    require_positive(seeds=seed_count)
    spec = _patched({}, recipes.read(path), _SCALE_KEYS | {"scales": (dict,)})
    scales = {str(name): patch for name, patch in spec.pop("scales", {}).items()}
    if scale := scale or next(iter(scales), None):
        if scale not in scales:
            raise ZooError(f"there is no scale '{scale}'. {suggest(scale, scales)}")
        spec = _patched(spec, scales[scale], _SCALE_KEYS)
    _load_plugins(_listed(spec.get("plugins")), path.parent)
    groups = {
        name: reduce(partial(_patched, allowed=_GROUP_KEYS), patches, spec)
        for name, patches in (spec.get("groups") or {"": []}).items()
    }
    groups, origins = _under_conditions(groups, spec.get("conditions", {}))

    seeds = spec.get("seeds", 3) if seed_count is None else seed_count
    repeats = max(1, seeds if isinstance(seeds, int) else len(seeds))
    runs = sum(map(_arm_count, groups.values())) * repeats * len(spec.get("learning_rates") or [0])
    if runs > MAX_RUNS:
        raise ZooError(f"this is {runs:,} runs, and a study may have {MAX_RUNS:,}.")
    gridded = [str(key) for group in groups.values() for key in group.get("grid", {})]
    given = {f.name: spec[f.name] for f in fields(Study) if f.name in spec}
    given |= {
        "name": f"{path.stem}-{scale}" if scale else path.stem,
        "question": recipes.headline(path) if path.read_bytes().startswith(b"# ") else "",
        "groups": [_group(name, group, path.parent) for name, group in groups.items()],
        "seeds": list(range(seeds)) if isinstance(seeds, int) else seeds,
        "axes": [*spec.get("axes", []), *dict.fromkeys(gridded)],
        "tasks": checked_tasks(spec.get("tasks", []), path.parent),
    }
    if origins:
        arms = {group.name: group.arms for group in given["groups"]}
        given["figures"] = conditions.repeated_figures(spec.get("figures", {}), arms, origins)
    return Study(**given, origins=origins)


def _under_conditions(
    groups: dict[str, Recipe], patches: dict[str, list[Any]]
) -> tuple[dict[str, Recipe], dict[str, list[str]]]:
    """Each group under each condition, and the two names that it comes from."""
    if not patches:
        return groups, {}
    if len(patches) < 2 or "" in patches:
        raise ZooError("conditions takes two or more, each with a name.")
    if (count := len(groups) * len(patches)) > MAX_RUNS:
        raise ZooError(f"this is {count:,} groups, and a study may have {MAX_RUNS:,} runs.")
    repeats, origins = {}, {}
    for (group, spec), condition in itertools.product(groups.items(), patches):
        if (name := name_of(group, condition)) in repeats:
            raise ZooError(f"two groups and conditions are both named '{name}'.")
        repeats[name] = reduce(partial(_patched, allowed=_CONDITION_KEYS), patches[condition], spec)
        origins[name], arms = [group, condition], spec.get("arms", {})
        for arm in repeats[name].get("arms", {}).keys() - arms.keys():
            raise ZooError(f"conditions: {name}: '{arm}' is not an arm. {suggest(arm, arms)}")
    return repeats, origins


def _load_plugins(files: list[Any], folder: Path) -> None:
    for file in files:
        if not isinstance(file, str):
            raise ZooError(f"plugins must be a list of Python files, not of {file!r}.")
        from zoo.attention import plugin_files  # other studies need not wait for PyTorch

        plugin_files.load(folder / Path(file).expanduser())


def _patched(spec: Recipe, patch: Any, allowed: Mapping[str, tuple[type, ...]]) -> Recipe:
    """A scale or a group adds to the base and to each arm and group, and replaces all else."""
    if not isinstance(patch := patch or {}, dict):
        raise ZooError(f"a scale or a group takes `key: value` settings, not {patch!r}.")
    spec = dict(spec)
    for key, value in patch.items():
        if key not in allowed:
            is_setting = str(key).partition(".")[0] in recipes.SECTIONS
            hint = (
                "A recipe's settings go under `base`." if is_setting else suggest(str(key), allowed)
            )
            raise ZooError(f"'{key}' is not a study's key here. {hint}")
        if type(value) not in allowed[key]:
            kinds = " or ".join(kind.__name__ for kind in allowed[key])
            raise ZooError(f"{key} must be {kinds}, not {value!r}.")
        if key == "base":
            value = spec.get(key, []) + _listed(value)
        elif key in ("arms", "groups", "conditions"):
            named = value.items() if isinstance(value, dict) else [(v, v) for v in value]
            value = dict(spec.get(key, {}))
            for name, overlays in named:
                value[str(name)] = value.get(str(name), []) + _listed(overlays)
        spec[key] = value
    return spec


def _arm_count(spec: Recipe) -> int:
    for key, values in (grid := spec.get("grid", {})).items():
        if not isinstance(values, list) or not values:
            raise ZooError(f"grid: {key} takes a list of values, not {values!r}.")
    if not grid and not spec.get("arms"):
        raise ZooError("there is nothing to compare. Give arms or a grid.")
    added = len(spec.keys() & {"control", "starved"})
    return len(spec.get("arms") or [0]) * math.prod(map(len, grid.values())) + added


def _group(name: str, spec: Recipe, folder: Path) -> Group:
    grid, base = spec.get("grid", {}), [_overlay(each, folder) for each in spec.get("base", [])]
    arms: dict[str, list[Recipe]] = {}
    first_of: dict[str, str] = {}
    for arm, given in (spec.get("arms") or {"": []}).items():
        overlays = [_overlay(each, folder) for each in given]
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            parts = [arm, *(f"{str(key).rpartition('.')[2]}={v}" for key, v in point.items())]
            if (label := ", ".join(filter(None, parts))) in arms:
                raise ZooError(f"the grid has {label} twice.")
            arms[label] = [*overlays, point]
            first_of.setdefault(arm, label)
    named: str = spec.get("baseline", next(iter(arms)))
    if (baseline := first_of.get(named, named)) not in arms:
        raise ZooError(f"baseline '{baseline}' is not an arm. {suggest(baseline, arms)}")
    if any(arm.partition(", ")[0] == WINDOW_LOCAL for arm in arms):
        raise ZooError(f"{WINDOW_LOCAL} is the name of a control. Give the arm another.")
    if "control" in spec:
        control, overlays = controls.local(base, arms[baseline], spec["control"])
        if control in arms:
            raise ZooError(f"control adds an arm named {control}, and there is one already.")
        arms[control] = overlays
    if (design := spec.get("starved")) is not None:
        if STARVED in arms:
            raise ZooError(f"starved adds an arm named {STARVED}, and there is one already.")
        if not isinstance(design, int):
            design = [_overlay(each, folder) for each in _listed(design)]
        arms[STARVED] = controls.starved(arms[baseline], design)
    block_local = isinstance(spec.get("control"), int)
    return Group(name, arms, baseline, base, block_local, starved=design is not None)


def _overlay(given: Any, folder: Path) -> Recipe:
    if isinstance(given, str):
        return recipes.load(given, beside=folder)
    if not isinstance(given, dict):
        raise ZooError(f"{given!r} is neither a recipe's name nor `key: value` settings.")
    return given


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _distinct(values: list[Any], *kinds: type) -> bool:
    return all(type(value) in kinds for value in values) and len(set(values)) == len(values)
