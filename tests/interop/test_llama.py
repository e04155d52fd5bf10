import pytest
import torch

import zoo
from tests.interop.llamas import BOS, EOS, EOT, edit_config, edit_weights, write_llama
from zoo.data.datamodule import TextData
from zoo.training import resolving

TOKENS = torch.randint(32, (2, 300), generator=torch.Generator().manual_seed(0))
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 5.0,
    "original_max_position_embeddings": 128,  # of 8 pairs, 2 are kept, 1 is blended and 5 slowed
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONG = {"head_dim": 16, "max_position_embeddings": 1024}


@torch.no_grad()
def assert_same_logits(folder, theirs):
    want = theirs(TOKENS).logits
    torch.testing.assert_close(zoo.load(folder)(TOKENS), want, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1, "head_dim": 12},
        {"tie_word_embeddings": True, "rms_norm_eps": 1e-2},
        {"shard": "20KB"},
        {"model_type": "mistral", "sliding_window": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, settings):
    assert_same_logits(tmp_path, write_llama(tmp_path, **settings))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard" in settings)


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3,
        {"type": "linear", "factor": 4.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 0.9},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},  # only DeepSeek scales its scores by it
    ],
    ids=str,
)
def test_rope_scaling_in_both_spellings(tmp_path, scaling):
    theirs = write_llama(tmp_path, rope_parameters=scaling | {"rope_theta": 5000.0}, **LONG)
    assert_same_logits(tmp_path, theirs)
    edit_config(tmp_path, drop=["rope_parameters"], rope_theta=5000, rope_scaling=scaling)
    assert_same_logits(tmp_path, theirs)
    unscaled = zoo.load(tmp_path, rope_scaling=None)(TOKENS)
    assert not torch.allclose(unscaled, theirs(TOKENS).logits, atol=0.1)


def test_old_files_with_frequencies_and_a_tied_head_saved_twice(tmp_path):
    theirs = write_llama(tmp_path, tie_word_embeddings=True)
    (tmp_path / "model.safetensors").unlink()
    weights = theirs.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert "lm_head.weight" in weights
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"attention_bias": True}, r"lacks the tensor layers\.0\.self_attn\.q_proj\.bias"),
        ({"model_type": "mistral", "attention_bias": True}, "biases .attention_bias"),
        ({"mlp_bias": True}, "biases .mlp_bias"),
        ({"sliding_window": 4096}, "sliding window .sliding_window: 4096"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "ministral"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"per_layer_config": {"1": {"head_dim": 4}}}, "per_layer_config"),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 1}, "experts .first_k_dense"),
        ({"model_type": "deepseek_v3"}, "num_key_value_heads"),
        ({"model_type": "deepseek_v32", "rope_interleave": False}, "rope_interleave"),
        ({"model_type": "kimi_linear", "mlp_layer_types": ["dense", "sparse"]}, "experts"),
        ({"model_type": "kimi_linear", "mla_use_nope": False}, "mla_use_nope"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"hidden_act": "gelu"}, "activation.*gelu"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "per layer"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "theirs.Model"}}, "code of its own"),
        ({"model_type": "qwen3"}, "lacks the tensor .*q_norm"),
        ({"model_type": "cohere", "use_qk_norm": True}, "'cohere'.*QK norms"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "'mixtral'.*experts"),
        ({"model_type": "granite", "residual_multiplier": 0.2}, "'granite'.*multipliers"),
        ({"model_type": "helium"}, "'helium'"),
        ({"tie_word_embeddings": True}, "head and embedding differ"),
        ({"num_hidden_layers": 1}, r"layers\.1\."),
        ({"num_hidden_layers": 3}, r"layers\.2\."),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be above 0"),
        ({"hidden_size": "wide"}, "invalid setting"),
    ],
    ids=str,
)
def test_what_cannot_be_represented_is_refused_by_name(llama, settings, named):
    edit_config(llama, **settings)
    with pytest.raises(zoo.ZooError, match=named):
        zoo.load(llama)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(32)),
        ("model.layers.1.self_attn.k_norm.weight", torch.ones(8)),
        ("model.layers.0.self_attn.q_proj.weight", torch.ones(32, 32, dtype=torch.int8)),
    ],
)
def test_tensors_that_the_config_does_not_mention_are_refused(llama, name, tensor):
    edit_weights(llama, lambda weights: weights | {name: tensor})
    with pytest.raises(zoo.ZooError, match=name.removeprefix("model.")):
        zoo.load(llama)


def test_start_and_stop_tokens_reach_the_training_data(llama, tmp_path):
    tokenizer = zoo.load(llama).tokenizer
    assert (tokenizer.encode_prompt("ab"), tokenizer.stop_ids) == ([BOS, 0, 1], [EOS, EOT])
    (text := tmp_path / "text.jsonl").write_text('{"text": "ab"}\n{"text": "cd"}\n')
    flags = [f"--model.init_from={llama}", f"--data.path={text}", "--data.seq_len=4"]
    flags += ["--data.val_share=0", "--data.test_share=0"]
    data = TextData(**resolving.parse("fit", flags).recipe["data"])
    assert data.prepared.splits["train"].open().tolist() == [BOS, 0, 1, EOS, BOS, 2, 3, EOS]
    assert data.tokenizer.stop_ids == [EOS, EOT]


def test_an_end_id_that_is_ordinary_text_is_passed_over(llama):
    edit_config(llama, eos_token_id=2)
    (llama / "generation_config.json").unlink()
    assert zoo.load(llama).tokenizer.stop_ids == [EOS]


def test_smollm2_matches_transformers(smollm2):
    ours, theirs, tokenizer = smollm2
    text = "Call me Ishmael. Some years ago—never mind how long precisely—in 1851, having little"
    ids = ours.tokenizer.encode_prompt(text)
    assert (ids, ours.tokenizer.stop_ids) == (tokenizer.encode(text), [tokenizer.eos_token_id])
    tokens = torch.tensor([ids])
    with torch.no_grad():
        torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-3, rtol=0)
    want = theirs.generate(tokens, max_new_tokens=16, do_sample=False)[0, len(ids) :]
    (new,) = ours.generate([ids], max_new_tokens=16, temperature=0)
    assert ours.tokenizer.decode(new) == tokenizer.decode(want)
