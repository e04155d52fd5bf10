"""For `zoo convert`: least-squares tools with which a new layer starts from a trained one.

A map is a float64 matrix `[..., width, d_model]` that gives some columns from the layer's input.
"Best" always means in least squares, over the inputs that the layer gets on real text.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.attention.norm import RMSNorm
from zoo.attention.rope import Rope, rotate
from zoo.attention.site import Site

if TYPE_CHECKING:
    from zoo.attention.contract import Attention

_RIDGE = 1e-4  # of the inputs' mean square, so that a direction which no sample has still counts
_BY_ATTENTION = 0.3  # how far a token counts by the attention that it receives
_STEADY = 0.97  # the constant column's share of a normed latent's squared length
_WORTH_SHARING = 0.01  # of a key that hardly turns, against 1 for one that needs its rotation
_QUERIES = 128  # of each row, on which the attention's statistics are measured


class Heads(NamedTuple):
    """A softmax layer as maps for each query head. A score is `rope(q x) · rope(k x)`.

    Attributes:
        q: `[heads, width, d_model]`, with the softmax's scale in it.
        k: The same shape. Heads that share a key repeat it.
        v: `[heads, value width, d_model]`.
        output: `[heads, d_model, value width]`.
        rope_dim: How many of the first columns turn.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor
    rope_dim: int

    @property
    def joined_output(self) -> Tensor:
        """As the weight of an output projection."""
        return self.output.transpose(0, 1).flatten(1)

    def only(self, heads: slice) -> "Heads":
        return Heads(self.q[heads], self.k[heads], self.v[heads], self.output[heads], self.rope_dim)


class SharedKey(NamedTuple):
    """One rotary key for some heads.

    Attributes:
        q: `[heads, width, d_model]`: the queries that go with it.
        k: `[width, d_model]`.
        rest: The heads with the remainder of their keys, approximated without RoPE.
    """

    q: Tensor
    k: Tensor
    rest: Heads


class Original:
    """A trained layer and its inputs, as `Attention.start_from` is given them.

    Attributes:
        layer: The trained layer.
        x: `[rows, time, d_model]`: its inputs on some text.
        rotary: Its frequencies.
    """

    def __init__(
        self, layer: "Attention", x: Tensor, rotary: Rope, new_site: Site, new_rotary: Rope
    ) -> None:
        self.layer, self.x, self.rotary = layer, x, rotary
        self._n_heads, self._new_rotary = new_site.n_heads, new_rotary if new_site.rope else None

    @cached_property
    def heads(self) -> Heads | None:
        """None unless the layer has `as_heads`, and as many heads as the new one."""
        heads = self.layer.as_heads(self)
        if heads is None or len(heads.q) != self._n_heads:
            return None
        if not self.layer.site.rope:
            return heads._replace(rope_dim=0)
        gain = torch.ones_like(heads.q[0, :, :1])
        gain[: heads.rope_dim] = self.rotary.gain**2
        return heads._replace(q=heads.q * gain)

    def as_map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The best map for a function of `[tokens, d_model]`. A linear one comes back exactly."""
        x = self.x.flatten(0, 1)
        probes = torch.eye(x.size(1), device=x.device) * x.norm(dim=1).mean()
        seen = function(x).double().T @ x.double() / len(x)
        unseen = function(probes).double().T / probes[0, 0] * self._ridge
        return torch.linalg.solve(self._plain_moment, seen + unseen, left=False)

    @cached_property
    def constant(self) -> Tensor:
        """`[1, d_model]`: the map that comes nearest to giving 1 for every token."""
        mean = self._weights @ self.x.flatten(0, 1).double()
        return torch.cholesky_solve(mean[:, None], self._root).T

    def principal(self, maps: Tensor, rank: int, first: Tensor | None = None) -> Tensor:
        """The maps' `rank` principal components, each of mean square 1, starting with `first`."""
        white = maps.flatten(0, -2) @ self._root
        moment = white.T @ white
        if first is not None:
            basis = torch.linalg.qr((first @ self._root).T).Q
            chosen = basis @ basis.T
            others = torch.eye(len(chosen), device=chosen.device) - chosen
            moment = others @ moment @ others + chosen * (2 * moment.trace() + 1)
        best = torch.linalg.eigh(moment).eigenvectors.flip(1)[:, :rank].T
        best = F.pad(best, (0, 0, 0, rank - len(best)))
        return torch.linalg.solve_triangular(self._root, best, upper=False, left=False)

    def through(self, maps: Tensor, columns: Tensor) -> Tensor:
        """The matrix that best gives `maps` from `columns`."""
        return maps @ self._root @ torch.linalg.pinv(columns @ self._root, rtol=1e-9)

    def weighted(self, heads: Heads) -> tuple[Tensor, Tensor]:
        """The heads' keys and values, each scaled by how much its error moves the output."""
        values = torch.linalg.qr(heads.output, mode="r").R @ heads.v
        queries = torch.linalg.qr((heads.q @ self._root).mT, mode="r").R
        return queries @ heads.k * self._sensitivity(heads)[:, None, None], values

    def share_key(self, width: int, among: slice = slice(None)) -> SharedKey:
        """After TransMLA (arXiv 2502.07864). Mixing keys of one frequency commutes with RoPE.

        Each new pair of columns takes the best mixture of the old pairs that turn most like it.
        """
        assert self.heads is not None
        heads, distances = self.heads.only(among), self._attention[0][among]
        r, device = heads.rope_dim, self.x.device
        old = self.rotary.frequencies(r, device)
        new = self._new_rotary.frequencies(width, device) if self._new_rotary else old[:0]

        def mean_turn(frequencies: Tensor) -> Tensor:
            angles = torch.arange(distances.size(1), device=device)[:, None] * frequencies
            return torch.complex(distances @ angles.cos(), -distances @ angles.sin())

        q, k = (torch.complex(x[:, : r // 2], x[:, r // 2 : r]) for x in (heads.q, heads.k))
        root, unturned = self._root.to(q.dtype), mean_turn(old)
        size = (q @ root).norm(dim=2) * self._sensitivity(heads)[:, None]
        shared_q, shared_k = (q.new_zeros(*n, width // 2, q.size(2)) for n in ([len(q)], []))
        for pair, sources in _sources(old, new):
            turn = mean_turn(old[sources] - new[pair])
            gained = turn.abs() ** 2 - unturned[:, sources].abs() ** 2 + _WORTH_SHARING
            keys, weights = k[:, sources], size[:, sources] * gained.clamp(min=0).sqrt()
            white = (keys @ root * weights[..., None]).flatten(0, 1)
            mixture = torch.linalg.eigh(white @ white.mH).eigenvectors[:, -1].conj()
            key = (mixture * weights.flatten()) @ keys.flatten(0, 1)
            key = key / (key @ root).norm().clamp(min=1e-30)
            parts = keys @ root @ (key @ root).conj() * (gained > 0)
            shared_k[pair] = key
            shared_q[:, pair] = (q[:, sources] * (parts * turn).conj()[..., None]).sum(1)
            k[:, sources] -= parts[..., None] * key
        k *= unturned[..., None]
        rest = heads._replace(k=torch.cat([k.real, k.imag, heads.k[:, r:]], dim=1), rope_dim=0)
        if self._new_rotary is None:  # then any columns will do
            k = self.principal(self.weighted(rest)[0], width)
            parts = self.through(rest.k, k)
            return SharedKey(parts.mT @ rest.q, k, rest._replace(k=rest.k - parts @ k))
        gain = self._new_rotary.gain
        q, k = (torch.cat([x.real, x.imag], dim=-2) / gain for x in (shared_q, shared_k))
        return SharedKey(q, k, rest)

    def regroup(self, groups: int, width: int, rope_dim: int) -> Heads:
        """The best heads of this width, in `groups` groups that each share a key and a value.

        The result's `k` and `v` have one map for each group.
        """
        assert self.heads is not None
        size, parts = len(self.heads.q) // groups, []
        for first in range(0, groups * size, size):
            rotary_q, rotary_k, rest = self.share_key(rope_dim, slice(first, first + size))
            keys, values = self.weighted(rest)
            k, v = self.principal(keys, width - rope_dim), self.principal(values, width)
            q = torch.cat([rotary_q, self.through(rest.k, k).mT @ rest.q], dim=1)
            output = rest.output @ self.through(rest.v, v)
            parts.append((q, torch.cat([rotary_k, k])[None], v[None], output))
        q, k, v, output = map(torch.cat, zip(*parts, strict=True))
        return Heads(q, k, v, output, rope_dim)

    def queries_through(self, queries: Tensor, down: nn.Linear, norm: nn.Module) -> Tensor:
        """Fill a normed low-rank projection, and give the matrix that makes the queries from it."""
        columns = self.principal(queries, down.out_features, first=self.constant)
        down.weight.copy_(steadied(columns, norm))
        return self.through(queries, columns)

    def log_weight_beyond(self, window: int) -> Tensor | None:
        """For each head, the usual log-sum-exp of the scores that such a window would drop."""
        if self.heads is None or window >= self.x.size(1):
            return None
        rows = (self._scores(row) for row in self.x)
        dropped = [
            scores.where(distance >= window, -math.inf)[:, distance[:, 0] >= window].logsumexp(2)
            for scores, distance in rows
        ]
        return torch.cat(dropped, dim=1).median(dim=1).values

    def _sensitivity(self, heads: Heads) -> Tensor:
        """For each head, how far its output moves when it reads another token."""
        varying = heads.v - self.through(heads.v, self.constant) @ self.constant
        sizes = torch.linalg.qr(heads.output, mode="r").R @ varying @ self._root
        return sizes.norm(dim=(1, 2)).clamp(min=1e-12)

    def _scores(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """`[heads, queries, time]`, and how far each key lies behind each query."""
        assert self.heads is not None
        place, r = torch.arange(len(row), device=row.device), self.heads.rope_dim
        angles = [x / self.rotary.gain for x in self.rotary.angles(place, r)]
        chosen = place.flip(0)[:: -(-len(row) // _QUERIES)]

        def turned(maps: Tensor, at: Tensor) -> Tensor:
            x = torch.einsum("td,hwd->thw", row[at], maps.float())
            return torch.cat([rotate(x[..., :r], (angles[0][at], angles[1][at])), x[..., r:]], 2)

        q, k = turned(self.heads.q, chosen), turned(self.heads.k, place)
        distance = chosen[:, None] - place
        return torch.einsum("thw,shw->hts", q, k).where(distance >= 0, -math.inf), distance

    @cached_property
    def _attention(self) -> tuple[Tensor, Tensor]:
        """Each head's attention by distance, and the attention that each token receives."""
        by_distance, received = [], []
        for scores, distance in map(self._scores, self.x):
            p = scores.softmax(dim=2)
            received.append(p.mean(dim=(0, 1)))
            # The first token is a sink at every distance, and no rotation is about finding it.
            sums = p.new_zeros(len(p), p.size(2))
            behind = distance[:, 1:].clamp(min=0).flatten()
            by_distance.append(sums.index_add_(1, behind, p[:, :, 1:].flatten(1)))
        total = torch.stack(by_distance).sum(0).double() + 1e-12
        return total / total.sum(1, keepdim=True), torch.cat(received).double() / len(self.x)

    @cached_property
    def _weights(self) -> Tensor:
        """How much each token counts, summing to 1. Sink tokens are rare but matter greatly."""
        even = self.x.new_ones(self.x.shape[:2].numel()).double() / self.x.shape[:2].numel()
        return even if self.heads is None else torch.lerp(even, self._attention[1], _BY_ATTENTION)

    @cached_property
    def _ridge(self) -> Tensor:
        return _RIDGE * self.x.square().mean().double()

    @cached_property
    def _plain_moment(self) -> Tensor:
        x = self.x.flatten(0, 1).double()
        return x.T @ x / len(x) + self._ridge * torch.eye(x.size(1), device=x.device)

    @cached_property
    def _root(self) -> Tensor:
        """The Cholesky factor of the inputs' second moment. A map times it acts on white inputs."""
        x = self.x.flatten(0, 1).double()
        ridge = self._ridge * torch.eye(x.size(1), device=x.device)
        return torch.linalg.cholesky(x.T * self._weights @ x + ridge)


def steadied(columns: Tensor, norm: nn.Module) -> Tensor:
    """The weight that gives these columns through a norm, whose gain this sets.

    The first column of each of the norm's groups must be `Original.constant`. It is made so large
    that the norm divides every token by nearly the same number.
    """
    if not isinstance(norm, RMSNorm):
        return columns
    width = len(columns) // norm.groups
    squares = torch.full_like(columns[:, 0], (1 - _STEADY) * width / max(1, width - 1))
    squares[::width] = _STEADY * width
    norm.weight.copy_(squares.rsqrt())
    return columns * squares.sqrt()[:, None]


def _sources(old: Tensor, new: Tensor) -> list[tuple[int, list[int]]]:
    """For each new frequency, the old ones nearest to it. Any that has none comes last."""
    if not len(old) or not len(new):
        return []
    gaps = (old.log()[:, None] - new.log()).abs()
    # Of two equally near, the slower, which stays in step for longer.
    nearest = (gaps - 1e-9 * torch.arange(len(new), device=new.device)).argmin(dim=1).tolist()
    served = {pair: [i for i, n in enumerate(nearest) if n == pair] for pair in sorted({*nearest})}
    spare = {n: [int(gaps[:, n].argmin())] for n in range(len(new)) if n not in served}
    return [*served.items(), *spare.items()]
