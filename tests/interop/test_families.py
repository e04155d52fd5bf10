"""Each family against transformers, in and out, on models with noise on every parameter."""

import json
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import random_model, random_tokens
from tests.interop.llamas import (
    BOS,
    EOS,
    EOT,
    TINY,
    edit_config,
    edit_weights,
    remember_longer,
    write_llama,
)
from zoo import interop
from zoo.data.tokenizer import ByteTokenizer, JsonTokenizer
from zoo.interop import exported
from zoo.interop.families import FAMILIES
from zoo.storage.saved import Saved

TOKENS = random_tokens(2, 70) % 32  # past every window and top-k, and a chunk of the delta rule
LARGER = {
    "hidden_size": 48,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
LATENT = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 5,
    "kv_lora_rank": 12,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
LARGER_LATENT = (
    LATENT | LARGER | {"num_key_value_heads": 6, "qk_rope_head_dim": 6, "v_head_dim": 10}
)
MSCALE = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}
INDEXER = {"index_topk": 11, "index_n_heads": 24, "index_head_dim": 12}  # enough that none tie at 0
GDN = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
KDA = {"num_heads": 3, "head_dim": 6, "short_conv_kernel_size": 3}
THEIRS = {
    "llama": [{}, LARGER | {"head_dim": 12, "rope_parameters": YARN}],
    "mistral": [{"sliding_window": 9}, LARGER | {"sliding_window": 33}],
    "qwen2": [{}, LARGER | WINDOW | {"max_window_layers": 2}],
    "qwen3": [{}, LARGER | WINDOW | {"max_window_layers": 0, "head_dim": 10}],
    "smollm3": [{"no_rope_layers": [0, 1]}, LARGER | WINDOW],
    "qwen3_5_text": [
        GDN | {"full_attention_interval": 2},
        GDN | LARGER | {"linear_conv_kernel_dim": 2, "partial_rotary_factor": 0.5},
    ],
    "deepseek_v3": [
        LATENT | {"rope_interleave": False},
        LARGER_LATENT | MSCALE | {"q_lora_rank": None},
    ],
    "deepseek_v32": [LATENT | INDEXER, LARGER_LATENT | INDEXER | MSCALE],
    "kimi_linear": [
        LATENT | {"linear_attn_config": KDA | {"kda_layers": [1], "full_attn_layers": [2]}},
        LARGER_LATENT | {"q_lora_rank": None, "linear_head_dim": 8, "linear_num_heads": 2},
    ],
}
GATED = {"attention": "gqa", "output_gate": True}
DSA = {"router": "dsa", "top_k": 9, "router_args": {"heads": 24}}
OURS = [  # the family that each should leave as, its variant, and more settings
    ("llama", "mqa", {"tie_embeddings": False, "rope_scaling": {"factor": 2}}),
    ("llama", "moba", {"routing": None, "rope_scaling": {"factor": 2, "original_length": 32}}),
    ("llama", "gqa", {"attention_args": {"bias": True}}),
    ("mistral", "mha", {"d_model": 36}),  # a llama's heads must divide its width
    ("qwen3", "gqa", {"attention_args": {"qk_norm": True, "bias": True}}),
    ("smollm3", "gqa", {"layers": [{"window": 5}, {}]}),
    ("smollm3", "mha", {"rope": False}),
    ("qwen3_5_text", "gdn", {}),
    (
        "qwen3_5_text",
        "gdn",
        {"layers": ["gdn", GATED | {"attention_args": {"qk_norm": True, "bias": True}}]},
    ),
    ("deepseek_v3", "mla", {}),
    ("deepseek_v32", "mla", {"routing": DSA}),
    ("kimi_linear", "kda", {}),
    ("kimi_linear", "mla", {"rope": False}),
    ("kimi_linear", "kda", {"layers": ["kda", {"attention": "mla", "rope": False}]}),
]


def from_pretrained(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def export(source, folder):
    interop.export(source, folder, format="transformers")
    return from_pretrained(folder)


def save(model, folder, tokenizer=None):
    exported.write(Saved(model.architecture, model.state_dict().items, lambda: tokenizer), folder)
    return folder


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_their_models_come_in_and_go_out(tmp_path, family, size):
    want = write_llama(tmp_path / "in", family, **THEIRS[family][size])(TOKENS).logits
    (tmp_path / "in/tokenizer.json").unlink()
    assert_close(zoo.load(tmp_path / "in")(TOKENS), want)
    again = export(tmp_path / "in", tmp_path / "out")
    assert again.config.model_type == family
    assert_close(again(TOKENS).logits, want)
    assert interop.read(tmp_path / "out").architecture == interop.read(tmp_path / "in").architecture


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_mean_what_they_do_in_transformers(tmp_path, family):
    from transformers import AutoConfig

    given = {key: TINY[key] for key in ("vocab_size", "intermediate_size", "pad_token_id")}
    given |= {"hidden_size": 4096, "num_hidden_layers": 9, "first_k_dense_replace": 9}
    given["num_attention_heads"] = 128 if "deepseek" in family else 32
    AutoConfig.for_model(family, **given).save_pretrained(tmp_path)
    spelt_out = interop.read(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": family}))
    terse = interop.read(tmp_path)
    assert (terse.architecture, terse.seq_len) == (spelt_out.architecture, spelt_out.seq_len)


def test_the_text_model_inside_a_multimodal_qwen(tmp_path):
    from transformers import AutoConfig, Qwen3_5ForConditionalGeneration

    text = write_llama(tmp_path / "text", "qwen3_5_text", **THEIRS["qwen3_5_text"][0])
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=vision | {"out_hidden_size": 32}
    )
    whole = Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path / "whole")
    edit_weights(tmp_path / "whole", lambda weights: weights | {"mtp.fc.weight": torch.ones(2, 2)})
    assert_close(zoo.load(tmp_path / "whole")(TOKENS), whole.eval()(TOKENS).logits)
    edit_config(tmp_path / "whole", quantization_config={"quant_method": "fp8"})
    with pytest.raises(zoo.ZooError, match="quantised"):
        zoo.load(tmp_path / "whole")


def test_a_bias_on_the_output_is_refused(tmp_path):
    write_llama(tmp_path, attention_bias=True)
    with pytest.raises(zoo.ZooError, match=r"o_proj\.bias"):
        zoo.load(tmp_path)


@pytest.mark.parametrize(("family", "name", "settings"), OURS, ids=str)
def test_our_models_go_out_and_come_back(tmp_path, family, name, settings):
    model = random_model(name, **{"vocab_size": 320} | settings)
    remember_longer(model)
    want = model(TOKENS)[..., :256]
    theirs = export(save(model, tmp_path / "ours", ByteTokenizer()), tmp_path / "out")
    assert theirs.config.model_type == family
    assert_close(theirs(TOKENS).logits, want)
    assert_close((back := zoo.load(tmp_path / "out"))(TOKENS), want)
    assert back.tokenizer.same_as(ByteTokenizer())
    new = theirs.generate(TOKENS[:1, :12], max_new_tokens=3, do_sample=False, eos_token_id=None)
    assert [new[0, 12:].tolist()] == back.generate(TOKENS[:1, :12], 3, temperature=0, stop=[])


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("tpa", {}, "model.attention tpa has no counterpart"),
        ("gla2", {}, "model.attention gla2"),
        ("gqa", {"layers": ["gqa", "mla"]}, "model.attention gqa with mla"),
        ("gqa", {"sink": True}, r"model.sink \(True in layer 0\)"),
        ("gqa", {"conv": 4}, "model.conv .* has no counterpart"),
        ("moba", {}, r"model.routing.router \(moba"),
        ("gqa", {"output_gate": True}, "model.output_gate"),
        ("gqa", {"attention_args": {"rope_dim": 4}}, "rope_dim"),
        ("gqa", {"layers": [{"window": 4}, {"window": 8}]}, r"model.window \(8 in layer 1\)"),
        ("gqa", {"layers": ["mha", "mqa"]}, "kv_heads"),
        ("gqa", {"layers": [{}, {"rope_base": 50.0}]}, "rope_base"),
        ("gqa", {"rope_scaling": {"factor": 2, "mscale": 1.0}}, "rope_scaling"),
        ("mla", {"window": 8}, "model.window"),
        ("mla", {"routing": DSA | {"decode": "full"}}, "routing.decode"),
        ("mla", {"routing": DSA | {"full_layers": [1]}}, r"routing.router \(off in layer 1"),
        ("mla", {"routing": DSA | {"router_args": {"rope_dim": 2}}}, "router_args.rope_dim"),
        ("mla", {"routing": DSA, "attention_args": {"q_rank": 0}}, "q_rank"),
        ("kda", {"layers": ["kda", "mla"]}, r"model.rope \(True in layer 1\) would be False"),
    ],
    ids=str,
)
def test_a_setting_with_no_counterpart_is_named(tmp_path, name, settings, named):
    source = save(random_model(name, **settings), tmp_path / "ours")
    with pytest.raises(zoo.ZooError, match=named):
        interop.export(source, tmp_path / "out", format="transformers")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.routing.top_k=2", "--model.routing.full_after=0.5", "--data.tokenizer=bpe:300"],
        ["--model.attention=mla"],
    ],
    ids=["routing that ended", "mla on bytes"],
)
def test_a_trained_model_writes_the_same_text_in_transformers(lab, flags):
    from transformers import AutoTokenizer

    with torch.enable_grad():
        lab.fit("run", "--trainer.max_steps=40", "--trainer.val_check_interval=40", *flags)
    lab.zoo("export", lab.checkpoint("run"), "out", "--format=transformers")
    theirs, tokenizer = from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    prompt = "naïve 🦉\x00 .\n\t    def _get_option"
    ids = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32)[0]
    flags = f"--prompt={prompt}", "--max_new_tokens=32", "--temperature=0", "--device=cpu"
    assert tokenizer.decode(ids) + "\n" == lab.zoo("generate", lab.checkpoint("run"), *flags)
    ours = zoo.load(lab.checkpoint("run"))
    assert_close(theirs(ids[None]).logits, ours(ids[None])[..., : len(tokenizer)])
    assert theirs.generation_config.eos_token_id == tokenizer.eos_token_id == ours.tokenizer.eos_id
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight


def test_start_and_end_tokens_go_out_as_the_model_used_them(lab, llama):
    from transformers import AutoTokenizer

    lab.zoo("export", llama, "out", "--format=transformers", "--dtype=bf16")
    theirs = from_pretrained("out")
    assert (theirs.dtype, theirs.generation_config.eos_token_id) == (torch.bfloat16, [EOS, EOT])
    assert AutoTokenizer.from_pretrained("out").encode("ab") == [BOS, 0, 1]

    # As `data.tokenizer`, a file's start token is not used, and a missing end token is added.
    spec = json.loads((llama / "tokenizer.json").read_text())
    unmarked = JsonTokenizer("unmarked", json.dumps(spec | {"added_tokens": []}))
    save(random_model("mha"), Path("ours"), unmarked)
    lab.zoo("export", "ours", "unmarked", "--format=transformers")
    tokenizer = AutoTokenizer.from_pretrained("unmarked")
    assert (tokenizer.encode("ab"), tokenizer.eos_token_id) == ([0, 1], unmarked.eos_id)
    assert zoo.load("unmarked").tokenizer.stop_ids == [unmarked.eos_id]


def test_qwen2s_own_tokenizer_keeps_its_family(tmp_path):
    from transformers import AutoTokenizer, Qwen2Tokenizer

    write_llama(tmp_path / "in", "qwen2", eos_token_id=3)
    vocab = {"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3}
    Qwen2Tokenizer(vocab, [("Ġ", "a")]).save_pretrained(tmp_path / "in")
    assert export(tmp_path / "in", tmp_path / "out").config.model_type == "qwen2"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.encode("a a"), len(tokenizer)) == ([0, 2], 4)
