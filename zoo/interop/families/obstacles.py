"""What a config may ask for that the zoo's transformer does not compute."""

import json
from collections.abc import Collection

from zoo.interop.families import rotary
from zoo.interop.families.family import Config

FEATURES: dict[str, Config] = {  # the keys for each, and their harmless values
    "biases": {"attention_bias": False, "mlp_bias": False, "bias": False},
    "a sliding window": {"sliding_window": None},
    "attention in chunks": {"attention_chunk_size": None},
    "an activation other than SiLU": {"hidden_act": "silu", "hidden_activation": "silu"},
    "partial rotary embeddings": {"partial_rotary_factor": 1},
    "interleaved rotary embeddings": {"rope_interleaved": False},
    "attention that is not causal": {"is_causal": True},
    "QK norms": {"qk_norm": False, "use_qk_norm": False, "qk_layernorm": False},
    "experts": {"num_experts": 0, "num_local_experts": 0, "n_routed_experts": 0},
    "capped logits": {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "a design that its type does not have": {"attn_output_gate": True, "mla_use_nope": True},
    "sizes that differ by layer": {"per_layer_config": {}},
    "multipliers": {
        "attention_multiplier": None,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    },
}


def obstacles(config: Config, supported: Collection[str] = ()) -> list[str]:
    """Each feature of the config that the zoo lacks, in words. Keys in `supported` are skipped."""
    rope = rotary.parameters(config)
    settings = config | rope
    if config.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    found = [
        f"{feature} ({key}: {json.dumps(settings[key])})"
        for feature, harmless in FEATURES.items()
        for key, value in harmless.items()
        if key not in supported and settings.get(key) not in (None, value)
    ]
    if rope["rope_type"] not in rotary.TYPES:
        found.append(f"RoPE of type '{rope['rope_type']}'")
    elif unknown := rope.keys() - rotary.KNOWN:
        found.append(f"other settings of RoPE ({', '.join(sorted(unknown))})")
    if config.get("quantization_config"):
        found.append("quantised weights (quantization_config)")
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        found.append("modelling code of its own (auto_map)")
    return found
