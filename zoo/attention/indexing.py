"""Indexers: cheap scores that choose keys for the attention, and the loss that trains them.

Scores exist for one tile of queries at a time, so memory is linear in the length.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from zoo.attention.keys import Places, Read, Tokens, products
from zoo.errors import ZooError
from zoo.kernels import Blocks, grouped
from zoo.kernels.best import best_places

_SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**26}
_WORTH_GATHERING = 16  # keys for each chosen one, below which scoring them all is faster
_COPIES = 11  # of a tile's scores, at the peak of the loss's backward pass
_LOWEST = -1e30  # for masked logits: a row of nothing else makes no NaN


class Index(NamedTuple):
    """An indexer's scores, which are computed in float32.

    Attributes:
        score: `(keys, *queries) -> [batch, queries, groups, keys]`, for any part of each. A group
            serves consecutive heads.
        keys: `[batch, time, ...]` from the state, or the entries of `ctx.pool`.
        queries: The new tokens' inputs to `score`, each `[batch, time, heads, ...]`.
        pooled: How many tokens each of the keys stands for.
    """

    score: Callable[..., Tensor]
    keys: Tensor
    queries: tuple[Tensor, ...]
    pooled: int = 1

    def scores(self, keys: Tensor, *queries: Tensor) -> Tensor:
        wide = torch.promote_types(keys.dtype, torch.float32)
        with torch.autocast("cuda" if keys.is_cuda else "cpu", enabled=False):
            return self.score(keys.to(wide), *(q.to(wide) for q in queries))


@torch.no_grad()
def top_keys(index: Index, picks: int, places: Places) -> Tokens:
    """The highest scores among the keys that each query may read. Of equals, the earliest."""
    first, count = places.reach(index.pooled)
    numbers = first.new_full((*index.queries[0].shape[:2], picks), -1, dtype=torch.int32)
    for now, end in _tiles(index, index.queries[0].size(2)):
        scores = index.scores(index.keys[:, :end], *(q[:, now] for q in index.queries))
        if scores.size(2) != 1:
            raise ZooError("All heads read the same tokens, so the index must have one group.")
        seen = _between(first[:, now], count[:, now], end)
        best = best_places(scores[:, :, 0], seen, picks)
        numbers[:, now] = (best - first[:, now, None]).clamp(min=-1)
    return Tokens(numbers, checked=numbers)


@torch.no_grad()
def top_blocks(index: Index, size: int, picks: int, places: Places, packed: bool = True) -> Blocks:
    """The earlier blocks that hold the highest scores."""
    first, count, length = places.starts // size, places.positions // size, index.keys.size(1)
    tokens = None  # of each slot's block, unless they lie in order
    if packed or length < size:
        positions = places.key_positions(length)
        every = torch.arange(length, device=first.device).expand_as(positions)
        tokens = grouped(every, size, positions).flatten(1)[:, None, None]
    parts = []
    for now, end in _tiles(index, index.queries[0].size(2)):
        slots = max(1, end // size)
        keys = index.keys[:, : max(end, size)]
        scores = index.scores(keys, *(q[:, now] for q in index.queries))
        if tokens is not None:
            reached = tokens[..., : slots * size].clamp(max=end - 1)
            scores = scores.gather(3, reached.expand(*scores.shape[:3], -1))
        highest = scores[..., : slots * size].unflatten(3, (slots, size)).amax(dim=4)
        earlier = _between(first[:, now], count[:, now], slots)[:, :, None]
        best = best_places(highest, earlier, picks)
        parts.append((best - first[:, now, None, None]).clamp(min=-1).int())
    return Blocks.sound(torch.cat(parts, dim=1), size)


def loss(index: Index, read: Read, places: Places) -> Tensor:
    """KL(p ‖ softmax(scores)) over the keys that are read, as a mean over queries and groups.

    `p` is the attention's weights, averaged over each group's heads, and carries no gradient.
    """
    (batch, queries, heads, _), chosen = read.q.shape, read.chosen
    first, count = (x.expand(batch, -1) for x in places.reach(index.pooled))
    q, (k, _, k_shared) = read.q.detach(), read.keys()
    k, k_shared = k.detach(), None if k_shared is None else k_shared.detach()
    rows = torch.arange(batch, device=first.device)[:, None, None]
    query = (places.starts + places.positions).expand(batch, -1)

    def keys_read(now: slice, end: int) -> tuple[Tensor, Tensor]:
        """`[batch, queries, 1 or groups, slots]`: places on the time axis, and which are read."""
        if chosen is None:
            key = torch.arange(end, device=rows.device)
            return key, _between(first[:, now], count[:, now], end)[:, :, None]
        key = _key_indices(chosen, places, now, index.pooled)
        return key.clamp(min=0).long(), key >= 0

    def of_all_keys(now: slice, end: int) -> Tensor:
        """Only the products are dense: the softmaxes are over the keys that are read."""
        key, seen = keys_read(now, end)
        scores = index.scores(index.keys[:, :end], *(x[:, now] for x in index.queries))
        target = products(q[:, now], k[:, :end], None if k_shared is None else k_shared[:, :end])
        if chosen is not None:
            scores, target = _picked(scores, key), _picked(target, key)
        return divergence(scores, target, seen, now, key)

    def of_chosen_keys(now: slice, end: int) -> Tensor:
        """Each query becomes a row of the batch, with its own keys."""
        key, seen = keys_read(now, end)

        def take(x: Tensor) -> Tensor:
            return x[rows, key[:, :, 0]].flatten(0, 1)

        attention_q, *index_q = (x[:, now].flatten(0, 1)[:, None] for x in (q, *index.queries))
        scores = index.scores(take(index.keys), *index_q)
        target = products(attention_q, take(k), None if k_shared is None else take(k_shared))
        scores, target = (x[:, 0].unflatten(0, (batch, -1)) for x in (scores, target))
        return divergence(scores, target, seen, now, key)

    def divergence(scores: Tensor, target: Tensor, seen: Tensor, now: slice, key: Tensor) -> Tensor:
        # Adding a mask, or multiplying by one, is several times as fast as selecting by it.
        counted = seen.to(scores.dtype)
        unseen = (1 - counted) * _LOWEST
        with torch.no_grad():
            target = target.to(scores.dtype) * read.scale
            if read.score_mod is not None:
                head = torch.arange(heads, device=key.device)[:, None]
                if isinstance(chosen, Blocks):
                    key = key.repeat_interleave(heads // key.size(2), dim=2)
                target = read.score_mod(
                    target, rows[..., None], head, query[:, now, None, None], key
                )
            by_group = target.unflatten(2, (scores.size(2), -1))
            if read.score_mod is not None:  # which may give NaN for a pair that is not read
                by_group = by_group.where(seen[:, :, :, None], 0)
            p = (by_group + unseen[:, :, :, None]).softmax(dim=-1).mean(dim=3) * counted
            log_p = p.clamp(min=torch.finfo(p.dtype).tiny).log()
        return (p * (log_p - (scores + unseen).log_softmax(dim=-1))).sum() / scores.size(2)

    length = index.keys.size(1)
    if isinstance(chosen, Tokens) and length > _WORTH_GATHERING * chosen.numbers.size(2):
        gathered = chosen.numbers.size(2) * k[0, 0].numel()
        of_tile, tiles = of_chosen_keys, list(_tiles(index, -(-gathered // length)))
    else:
        of_tile, tiles = of_all_keys, list(_tiles(index, max(heads, index.queries[0].size(2))))
    if len(tiles) == 1:
        return of_tile(*tiles[0]) / (batch * queries)
    parts = [checkpoint(of_tile, *tile, use_reentrant=False) for tile in tiles]
    return torch.stack(parts).sum() / (batch * queries)


def loss_bytes(scores: int, device: torch.device) -> int:
    """The most memory that `loss` takes, forward and backward, with that many scores in all."""
    return _COPIES * 4 * min(scores, _SCORES_AT_ONCE[device.type])


def kept(
    chosen: Blocks | Tokens, places: Places, queries: slice | Tensor, length: int, pooled: int = 1
) -> Tensor:
    """`[batch, those queries, groups, length]`: true at the keys that each query reads."""
    key = _key_indices(chosen, places, queries, pooled).long()
    marks = key.new_zeros(*key.shape[:3], length + 1, dtype=torch.bool)
    return marks.scatter(3, key + 1, True)[..., 1:]  # the first column takes every -1


def _key_indices(
    chosen: Blocks | Tokens, places: Places, queries: slice | Tensor, pooled: int
) -> Tensor:
    """`[batch, those queries, groups, slots]`: each key that is read, on the time axis, or -1."""
    starts, positions = (x[:, queries] for x in places)
    if isinstance(chosen, Tokens):
        reach = Places(starts, positions).reach(pooled)
        return chosen.of_queries(queries).indices(*reach)[:, :, None]
    numbers, size = chosen.numbers[:, queries], chosen.size
    theirs = Blocks(numbers, size, numbers if chosen.numbers is chosen.checked else None)
    firsts = theirs.first_tokens(starts, positions, heads=numbers.size(2))
    query = (starts + positions)[:, :, None, None]
    own = (query - positions[:, :, None, None] % size).expand(*firsts.shape[:3], 1)
    firsts = torch.cat([firsts, own], dim=3)[..., None]
    tokens = firsts + torch.arange(size, device=firsts.device)
    return tokens.where((firsts >= 0) & (tokens <= query[..., None]), -1).flatten(3)


def _picked(scores: Tensor, key: Tensor) -> Tensor:
    """From `[batch, queries, heads, keys]` scores, each head's at its group's chosen keys."""
    by_group = scores.unflatten(2, (key.size(2), -1))
    return by_group.gather(4, key[:, :, :, None].expand(*by_group.shape[:4], -1)).flatten(2, 3)


def _tiles(index: Index, heads: int) -> Iterator[tuple[slice, int]]:
    """Each tile's slice of the queries, and how many keys its last query can reach."""
    (batch, queries), length = index.queries[0].shape[:2], index.keys.size(1)
    room = _SCORES_AT_ONCE["cuda" if index.keys.is_cuda else "cpu"]
    if torch.compiler.is_compiling():  # which unrolls the loop
        room = max(room, batch * heads * length * queries // 16)
    elif index.keys.is_cpu and queries > 1024:  # short tiles score few keys that lie ahead
        room = min(room, batch * heads * length * 256)
    step = max(1, room // (batch * heads * length))
    for start in range(0, queries, step):
        later = max(0, queries - start - step)
        yield slice(start, start + step), max(1, length - later // index.pooled)


def _between(first: Tensor, count: Tensor, length: int) -> Tensor:
    key = torch.arange(length, device=first.device)
    return (key >= first[..., None]) & (key < (first + count)[..., None])
