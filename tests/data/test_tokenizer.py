import io
import json
import pickle
import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.data import tokenizer as module
from zoo.data.tokenizer import JsonTokenizer, load_tokenizer, restore_tokenizer
from zoo.errors import ZooError

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
KINDS = ["bytes", GPT2, SMOL, "llama", "unigram"]


def sentencepiece(kind):
    """Llama 2's layout or T5's, with byte fallback. One piece spans two words."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("o", "f"), ("▁", "of"), ("▁of", "▁the")]
    pieces = [*special, *(f"<0x{b:02X}>" for b in range(256)), *"▁atheof<>/sé"]
    pieces += [a + b for a, b in merges]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": merges}
    if kind == "unigram":
        model = {"type": "Unigram", "unk_id": 0, "vocab": [[p, -1.0] for p in pieces]}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True} | flags for i, token in enumerate(special)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": model | {"byte_fallback": True},
    }
    return json.dumps(spec)


@cache
def get(kind):
    if kind in ("llama", "unigram"):
        return JsonTokenizer(kind, sentencepiece(kind))
    return load_tokenizer(kind)


def test_known_ids():
    assert (get("bytes").vocab_size, get("bytes").eos_id) == (256, 255)
    assert get("bytes").encode("é!") == [0xC3, 0xA9, 0x21]
    assert (get(GPT2).vocab_size, get(GPT2).eos_id) == (50257, 50256)
    assert get(GPT2).encode("Hello world") == [15496, 995]
    assert (get(SMOL).eos_id, get("llama").eos_id) == (0, 2)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, deadline=None, database=None, derandomize=True)
@given(st.text(st.sampled_from("the of é東🙂\n\t1.'<>/s"), min_size=1))
def test_text_survives_and_its_bytes_are_counted(kind, text):
    tokenizer = get(kind)
    ids = tokenizer.encode(text)
    assert tokenizer.decode([*ids, tokenizer.eos_id]) == text
    assert tokenizer.token_bytes[ids].sum() - tokenizer.prefix_bytes == len(text.encode())
    assert tokenizer.token_bytes[tokenizer.eos_id] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_special_token_stays_text(kind):
    text = "a<|endoftext|> </s><s>ÿ<|im_start|>"
    ids = get(kind).encode(text)
    assert get(kind).eos_id not in ids
    assert get(kind).decode(ids) == text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [300, 701, 5000])
def test_chunks_encode_like_the_whole_text(kind, size, prose):
    text = prose(1500) + " of the" * 500 + "7" * 1000 + " \n" * 600 + "東京、" * 700 + "-" * 900
    blocks = [text[i : i + size] for i in range(0, len(text), size)]
    chunks = list(get(kind).chunks(blocks))
    assert [i for chunk, drop in chunks for i in get(kind).encode(chunk)[drop:]] == get(
        kind
    ).encode(text)
    assert len(chunks) > 1


def test_text_without_any_break_is_refused_past_a_limit(monkeypatch, load, save):
    monkeypatch.setattr(module, "MAX_UNCUT", 1000)
    with pytest.raises(ZooError, match=r"data\.path: .*dna\.txt: 1,000 characters in a row"):
        load(save("dna.txt", "ACGT" * 200_000), tokenizer=GPT2).summary()


@pytest.mark.parametrize("kind", ["bytes", GPT2, "unigram"])
def test_state_is_plain_and_rebuilds_the_tokenizer(kind, prose):
    stream = io.BytesIO()
    torch.save(get(kind).state(), stream)
    stream.seek(0)
    state = torch.load(stream, weights_only=True)
    assert {type(value) for value in state.values()} <= {str, int}
    for copy in (restore_tokenizer(state), pickle.loads(pickle.dumps(get(kind)))):
        assert (copy.name, copy.eos_id) == (kind, get(kind).eos_id)
        assert copy.encode(prose(50)) == get(kind).encode(prose(50))


def test_truncation_padding_and_dropout_are_ignored(save, prose):
    spec = json.loads(sentencepiece("llama"))
    spec["model"]["dropout"] = 0.5
    spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {
        "strategy": {"Fixed": 4096},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<unk>",
    }
    tokenizer = load_tokenizer(save("tokenizer.json", "\ufeff" + json.dumps(spec)))
    assert tokenizer.encode(prose(200)) == get("llama").encode(prose(200))


def test_an_end_token_is_added_where_there_is_none():
    tokenizer = JsonTokenizer("x", sentencepiece("llama").replace("</s>", "<other>"))
    assert tokenizer.eos_id == get("llama").vocab_size == tokenizer.vocab_size - 1
    assert tokenizer.decode([*tokenizer.encode("the"), tokenizer.eos_id]) == "the"


def test_the_space_that_sentencepiece_adds_is_not_counted_in_batches(load, save, prose):
    texts = [prose(20, seed) for seed in range(4)]
    data = load(
        save("a.txt", prose(100)),
        val=save("b.jsonl", ["a", *texts]),
        tokenizer=save("tokenizer.json", sentencepiece("llama")),
    )
    counted = sum(batch["target_bytes"].sum() for batch in data.val_dataloader()[0])
    assert counted == len("".join(["a", *texts]).encode())  # "▁" comes first and is no target


def test_ids_past_16_bits_are_kept(load, save):
    vocab = {f"w{i}": i for i in range(70_000)}
    spec = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
    }
    tokenizer = save("tokenizer.json", json.dumps(spec))
    data = load(save("a.txt", "w69999 " * 9), tokenizer=tokenizer, val_share=0, test_share=0)
    assert next(iter(data.train_dataloader()))["tokens"].unique().tolist() == [69_999]


@pytest.mark.parametrize("content", [None, "", "{}", "[1]", '{"model": {"vocab": 3}}'])
def test_a_missing_or_broken_file_is_refused(content, save, tmp_path):
    if content is not None:
        save("mine.json", content)
    with pytest.raises(ZooError, match=r"data\.tokenizer: .*mine\.json"):
        load_tokenizer(str(tmp_path / "mine.json"))


def test_preparing_needs_no_torch():
    code = "import sys, zoo.data.prepare; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
