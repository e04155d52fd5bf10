"""Turn ids into text as they arrive."""

from collections.abc import Iterable, Iterator, Sequence

from zoo.data.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # UTF-8 bytes, and so tokens


def text_pieces(tokenizer: Tokenizer, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """The text of `ids`. A character that spans several tokens is held back until it is whole.

    Each piece is decoded after some earlier tokens, since decoders drop a first word's space.
    """
    context, pending = list(before[-_LONGEST_CHARACTER:]), list[int]()

    def pending_text() -> str:
        return tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :]

    for token in ids:
        pending.append(token)
        piece = pending_text()
        if not piece.endswith("\ufffd") or len(pending) > 8 * _LONGEST_CHARACTER:
            yield piece
            context, pending = (pending if piece else context), []
    yield pending_text()
