"""Cut attention over documents and routed blocks into batches of plain attention.

Each piece pairs some queries with keys that all of them may read, or may read causally, so any
library's dense kernel can compute it. Keys that no query reads are in no piece.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels.call import Operands

MOST_SEGMENTS = 2**15  # CUDA grids have at most 65,535 batch entries
_LEAST_FILL = 0.75  # of a piece's longest segment; shorter ones start a new piece


class Piece(NamedTuple):
    """A batch of segments, each some queries and their keys, as indices into `rows`.

    Segments are padded to one length by repeating their last query.
    """

    queries: Tensor  # [segments, length]
    real: Tensor  # [segments, length]: false for the padding
    keys: Tensor  # [segments, key length]
    causal: bool
    one_head: bool  # whether a row is one head of a token, or all its heads

    def rows(self, x: Tensor) -> Tensor:
        """A view of contiguous `[B, time, heads, ...]` as `[rows, heads in a row, ...]`."""
        return x.view(-1, 1, *x.shape[3:]) if self.one_head else x.view(-1, *x.shape[2:])

    def of_queries(self, x: Tensor) -> Tensor:
        return self.rows(x).index_select(0, self.queries.flatten()).unflatten(0, self.real.shape)

    def of_keys(self, x: Tensor) -> Tensor:
        return self.rows(x).index_select(0, self.keys.flatten()).unflatten(0, self.keys.shape)

    def inputs(self, x: Operands) -> tuple[Tensor, Tensor, Tensor]:
        return self.of_queries(x.q), self.of_keys(x.k), self.of_keys(x.v)


def own_pieces(x: Operands) -> Iterator[Piece]:
    """Each query, once, with the queries before it in its document, or block if routed."""
    return _causal_pieces(x, *_runs(x.reach()[:, x.past :]))


def document_pieces(x: Operands) -> Iterator[Piece]:
    """Each query, once, with its whole document. A piece's queries are the last of its keys."""
    positions = x.key_positions()[:, x.past :]
    firsts, lengths = _runs(positions)
    before = positions.flatten()[firsts]
    yield from _causal_pieces(x, firsts[before == 0], lengths[before == 0])
    for first, length, past in torch.stack([firsts, lengths, before], dim=1)[before > 0].tolist():
        rows = torch.arange(first, first + length, device=x.q.device)[None]
        keys = _own_keys(x, rows[:, :1]) + torch.arange(-past, length, device=x.q.device)
        yield Piece(rows, rows >= 0, keys, causal=True, one_head=False)


def _runs(reach: Tensor) -> tuple[Tensor, Tensor]:
    """The first row and the length of each run of queries that read one another."""
    begins = reach == 0
    begins[:, 0] = True
    firsts = begins.flatten().nonzero()[:, 0]
    return firsts, firsts.diff(append=firsts.new_tensor([reach.numel()]))


def _causal_pieces(x: Operands, firsts: Tensor, lengths: Tensor) -> Iterator[Piece]:
    for _, rows, real in _batches(firsts, lengths, x.q.size(2)):
        yield Piece(rows, real, _own_keys(x, rows), causal=True, one_head=False)


def _own_keys(x: Operands, rows: Tensor) -> Tensor:
    return rows + (rows // x.q.size(1) + 1) * x.past


def earlier_pieces(x: Operands) -> Iterator[Piece]:
    """All that `own_pieces` leaves: keys from before the first query, and the chosen blocks."""
    if x.past:
        yield from _past_pieces(x)
    if x.chosen is not None and x.chosen.numel():
        yield from _chosen_pieces(x, x.chosen)


def _past_pieces(x: Operands) -> Iterator[Piece]:
    queries, length = x.q.size(1), x.k.size(1)
    past, token = length - queries, torch.arange(length, device=x.q.device)
    starts = x.first_keys()[:, past:]
    straddling = (starts < past).sum(dim=1).tolist()
    for row, (start, count) in enumerate(zip(starts[:, 0].tolist(), straddling, strict=True)):
        if count:
            rows, keys = row * queries + token[None, :count], row * length + token[None, start:past]
            yield Piece(rows, rows >= 0, keys, causal=False, one_head=False)


def _chosen_pieces(x: Operands, chosen: Tensor) -> Iterator[Piece]:
    """One segment for each block of each key head, with all the queries that chose it."""
    (batch, _, heads, picks), (_, length, kv_heads, _) = chosen.shape, x.k.shape
    row = torch.arange(batch, device=chosen.device).view(-1, 1, 1, 1)
    kv_head = torch.arange(heads, device=chosen.device)[:, None] // (heads // kv_heads)
    first_key = ((row * length + chosen) * kv_heads + kv_head).where(chosen >= 0, -1)
    first_key, pair = first_key.flatten().sort(stable=True)
    first_key, lengths = first_key.unique_consecutive(return_counts=True)
    firsts, used = lengths.cumsum(0) - lengths, first_key >= 0
    first_key, query = first_key[used], pair // picks
    block = torch.arange(x.block_size, device=chosen.device) * kv_heads
    for segments, rows, real in _batches(firsts[used], lengths[used], 1, x.block_size):
        keys = first_key[segments, None] + block
        yield Piece(query[rows], real, keys, causal=False, one_head=True)


def _batches(
    firsts: Tensor, lengths: Tensor, heads: int, keys: int = 0
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Group ranges of like length. Yields their numbers, their padded indices, and `real`."""
    # Small enough for a CPU's cache, and large enough to keep every core or a GPU busy.
    threads = torch.get_num_threads()
    budget = 2**20 if lengths.is_cuda else 2**13 * threads
    lengths, order = lengths.sort(descending=True, stable=True)
    on_host, done = lengths.cpu().numpy(), 0
    while done < len(on_host):
        longest = int(on_host[done])
        # Libraries build a kernel for each new shape, so lengths are rounded to four binary digits.
        padded = longest + -longest % (1 << max(0, longest.bit_length() - 4))
        room = min(max(budget // (heads * max(longest, keys)), threads // heads, 1), MOST_SEGMENTS)
        # Padding a few rows costs less than another call.
        shortest = min(longest * _LEAST_FILL, longest - 8)
        count = int((on_host[done : done + room] >= shortest).sum())
        if not lengths.is_cuda:  # counts are shapes too
            count = 1 << (count.bit_length() - 1)
        now = slice(done, done + count)
        offset, last = torch.arange(padded, device=lengths.device), lengths[now, None] - 1
        yield order[now], firsts[order[now], None] + offset.minimum(last), offset <= last
        done = now.stop
