"""RoPE's settings, as transformers spells them and as we do."""

from dataclasses import replace
from typing import Any

from zoo.attention.rope import RopeScaling, yarn_gain

_LENGTH = "original_max_position_embeddings"
_KEYS = {  # by type, our setting: their key
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_length": _LENGTH,
        "low_turns": "low_freq_factor",
        "high_turns": "high_freq_factor",
    },
    "yarn": {
        "factor": "factor",
        "original_length": _LENGTH,
        "beta_slow": "beta_slow",
        "beta_fast": "beta_fast",
        "truncate": "truncate",
        "attention_factor": "attention_factor",
    },
}
TYPES = "default", *_KEYS
KNOWN = {
    *(key for keys in _KEYS.values() for key in keys.values()),
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "mscale", "mscale_all_dim"),
    "finetuned",  # matters only to dynamic YaRN
    *("mrope_section", "mrope_interleaved"),  # text has the same position on all three axes
}


def parameters(config: dict[str, Any]) -> dict[str, Any]:
    """RoPE's keys, from transformers 5's `rope_parameters` or from the older spelling."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layer = any(isinstance(value, dict) for value in given.values())
    return {
        "rope_type": "per layer" if by_layer else given.get("type", "default"),
        **{key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config},
        _LENGTH: config.get("max_position_embeddings"),
        **given,
        **{key: config[key] for key in config.keys() & {_LENGTH}},
    }


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_base` and `rope_scaling`. Only a family that sets `_scales_scores` has an `mscale`."""
    given, scaling = parameters(config), None
    if (kind := given["rope_type"]) != "default":
        mscale = config.get("_scales_scores") and given.get("mscale_all_dim")
        if kind == "yarn":
            given = _with_yarn_defaults(given, config["max_position_embeddings"])
        named = {ours: given[theirs] for ours, theirs in _KEYS[kind].items()}
        scaling = RopeScaling(**named, yarn=kind == "yarn", mscale=mscale or 0.0)
        if scaling.yarn and scaling.attention_factor is None:
            scaling = _with_implied_gain(scaling, given.get("mscale"), given.get("mscale_all_dim"))
    return {"rope_base": float(given["rope_theta"]), "rope_scaling": scaling}


def config(base: float, scaling: RopeScaling | None) -> dict[str, Any]:
    """RoPE's keys in the older spelling, which transformers 4 and 5 both read."""
    if scaling is None:
        return {"rope_theta": float(base)}
    kind = "yarn" if scaling.yarn else "llama3" if scaling.original_length else "linear"
    given = {theirs: getattr(scaling, ours) for ours, theirs in _KEYS[kind].items()}
    if scaling.mscale:
        given |= {"mscale": scaling.mscale, "mscale_all_dim": scaling.mscale}
    written = {
        key: value if key in (_LENGTH, "truncate") else float(value)
        for key, value in given.items()
        if value is not None
    }
    return {"rope_theta": float(base), "rope_scaling": {"rope_type": kind, **written}}


def _with_yarn_defaults(given: dict[str, Any], length: int) -> dict[str, Any]:
    return {"truncate": True, "attention_factor": None, **given} | {
        "factor": given["factor"] or length / given[_LENGTH],
        "beta_slow": given.get("beta_slow") or RopeScaling.beta_slow,
        "beta_fast": given.get("beta_fast") or RopeScaling.beta_fast,
    }


def _with_implied_gain(scaling: RopeScaling, own: float | None, whole: float | None) -> RopeScaling:
    """Set `attention_factor` only if our default differs, so that it can follow a new factor."""
    gain = yarn_gain(scaling.factor)
    if own and whole:
        gain = yarn_gain(scaling.factor, own) / yarn_gain(scaling.factor, whole)
    return scaling if gain == scaling.rotary_gain else replace(scaling, attention_factor=gain)
