"""Turn ids into text as they arrive."""

from collections.abc import Iterable, Iterator, Sequence

from zoo.data.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # UTF-8 bytes, and so tokens
_BROKEN = "\ufffd"  # what decoders write for bytes that are not a whole character


def text_pieces(tokenizer: Tokenizer, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """The text of `ids`, which follow `before`. A character is held back until it is whole."""
    # Decoders drop a first word's space, so each piece is decoded after a letter. The real
    # tokens would not do: a decoder with byte fallback spoils a whole run of bytes for one bad one.
    letter = tokenizer.encode("a")
    context, pending = letter if tokenizer.decode(before) else [], list[int]()

    def text(tokens: list[int]) -> str:
        return tokenizer.decode(context + tokens)[len(tokenizer.decode(context)) :]

    for token in ids:
        pending.append(token)
        starts = [0, *range(max(1, len(pending) - _LONGEST_CHARACTER), len(pending))]
        for start in starts:  # a later one leaves stray bytes behind
            piece = text(pending[start:])
            if piece and not piece.endswith(_BROKEN):
                yield text(pending[:start]) + piece
                context, pending = letter, []
                break
        if len(pending) > 8 * _LONGEST_CHARACTER:
            yield text(pending[:-_LONGEST_CHARACTER])
            pending = pending[-_LONGEST_CHARACTER:]
    yield text(pending)
