"""A study's conditions. Each group, and each figure that draws one, is repeated under each."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zoo.errors import ZooError
from zoo.studies.judging.by_condition import name_of
from zoo.studies.judging.results import CONTROLS
from zoo.studies.reporting.layout import KEYS, Groups, checked_figures
from zoo.training import identity

if TYPE_CHECKING:
    from zoo.studies.sweeping.planning import RunPlan

Origins = Mapping[str, Sequence[str]]  # for each repeat, its group and its condition


def repeated_figures(given: Mapping[str, Any], groups: Groups, origins: Origins) -> dict[str, Any]:
    """Each figure once for each condition. A panel that names a condition's group keeps to it."""
    written = {group: groups[name] for name, (group, _) in origins.items()}
    figures = {}
    for name, panels in checked_figures(given, written | dict(groups)).items():
        if len(written) > 1 and any(panel["kind"] == "scaling" for panel in panels):
            raise ZooError(
                f"figures: {name}: one scaling law cannot span both groups and conditions."
            )
        for condition in dict.fromkeys(condition for _, condition in origins.values()):
            under = [_under(condition, panel, list(written)) for panel in panels]
            figures[name if under == panels else f"{name}-{condition}"] = under
    return figures


def _under(condition: str, panel: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    group = panel.get("group") or groups[0]
    if "group" not in KEYS[panel["kind"]] or group not in groups:
        return panel
    title = f"{panel['title']} ({condition})" if panel.get("title") else condition
    return panel | {"group": name_of(group, condition), "title": title}


def require_distinct(
    plans: Sequence["RunPlan"], origins: Origins, baselines: Mapping[str, str]
) -> None:
    """Refuse two conditions with the same runs: a verdict would seem to hold under both."""
    settings, seen = defaultdict(list), dict[tuple[str, str, str], str]()
    for plan in plans:
        settings[plan.group, plan.arm].append(identity.settings(plan.recipe))
    for (name, arm), own in settings.items():
        if name in origins and arm not in (baselines[name], *CONTROLS):
            group, condition = origins[name]
            key = group, arm, json.dumps([own, settings[name, baselines[name]]], sort_keys=True)
            if (twin := seen.setdefault(key, condition)) != condition:
                raise ZooError(
                    f"The conditions {twin} and {condition} give the same runs of {arm} and of "
                    "its baseline. Does a flag or an arm override both?"
                )
