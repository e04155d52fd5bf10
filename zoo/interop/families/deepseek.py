"""DeepSeek-V3 and V3.2 without experts: MLA, and MLA with the `dsa` router."""

from functools import partial

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.interop.families.family import FULL, Config, Family, LayerType
from zoo.interop.families.links import Link, renamed, within

MLA = {"attention": "mla", "attention_args.scale_latents": False}
LATENTS = {
    "n_heads": "num_attention_heads",
    "head_dim": "qk_nope_head_dim",
    "attention_args.kv_rank": "kv_lora_rank",
    "attention_args.q_rank": "q_lora_rank",
    "attention_args.rope_dim": "qk_rope_head_dim",
    "attention_args.value_dim": "v_head_dim",
}
EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"  # unused, where all are dense
WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_DEFAULTS = WIDTHS | {"q_lora_rank": 1536, "num_key_value_heads": 128, "first_k_dense_replace": 3}
_INDEXED = "indexed_attention"
_DSA = {"routing.router": "dsa", "routing.block_size": 1, "routing.decode": "routed"}
_INDEXER = {
    "routing.top_k": "index_topk",
    "routing.router_args.heads": "index_n_heads",
    "routing.router_args.width": "index_head_dim",
    "routing.router_args.rope_dim": "qk_rope_head_dim",
}


def latent_links(config: Config) -> list[Link]:
    names = {"kv_norm": "kv_a_layernorm", "output": "o_proj"}
    if config["q_lora_rank"]:
        names |= {"q_down": "q_a_proj", "q_norm": "q_a_layernorm"}
    queries = "q_b_proj" if config["q_lora_rank"] else "q_proj"
    links = [
        *renamed(names),
        _rotated_rows("q_up", queries, config["qk_nope_head_dim"], config),
        _rotated_rows("kv_down", "kv_a_proj_with_mqa", config["kv_lora_rank"], config),
        Link(["kv_up"], ["kv_b_proj.weight"], lambda w: [w[None]], lambda w: [w[0]]),
    ]
    return within("attention", "self_attn", links)


def _rotated_rows(ours: str, theirs: str, plain: int, config: Config) -> Link:
    """Heads of [plain | rotary] rows. They may pair neighbours, where we pair the two halves."""
    (link,), rotary = renamed({ours: theirs}), config["qk_rope_head_dim"]
    if not config["rope_interleave"]:
        return link

    def reorder(pairs: tuple[int, int], weight: Tensor) -> list[Tensor]:
        kept, turned = weight.unflatten(0, (-1, plain + rotary)).split([plain, rotary], dim=1)
        turned = turned.unflatten(1, pairs).transpose(1, 2).flatten(1, 2)
        return [torch.cat([kept, turned], dim=1).flatten(0, 1)]

    return Link(link.ours, link.theirs, partial(reorder, (-1, 2)), partial(reorder, (2, -1)))


def _indexed_links(config: Config) -> list[Link]:
    names = {"q": "wq_b", "k": "wk", "k_norm": "k_norm", "weights": "weights_proj"}
    indexer = renamed(names) + renamed({"k_norm": "k_norm"}, "bias")
    return latent_links(config) + within("router", "self_attn.indexer", indexer)


def read_latents(config: Config) -> Config:
    count, dense = config["num_hidden_layers"], config["first_k_dense_replace"]
    if kinds := config.get("mlp_layer_types"):
        if set(kinds) != {"dense"}:
            raise ZooError("It has experts (mlp_layer_types), which zoo cannot represent.")
    elif dense < count:
        raise ZooError(
            f"It has experts (first_k_dense_replace: {dense}), which zoo cannot represent."
        )
    if config["num_key_value_heads"] not in (None, config["num_attention_heads"]):
        raise ZooError("Latent attention needs num_key_value_heads to be num_attention_heads.")
    return {"q_lora_rank": config["q_lora_rank"] or 0}


def write_latents(config: Config) -> Config:
    return {
        "q_lora_rank": config.get("q_lora_rank") or None,
        "num_key_value_heads": config["num_attention_heads"],
        "first_k_dense_replace": config["num_hidden_layers"],
        "num_nextn_predict_layers": 0,
    }


def _read_v3(config: Config) -> Config:
    types = config.get("layer_types") or [FULL] * config["num_hidden_layers"]
    latents = read_latents(config | {"mlp_layer_types": None})  # V3 does not read that key
    return latents | {"layer_types": types, "_scales_scores": True}


def _read_v32(config: Config) -> Config:
    if not (config["rope_interleave"] and config["q_lora_rank"]):
        raise ZooError("deepseek_v32 needs rope_interleave, and a query latent (q_lora_rank).")
    types = config.get("layer_types") or [_INDEXED] * config["num_hidden_layers"]
    types = [_INDEXED if name == "deepseek_sparse_attention" else name for name in types]
    return read_latents(config) | {"layer_types": types, "_scales_scores": True}


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {FULL: LayerType(MLA, LATENTS, latent_links)},
    defaults=_DEFAULTS | {"max_position_embeddings": 4096, "rope_interleave": True},
    on_read=_read_v3,
    on_write=write_latents,
    supported=EXPERTS,
)
DEEPSEEK_V32 = Family(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    {_INDEXED: LayerType(MLA | _DSA, LATENTS | _INDEXER, _indexed_links)},
    defaults={
        **_DEFAULTS,
        "max_position_embeddings": 163_840,
        "rope_interleave": True,
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
    },
    on_read=_read_v32,
    # A model without a query latent then differs in `q_rank`, which the refusal can name.
    on_write=lambda config: write_latents(config) | {"q_lora_rank": config["q_lora_rank"] or 1536},
    supported=EXPERTS,
)
