"""Tokenizers, as transformers stores them."""

import json
from typing import Any

from zoo.data.bpe import byte_letters, byte_level_spec, special_token
from zoo.data.tokenizer import END_TOKENS, ByteTokenizer, JsonTokenizer, Tokenizer
from zoo.interop.families.family import Config
from zoo.interop.folders import GENERATION, TOKENIZER, Folder

Spec = dict[str, Any]
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read(folder: Folder, config: Config) -> Tokenizer | None:
    if not folder.has(TOKENIZER):
        return None
    source, spec = folder.text(TOKENIZER), folder.settings(TOKENIZER)
    if spec == _spec(ByteTokenizer()):
        return ByteTokenizer()
    if _drop_spare_tokens(spec, config["vocab_size"]):
        source = json.dumps(spec)
    generation = folder.settings(GENERATION) if folder.has(GENERATION) else {}
    named = [config.get("eos_token_id"), generation.get("eos_token_id")]
    ids = [i for each in named for i in (each if isinstance(each, list) else [each])]
    # Some configs keep the library's default id, which in their vocabulary is ordinary text.
    special = {token["id"] for token in spec.get("added_tokens", ()) if token["special"]}
    ends = [i for i in dict.fromkeys(ids) if i is not None and i in special]
    eos_id, bos_id = ends[0] if ends else None, _first_id(spec.get("post_processor") or {})
    return JsonTokenizer(folder.name, source, eos_id, bos_id, ends[1:])


def _drop_spare_tokens(spec: Spec, rows: int) -> bool:
    """Remove special tokens beyond the embedding, such as a late `<pad>`: no text needs them."""
    added = spec.get("added_tokens", ())
    spare = {token["content"] for token in added if token["special"] and token["id"] >= rows}
    spec["added_tokens"] = [token for token in added if token["content"] not in spare]
    if isinstance(vocab := spec.get("model", {}).get("vocab"), dict):
        spec["model"]["vocab"] = {token: i for token, i in vocab.items() if token not in spare}
    return bool(spare)


def _first_id(processor: Spec) -> int | None:
    """The start token that the tokenizer really adds. A config may name one that is never used."""
    for step in processor.get("processors", [processor]):
        if step.get("type") == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            return step["special_tokens"][step["single"][0]["SpecialToken"]["id"]]["ids"][0]
    return None


def files(tokenizer: Tokenizer) -> dict[str, Spec]:
    """The files, by name, with which `AutoTokenizer` gives the ids of `encode_prompt`."""
    spec = _spec(tokenizer)
    names = {token["id"]: token["content"] for token in spec["added_tokens"]}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # runs tokenizer.json as it is
        "bos_token": names.get(tokenizer.bos_id),
        "eos_token": names[tokenizer.eos_id],
        "pad_token": names[tokenizer.eos_id],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {TOKENIZER: spec, "tokenizer_config.json": settings}


def special_ids(tokenizer: Tokenizer | None) -> Config:
    """The config's token ids. An absent one would default to an id of another vocabulary."""
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    ends = tokenizer.stop_ids if tokenizer.other_end_ids else tokenizer.eos_id
    # No padding id: that row of the embedding would stop learning.
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": ends, "pad_token_id": None}


def suits(model_type: str, tokenizer: Tokenizer | None) -> bool:
    """For a `qwen2`, `AutoTokenizer` splits text by Qwen2's rule, whatever the files say."""
    if model_type != "qwen2" or tokenizer is None:
        return True
    return json.dumps(_QWEN2_WORDS) in json.dumps(_spec(tokenizer).get("pre_tokenizer"))


def _spec(tokenizer: Tokenizer) -> Spec:
    state = tokenizer.state()
    if "json" in state:
        spec = json.loads(state["json"])
    else:
        letters = byte_letters()
        vocab = {chr(byte).translate(letters): byte for byte in range(tokenizer.eos_id)}
        spec = byte_level_spec(vocab, [])
    added = spec.setdefault("added_tokens", [])
    if all(token["id"] != tokenizer.eos_id for token in added):  # the zoo added one id
        added.append(special_token(tokenizer.eos_id, _unused(spec)))
    if spec["model"].get("dropout"):
        spec["model"]["dropout"] = None
    first = [token for token in added if token["id"] == tokenizer.bos_id]
    template = _starting_with(first[0]["content"], first[0]["id"]) if first else None
    return spec | {"truncation": None, "padding": None, "post_processor": template}


def _unused(spec: Spec) -> str:
    """A name for the end token. Ordinary text may have the usual ones."""
    taken = {*dict(spec["model"]["vocab"]), *(token["content"] for token in spec["added_tokens"])}
    return next(name for name in END_TOKENS if name not in taken)


def _starting_with(name: str, number: int) -> Spec:
    first = {"SpecialToken": {"id": name, "type_id": 0}}
    one, other = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, one],
        "pair": [first, one, first, other],
        "special_tokens": {name: {"id": name, "ids": [number], "tokens": [name]}},
    }
