"""Turn an `Architecture` into a flat dict of settings for each layer, and back.

The families' tables use these dicts. Every default is filled in and None is left out, so two layers
compute the same if their dicts are equal.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

import torch

from zoo.attention import Attention, Router
from zoo.interop.families.family import Settings
from zoo.model import Architecture
from zoo.model.layer import Layer


def _grouped(layer: Any) -> Settings:
    partial = layer.site.rope and layer.rope_dim != layer.head_dim
    return {
        "kv_heads": layer.kv_heads,
        "qk_norm": layer.q_norm is not None,
        "bias": layer.q.bias is not None,
        "rope_dim": layer.rope_dim if partial else None,
    }


def _latent(layer: Any) -> Settings:
    sizes = {name: getattr(layer, name) for name in ("kv_rank", "q_rank", "rope_dim", "value_dim")}
    return sizes | {"scale_latents": False}  # `writing` folds the gains into the weights


def _gdn(layer: Any) -> Settings:
    return _kda(layer) | {n: getattr(layer, n) for n in ("key_heads", "key_dim", "value_dim")}


def _kda(layer: Any) -> Settings:
    return {"taps": len(layer.conv.taps)}


def _dsa(router: Any) -> Settings:
    heads = router.weights.out_features
    return {"heads": heads, "width": router.width, "rope_dim": router.rope_dim}


# By name: the variant that the tables call it, and its options with their defaults decided.
_VARIANTS: dict[str, tuple[str, Callable[[Attention], Settings]]] = {
    **dict.fromkeys(("mha", "mqa", "gqa", "moba"), ("gqa", _grouped)),
    "mla": ("mla", _latent),
    "gdn": ("gdn", _gdn),
    "kda": ("kda", _kda),
}
_ROUTERS: dict[str, Callable[[Router], Settings]] = {"dsa": _dsa}
_LINEAR = "gdn", "kda"
_OF_TRAINING = "zero_init", "full_layers", "full_after", "warmup"


def of_architecture(architecture: Architecture) -> list[Settings]:
    """A setting that no table knows is kept too, so that no family can match the model."""
    shared = {each.name: getattr(architecture, each.name) for each in fields(architecture)}
    shared |= {"layers": None}
    with torch.device("meta"):
        return [dict(_flat(shared | _of_layer(layer))) for layer in architecture.all_layers()]


def _of_layer(layer: Layer) -> Settings:
    attention = layer.build_attention()
    variant, options = _VARIANTS.get(layer.attention, (layer.attention, lambda _: {}))
    site, routing = attention.site, None
    if layer.routing and (router := layer.build_router(attention)):
        decided = _ROUTERS.get(layer.routing.router, lambda _: {})(router)
        routing = asdict(layer.routing) | {"router_args": layer.routing.router_args | decided}
    return {
        **{key: value for key, value in asdict(site).items() if key != "layer"},
        "head_dim": None if variant == "gdn" else site.head_dim,  # only its options' default
        "attention": variant,
        "attention_args": layer.attention_args | options(attention),
        "routing": routing,
        "conv": layer.conv,
        "rope_base": layer.rotary.base if site.rope else None,
        "rope_scaling": layer.rotary.scaling if site.rope else None,
    }


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None and key not in _OF_TRAINING:
            yield prefix + key, value


def as_architecture(layers: list[Settings]) -> Architecture:
    """The plainest layer gives the model's settings, and the others a repeating `layers` list."""
    designs = [_nested(layer) for layer in layers]
    base = min(designs, key=lambda d: (d["attention"] in _LINEAR, not d["rope"], bool(d["window"])))
    entries = [_changes(design, base) for design in designs]
    period = next(n for n in range(1, len(entries) + 1) if entries[n:] == entries[:-n])
    pattern: Any = entries[:period] if any(entries) else None
    return Architecture(**base, layers=pattern)


def _changes(design: Settings, base: Settings) -> Settings:
    changes = {key: value for key, value in design.items() if value != base.get(key)}
    if "attention" in changes:
        changes["attention_args"] = design["attention_args"]
    return changes


def _nested(layer: Settings) -> Settings:
    """A layer's settings as a recipe would write them, without the options that are off."""
    design: Settings = {"attention_args": {}, "window": None}
    for name, value in layer.items():
        *parents, key = name.split(".")
        section = design
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    if design["attention"] == "gqa":
        args = {key: value for key, value in design["attention_args"].items() if value}
        if args["kv_heads"] == design["n_heads"]:
            design["attention"] = "mha"
            del args["kv_heads"]
        design["attention_args"] = args
    if design["attention"] == "gdn":
        design["head_dim"] = design["attention_args"]["value_dim"]
    if "routing" in design:
        design["routing"]["warmup"] = 0.0  # its router has learnt already
    return design
