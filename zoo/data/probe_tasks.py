"""The generators of each probe's tokens and targets.

Except in `passkey`, a row's first half lists entries, and its second half is all questions. An
answer is the target of a question's last token, and never an input, so no question helps another.
With `easier`, rows list any number of entries up to their size: without short rows, training
stays at guessing for many times as long.
"""

import math
from collections.abc import Callable

import numpy as np

from zoo.data.batch import IGNORE

SYMBOLS = 127  # keys count from 1 and values from 128, and 0 fills the rest
_BYTES = 256  # further keys count from here
_MARK, _DIGITS, _LETTERS = ord("#"), ord("0"), ord("a")

Random = Callable[[int], np.ndarray]
"""Gives each row that many new non-negative integers."""
Rows = tuple[np.ndarray, np.ndarray]
"""Tokens and targets, both `[rows, length]`."""


def vocabulary(keys: int) -> int:
    """The ids that rows with so many different keys need."""
    return _BYTES + _alphabet(keys) - SYMBOLS if keys > SYMBOLS else _BYTES


def recall(random: Random, length: int, easier: bool, pairs: int) -> Rows:
    """Multi-query associative recall, after Arora et al. (arXiv 2312.04927): key, value..."""
    keys, values = _keys(random, pairs), _values(random, pairs, pairs)
    count = _count(random, pairs, easier)
    entries = _blanked(np.stack([keys, values], axis=2), np.arange(pairs) < count)
    return _rows(random, length, entries, keys[..., None], values, count)


def overwrite(random: Random, length: int, easier: bool, keys: int, writes: int) -> Rows:
    """Every key is given a value several times, in any order, and the last one counts."""
    names, values = _keys(random, keys), _values(random, keys * writes, keys)
    count, whose = _count(random, keys, easier), _shuffled(random, keys * writes) % keys
    entries = _blanked(np.stack([_picked(names, whose), values], axis=2), whose < count)
    last = whose.argsort(axis=1, kind="stable")[:, writes - 1 :: writes]
    return _rows(random, length, entries, names[..., None], _picked(values, last), count)


def compound(random: Random, length: int, easier: bool, pairs: int) -> Rows:
    """A key is a row and a column of the smallest square, so about √pairs keys share each part."""
    side = side_for(pairs)
    parts, cells = _keys(random, 2 * side), _shuffled(random, side**2)[:, :pairs]
    keys = np.stack([_picked(parts, cells // side), _picked(parts, side + cells % side)], axis=2)
    values, count = _values(random, pairs, pairs), _count(random, pairs, easier)
    entries = _blanked(np.dstack([keys, values]), np.arange(pairs) < count)
    return _rows(random, length, entries, keys, values, count)


def side_for(pairs: int) -> int:
    """The side of the smallest square with that many cells."""
    return math.isqrt(pairs - 1) + 1


def hops(random: Random, length: int, easier: bool, chains: int, links: int) -> Rows:
    """Each key leads to the next of its chain, and the last to a value, which is the answer.

    The links are listed in any order, each followed by a 0 that shows where it ends. Questions are
    the chains' first keys. Easier rows ask for later keys too, on which the longer walks can build.
    """
    total = chains * links
    keys, values = _keys(random, total), _values(random, chains, total)
    count, order = _count(random, chains, easier), _shuffled(random, total)
    following = np.roll(keys, -1, axis=1)
    following[:, links - 1 :: links] = values
    entries = _picked(np.stack([keys, following, np.zeros_like(keys)], axis=2), order)
    entries = _blanked(entries, order // links < count)
    if easier:
        values, count = values.repeat(links, axis=1), count * links
    else:
        keys = keys[:, ::links]
    return _rows(random, length, entries, keys[..., None], values, count)


def passkey(random: Random, length: int, digits: int, placement: tuple[int, float] | None) -> Rows:
    """Random letters hide `#` and some digits, which a second `#` asks for at the end."""
    text = _LETTERS + random(length + 1) % 26
    key = np.insert(_DIGITS + random(digits) % 10, 0, _MARK, axis=1)
    if placement is None:
        end = length // 4 + random(1) % (length - length // 4 + 1)
        hidden = random(1) % (end - 2 * digits)
    else:
        end = np.full((len(text), 1), placement[0])
        hidden = (placement[1] * (end - 2 * digits - 1)).astype(np.int64)
    span, targets = np.arange(digits + 1), np.full((len(text), length), IGNORE)
    np.put_along_axis(text, hidden + span, key, axis=1)
    np.put_along_axis(text, end - digits + span, key, axis=1)
    np.put_along_axis(targets, end - digits + span[:-1], key[:, 1:], axis=1)
    return text[:, :-1].copy(), targets


def _rows(
    random: Random,
    length: int,
    entries: np.ndarray,
    questions: np.ndarray,
    answers: np.ndarray,
    count: np.ndarray | int,
) -> Rows:
    """List the entries, and ask among the first `count` questions. Both are `[rows, n, tokens]`."""
    rows, width = len(entries), questions.shape[2]
    tokens, targets = np.zeros((rows, length), np.int64), np.full((rows, length), IGNORE)
    tokens[:, : entries[0].size] = entries.reshape(rows, -1)
    asked = random((length - length // 2) // width) % count
    start = length - asked.shape[1] * width
    tokens[:, start:] = _picked(questions, asked).reshape(rows, -1)
    targets[:, start + width - 1 :: width] = _picked(answers, asked)
    return tokens, targets


def _alphabet(keys: int) -> int:
    """How many symbols a row's keys are drawn from: twice as many, or what fits in the bytes."""
    return 2 * keys if keys > SYMBOLS else min(max(32, 2 * keys), SYMBOLS)


def _keys(random: Random, count: int) -> np.ndarray:
    """Distinct keys for each row."""
    symbols = _shuffled(random, _alphabet(count))[:, :count]
    return np.where(symbols < SYMBOLS, 1 + symbols, _BYTES + symbols - SYMBOLS)


def _values(random: Random, count: int, keys: int) -> np.ndarray:
    return 1 + SYMBOLS + random(count) % min(_alphabet(keys), SYMBOLS)


def _count(random: Random, most: int, easier: bool) -> np.ndarray | int:
    """How many entries each row lists."""
    return 1 + random(1) % most if easier else most


def _shuffled(random: Random, count: int) -> np.ndarray:
    return random(count).argsort(axis=1)


def _picked(things: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each row's own `places` of its `things`."""
    return things[np.arange(len(things))[:, None], places]


def _blanked(entries: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return entries * kept[..., None]
