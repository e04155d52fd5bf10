"""Check and complete the design that a model is converted to. No weights are read here."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import torch

from zoo.attention import registry
from zoo.errors import ZooError
from zoo.model import Architecture, pattern
from zoo.model.layer import Layer, default_routing
from zoo.registered import DESIGN
from zoo.storage.saved import require_same_architecture


def require_convertible(old: Architecture, new: Architecture, keep_layers: int) -> None:
    try:
        free = *DESIGN, *pattern.GEOMETRY, "layers", "zero_init"
        require_same_architecture("the original", old, new, free)
    except ZooError as error:
        raise ZooError(f"{error} A conversion changes only the attention.") from None
    if keep_layers and keep_layers >= (changed := len(changed_layers(old, new))):
        raise ZooError(
            f"convert.keep_layers is {keep_layers}, and the new design changes {changed} layers."
        )


def require_trained_routers(old: Architecture, new: Architecture) -> None:
    """Refuse new router weights where nothing will train them: they would be scored as random."""
    for before, after in zip(old.all_layers(), new.all_layers(), strict=False):
        weights = _router_weights(after)
        if after.routing and weights and weights != _router_weights(before):
            raise ZooError(
                f"The router {after.routing.router} has new weights, and nothing here would train "
                "them. Use zoo convert, with convert.tokens above 0."
            )


def _router_weights(layer: Layer) -> list[tuple[type, str, torch.Size]]:
    with torch.device("meta"):
        router = layer.build_router(layer.build_attention())
    weights = router.named_parameters() if router is not None else ()
    return [(type(router), name, weight.shape) for name, weight in weights]


def changed_layers(old: Architecture, new: Architecture) -> list[int]:
    pairs = zip(old.all_layers(), new.all_layers(), strict=False)  # a new depth is refused later
    return [n for n, (a, b) in enumerate(pairs) if _as_it_runs(a) != _as_it_runs(b)]


def _as_it_runs(layer: Layer) -> Layer:
    """Without the routing settings that only schedule training."""
    once_trained: dict[str, Any] = {"warmup": None, "full_layers": [], "full_after": None}
    return replace(layer, routing=layer.routing and replace(layer.routing, **once_trained))


def with_suited_options(old: Architecture, new: Architecture) -> Architecture:
    """Fill in the `attention_args` that were not given.

    A layer that keeps its variant keeps its options. A new variant takes its `defaults_from`.
    """

    def options(layer: Layer) -> dict[str, Any]:
        before, variant = old.layer(layer.site.layer), registry.variant(layer.attention)
        with torch.device("meta"):
            suited = variant.defaults_from(before.build_attention())
        if layer.attention == before.attention:
            suited = before.attention_args
        known = registry.options(variant)  # a subclass may take fewer than its parent
        args = {key: value for key, value in suited.items() if key in known}
        return {"attention_args": args | layer.attention_args}

    return new.varied(options) if new.layers else replace(new, **options(new.layer(0)))


def keeping(old: Architecture, new: Architecture, kept: Collection[int]) -> Architecture:
    """The new design, except that the layers in `kept` have the old one."""
    layers = [(old if n in kept else new).layer(n) for n in range(new.n_layers)]
    # An entry holds only what differs, so that later changes to `model` still reach its layer.
    ours = [layer.attention_args for layer in layers if layer.attention == new.attention]
    common = {k: v for k, v in new.attention_args.items() if all(a.get(k) == v for a in ours)}
    model = new.to_dict() | {"attention_args": common if ours else {}}
    return Architecture.from_dict(model | {"layers": [_entry(layer, model) for layer in layers]})


def _entry(layer: Layer, model: dict[str, Any]) -> dict[str, Any]:
    """The entry of `model.layers` that gives this layer."""
    site, entry = layer.site, {"attention": layer.attention}
    own = {
        **{key: getattr(site, key) for key in ("output_gate", "window", "sink", "rope")},
        **{"n_heads": site.n_heads, "head_dim": site.head_dim, "conv": layer.conv},
        "rope_base": layer.rotary.base,
        "rope_scaling": layer.rotary.scaling and asdict(layer.rotary.scaling),
        "attention_args": layer.attention_args,
        "routing": layer.routing and asdict(layer.routing),
    }
    inherited = pattern.with_entry(model, entry)
    if inherited["routing"] == "auto" and not default_routing(layer.attention):
        inherited["routing"] = None
    differing = {key: value for key, value in own.items() if value != inherited[key]}
    if differing.get("routing"):
        for key in pattern.OF_ALL_LAYERS:
            del differing["routing"][key]
    return entry | differing
