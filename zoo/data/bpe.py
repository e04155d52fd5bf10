"""Train a byte-level BPE. `tokenizers` has had no trainer since 1.0, so `rustbpe` learns it."""

import json
from collections.abc import Iterable
from typing import Any

from zoo.data.tokenizer import END_TOKENS, JsonTokenizer
from zoo.errors import ZooError

# GPT-2's words, which the ByteLevel pre-tokenizer also splits on.
WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SIZES = range(257, 1_000_001)  # every byte and the end token, at least


def bpe_size(spec: str) -> int | None:
    """The size in `bpe:SIZE`, or None for any other kind of tokenizer."""
    kind, _, size = spec.partition(":")
    if kind != "bpe":
        return None
    if not size.isdecimal() or int(size) not in SIZES:
        raise ZooError(
            f"data.tokenizer: '{spec}' needs a size from {SIZES[0]} to {SIZES[-1]}, as in bpe:4096."
        )
    return int(size)


def train_bpe(texts: Iterable[str], size: int) -> JsonTokenizer:
    """A tokenizer of exactly `size` ids, of which the last ends a document."""
    import rustbpe  # type: ignore[import-not-found, import-untyped, unused-ignore]

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter(texts), size - 1, buffer_size=256, pattern=WORDS)
    letters = byte_letters()
    tokens = [
        token.decode("latin-1").translate(letters) for token, _ in trainer.get_mergeable_ranks()
    ]
    vocab = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
    if len(tokens) < size - 1:
        raise ZooError(
            f"data.tokenizer: the training text is too short for bpe:{size}. "
            f"It fills bpe:{len(tokens) + 1}."
        )
    # Any two tokens that spell a third may merge, in the order in which the third was learnt.
    merges = [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    return JsonTokenizer(f"bpe:{size}", json.dumps(byte_level_spec(vocab, merges)))


def byte_level_spec(vocab: dict[str, int], merges: list[tuple[str, str]]) -> dict[str, Any]:
    """A `tokenizer.json` for tokens spelt in `byte_letters`, and then an end token."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [special_token(len(vocab), END_TOKENS[0])],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def special_token(token_id: int, content: str) -> dict[str, Any]:
    """An entry of a `tokenizer.json`'s `added_tokens`."""
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": True, **matching}


def byte_letters() -> dict[int, int]:
    """For `str.translate`. A byte-level vocabulary spells blank bytes with letters from U+0100."""
    blanks = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {byte: 256 + i for i, byte in enumerate(blanks)}
