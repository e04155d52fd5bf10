"""How the entries of `model.layers` combine with the model's own settings, all as plain dicts."""

from collections.abc import Mapping
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.model.layer import default_routing
from zoo.registered import DESIGN, entries_of

Settings = dict[str, Any]

GEOMETRY = "n_heads", "head_dim", "rope_base", "rope_scaling"
OF_ALL_LAYERS = "full_layers", "full_after", "decode"  # of `routing`
_OVERRIDDEN_IN_ENTRIES = "routing", "window", "rope_base", "rope_scaling"


def merged(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Mappings merge by key, but another router starts from its own options."""
    result = dict(settings)
    for key, new in changes.items():
        if isinstance(new, dict) and isinstance(old := settings.get(key), dict):
            if new.get("router", old.get("router")) != old.get("router"):
                old = old | {"router_args": {}, "warmup": None}
            new = old | new
        result[key] = new
    return result


def with_entry(model: Settings, entry: Settings) -> Settings:
    """The settings of a model that has only this entry's design."""
    if unknown := entry.keys() - {*DESIGN, *GEOMETRY}:
        key = min(unknown, key=str)
        raise ZooError(f"a layer cannot set {key}. {suggest(str(key), DESIGN + GEOMETRY)}")
    routing = entry.get("routing")
    if isinstance(routing, dict) and (shared := routing.keys() & {*OF_ALL_LAYERS}):
        key = min(shared)
        raise ZooError(f"routing.{key} is for the whole model. Set model.routing.{key}.")
    inherited = model | {"layers": None}
    if entry.get("attention", model["attention"]) != model["attention"]:
        inherited["attention_args"] = {}
        if model["routing"] is None or default_routing(model["attention"]):  # that variant's own
            inherited["routing"] = "auto"
    return merged(inherited, entry)


def overridden(model: Settings, changes: Mapping[str, Any]) -> Settings:
    """The model's settings with some changed.

    If entries of `layers` have their own routing, window or RoPE, the change is made in those
    entries, and the layers that had none still have none.
    """
    changes = dict(changes)
    entries = [] if "layers" in changes else entries_of(model)
    for key in _OVERRIDDEN_IN_ENTRIES:
        if key in changes and any(entry.get(key) for entry in entries):
            change = {key: changes[key] if model[key] else changes.pop(key)}
            entries = [merged(entry, change) if entry.get(key) else entry for entry in entries]
            changes["layers"] = entries
    if changes.get("attention", model["attention"]) != model["attention"] and not model["routing"]:
        model = model | {"routing": "auto"}
    return merged(model, changes)
