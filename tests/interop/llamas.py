"""Tiny random models, written by transformers."""

import json

import torch
from safetensors.torch import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
LETTERS = "abcdefghijklmnopqrstuvwxyz .\n"
SPECIAL = "<s>", "</s>", "<|eot|>"
BOS, EOS, EOT = range(len(LETTERS), len(LETTERS) + 3)
TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": len(LETTERS) + len(SPECIAL),
    "max_position_embeddings": 48,
    "bos_token_id": BOS,
    "eos_token_id": [EOS, EOT],
    "pad_token_id": None,
}


def write_llama(folder, model_type="llama", shard="1GB", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | settings))
    with torch.no_grad():
        for weight in model.parameters():  # large enough that attention is far from uniform
            weight.normal_(*((1, 0.2) if weight.dim() == 1 else (0, weight.size(-1) ** -0.5)))
        for module in model.modules():
            if type(module).__name__ == "Qwen3_5RMSNorm":  # it adds the 1 itself
                module.weight -= 1
    remember_longer(model)
    model.save_pretrained(folder, max_shard_size=shard)
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    return model.eval()


@torch.no_grad()
def remember_longer(model):
    """A delta rule that forgets at once tests little of its memory. transformers' chunks then also
    differ from its own recurrence by more than 1e-4."""
    for name, weight in model.named_parameters():
        if name.lower().endswith("a_log"):
            weight -= 3


def edit_config(folder, drop=(), **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_weights(folder, change):
    weights = {k: w.clone() for k, w in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")


def _tokenizer():
    """One token per letter, with a post-processor laid out as Llama 3's."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    first, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    template = {
        "type": "TemplateProcessing",
        "single": [first, {"Sequence": text}],
        "pair": [first, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags}
            for i, token in enumerate(SPECIAL, BOS)
        ],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": {"type": "Sequence", "processors": [template]},
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate([*LETTERS, *SPECIAL])},
            "merges": [],
        },
    }
