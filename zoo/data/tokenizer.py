"""Tokenizers: raw bytes, or anything that a `tokenizer.json` describes."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from zoo.errors import ZooError

END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
    "[EOS]",
    "[SEP]",
)
WORD_END = re.compile(r"(?<=\w)[^\w']")
STATE_SUFFIX = ".state.json"  # of a file that holds `Tokenizer.state()`
OVERLAP = 256  # characters on each side of a cut that the tokenizer sees in context
MAX_UNCUT = 1 << 24  # characters; the library needs many times their size to encode them


class UnbrokenText(ZooError):
    """Text that is too long to encode at once, and has no place at which to cut it."""


class Tokenizer(ABC):
    """Text to ids and back. Text never encodes to `eos_id`, which ends a document.

    A published model may also expect `bos_id` before each document, and end its own text with
    one of `other_end_ids`.
    """

    name: str
    vocab_size: int
    eos_id: int
    bos_id: int | None = None
    other_end_ids: Sequence[int] = ()

    @property
    def stop_ids(self) -> list[int]:
        return [self.eos_id, *self.other_end_ids]

    def same_as(self, other: "Tokenizer") -> bool:
        return self.unnamed_state() == other.unnamed_state()

    def unnamed_state(self) -> dict[str, Any]:
        """All that decides the ids, including the start and end tokens."""
        return self.state() | {"name": None}

    def require_fit(self, rows: int) -> None:
        """Refuse a model whose embedding has too few rows."""
        if self.vocab_size > rows:
            raise ZooError(
                f"This model has {rows} tokens, but its tokenizer has {self.vocab_size}."
            )

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """Like `encode`, but after the start token if the model expects one."""
        return ([] if self.bos_id is None else [self.bos_id]) + self.encode(text)

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, without end tokens and other special tokens."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Strings and integers from which `restore_tokenizer` rebuilds this one, offline."""

    @property
    @abstractmethod
    def token_bytes(self) -> np.ndarray:
        """For each id, the number of UTF-8 bytes that it stands for."""

    @cached_property
    def prefix_bytes(self) -> int:
        """1 if encoding puts a space before each document, as SentencePiece does, else 0."""
        return int(self.token_bytes[self.encode("a")].sum() > 1)

    def chunks(self, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Cut one long text into chunks that can be encoded apart.

        Each comes with a number of leading tokens to drop. What remains is exactly the
        encoding of the whole text.
        """
        return ((block, 0) for block in blocks)


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. 0xFF, which UTF-8 never contains, ends a document."""

    name = "bytes"
    vocab_size = 256
    eos_id = 0xFF

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.eos_id).decode(errors="replace")

    def state(self) -> dict[str, Any]:
        return {"name": self.name}

    @cached_property
    def token_bytes(self) -> np.ndarray:
        return (np.arange(self.vocab_size) != self.eos_id).astype(np.int64)


class JsonTokenizer(Tokenizer):
    """A `tokenizer.json`, run by `tokenizers` 1.0, or by the 0.23 that transformers pins."""

    def __init__(
        self,
        name: str,
        source: str,
        eos_id: int | None = None,
        bos_id: int | None = None,
        other_end_ids: Sequence[int] = (),
    ) -> None:
        self.name, self._source = name, source
        self.bos_id, self.other_end_ids = bos_id, other_end_ids
        try:
            spec = json.loads(source)
            special = {t["content"]: t["id"] for t in spec.get("added_tokens", ()) if t["special"]}
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(_for_corpora(spec, special)))
            if hasattr(self._backend, "compile"):  # tokenizers 1.0
                self._backend = self._backend.compile()
            else:
                self._backend.encode_special_tokens = True
        except Exception as error:  # tokenizers 0.x raises no narrower type
            raise ZooError(f"data.tokenizer: {name} is not a tokenizer.json: {error}") from error
        self._special = set(special.values())
        self._added = {token["id"] for token in spec.get("added_tokens", ())}
        self._byte_fallback = spec["model"].get("byte_fallback", False)
        self._byte_level = spec["model"].get("byte_level") or "ByteLevel" in str(
            [spec.get("pre_tokenizer"), spec.get("decoder")]
        )
        self._size = max(self._backend.get_vocab().values(), default=-1) + 1
        if eos_id is None:  # a vocabulary without an end token gets one more id
            eos_id = next((special[token] for token in END_TOKENS if token in special), self._size)
        self.eos_id = eos_id
        self.vocab_size = max(self._size, eos_id + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_tokenizer, (self.state(),)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if isinstance(self._backend, tokenizers.Tokenizer):  # tokenizers 0.x
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.int64) for encoding in encodings]
        encodings = self._backend.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids if i < self._size and i != self.eos_id])

    def state(self) -> dict[str, Any]:
        state = {"name": self.name, "json": self._source, "eos_id": self.eos_id}
        optional = {"bos_id": self.bos_id, "other_end_ids": list(self.other_end_ids) or None}
        return state | {key: value for key, value in optional.items() if value is not None}

    @cached_property
    def token_bytes(self) -> np.ndarray:
        sizes = np.zeros(self.vocab_size, np.int64)
        # Decoders drop the space before the first word, so each token is decoded after another.
        before = self.encode("a")
        before_bytes = len(self.decode(before).encode())
        for token, i in self._backend.get_vocab().items():
            if i in self._special:
                continue
            if self._byte_level and i not in self._added:
                sizes[i] = len(token)
            elif self._byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[i] = 1
            else:
                sizes[i] = len(self.decode([*before, i]).encode()) - before_bytes
        return sizes

    def chunks(self, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
        text, drop = "", 0
        for block in blocks:
            if text and (seam := self._seam(text[-OVERLAP:], block)):
                cut, context, context_tokens = seam
                yield text + block[:cut], drop
                text, drop = context + block[cut:], context_tokens
            elif len(text) > MAX_UNCUT:
                raise UnbrokenText(
                    f"{MAX_UNCUT:,} characters in a row have no break between words."
                )
            else:
                text += block
        yield text, drop

    def _seam(self, before: str, block: str) -> tuple[int, str, int] | None:
        """The first word end in the block that no token spans.

        Returns its offset, the text just before it, and the number of tokens in that text.
        """
        text = before + block
        ends = WORD_END.finditer(text, max(len(before), OVERLAP), len(text) - OVERLAP)
        for match in islice(ends, 64):
            cut = match.start()
            context = text[cut - OVERLAP : cut]
            alone, joined = self.encode_batch([context, text[cut - OVERLAP : cut + OVERLAP]])
            if np.array_equal(alone, joined[: len(alone)]):
                return cut - len(before), context, len(alone)
        return None


def _for_corpora(spec: dict[str, Any], special: Mapping[str, int]) -> dict[str, Any]:
    """Turn off whatever would lose text, add to it, or encode it differently each time."""
    spec = {"version": "1.0"} | spec | {"truncation": None, "padding": None}
    model = spec["model"]
    if model.get("dropout"):
        model["dropout"] = None
    if isinstance(model["vocab"], list):
        # A unigram model matches special tokens by itself, so they get names that no text has.
        hidden = {token: f"\U0010ffff{token}" for token in special}
        model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
        for token in spec.get("added_tokens", ()):
            token["content"] = hidden.get(token["content"], token["content"])
    return spec


def load_tokenizer(spec: str) -> Tokenizer:
    """The tokenizer for `bytes`, a `tokenizer.json` or its folder, or a name on the hub."""
    if spec == "bytes":
        return ByteTokenizer()
    path = Path(spec).expanduser()
    try:
        if path.is_dir():
            path /= "tokenizer.json"
        elif not path.exists() and path.suffix.lower() != ".json":
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(spec, "tokenizer.json"))
        source = path.read_text(encoding="utf-8-sig")
        if path.name.endswith(STATE_SUFFIX):
            return restore_tokenizer(json.loads(source))
    except Exception as error:  # the hub's errors come from several HTTP libraries
        raise ZooError(
            f"data.tokenizer: cannot load '{spec}'. It takes bytes, bpe:SIZE, a tokenizer.json "
            f"or a hub name such as openai-community/gpt2. ({error})"
        ) from error
    return JsonTokenizer(spec, source)


def restore_tokenizer(state: Mapping[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.state`."""
    if "json" not in state:
        return ByteTokenizer()
    bos_id, other_end_ids = state.get("bos_id"), state.get("other_end_ids", ())
    return JsonTokenizer(state["name"], state["json"], state["eos_id"], bos_id, other_end_ids)
