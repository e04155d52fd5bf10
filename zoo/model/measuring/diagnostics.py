"""Attention statistics for the logs, such as entropy, from a few queries of one sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo.attention import Context, Read
from zoo.attention.indexing import kept
from zoo.attention.keys import Places, products
from zoo.attention.strategy import Strategy
from zoo.kernels import Blocks
from zoo.model.network import Network

_QUERIES = 64


@dataclass
class Findings:
    """One call of `ctx.attend`, `ctx.attend_pooled` or `ctx.recur`.

    Attributes:
        scalars: The largest logit, and the mean entropy and mass on the first key. With a window or
            routing, also the share of full attention's mass that lies in the keys read, and with a
            sink, the sink's. Of a recurrence, the root mean square of its last state.
        blocks: With routing, `[queries, blocks]`: the share of heads that read each block.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    blocks: Tensor | None = None


@torch.no_grad()
def diagnose(model: Network, tokens: Tensor, positions: Tensor | None) -> dict[str, Findings]:
    """By layer, for the first row. A layer that does its own scoring has no entry."""
    observers = [_Examiner() for _ in model.layers]
    model(tokens[:1], None if positions is None else positions[:1], tokens[:1], observers)
    return {
        f"layer_{layer}{'+' * call}": findings  # a layer's second call is `layer_0+`
        for layer, observer in enumerate(observers)
        for call, findings in enumerate(observer.found)
    }


class _Examiner(Strategy):
    def __init__(self) -> None:
        self.found: list[Findings] = []

    def attend(self, read: Read, ctx: Context) -> Any:
        with torch.autocast(read.q.device.type, enabled=False):
            self.found += examine(read, self.places(ctx))
        return super().attend(read, ctx)

    def attend_pooled(self, read: Read, size: int, ctx: Context) -> tuple[Tensor, Tensor]:
        with torch.autocast(read.q.device.type, enabled=False):
            self.found += examine(read, self.places(ctx), size)
        return super().attend_pooled(read, size, ctx)

    def recur(
        self, name: str, initial: Tensor, run: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        out, last = run(initial)
        self.found.append(Findings({"state_rms": last.float().square().mean().sqrt().item()}))
        return out


def examine(read: Read, places: Places, pooled: int = 1) -> list[Findings]:
    """The findings for one call, or none if no query has a key."""
    first, count = (x[0] for x in places.reach(pooled))
    # Without the row's first token, which has nothing to choose from.
    query = _some_of(count[1:].nonzero()[:, 0] + 1)
    if not len(query):
        return []
    scores = _scores(read, query)
    length, first, count = scores.size(2), first[query, None], count[query, None]
    past = length - read.q.size(1) if pooled == 1 else 0  # keys that the layer puts before all
    key = torch.arange(length, device=query.device) - past
    visible = (key < first + count) & ((key >= first) | (key < 0))
    scores = scores.where(visible[:, None], -torch.inf)

    findings, read_keys = Findings(), None
    if read.window is not None:
        read_keys = (query[:, None] - key < read.window)[:, None]
    elif read.chosen is not None and not past:
        chosen = read.chosen
        by_group = kept(chosen, places, query, length, pooled)[0]
        read_keys = by_group.repeat_interleave(scores.size(1) // by_group.size(1), dim=1)
        starts = places.positions[0] % chosen.size == 0 if isinstance(chosen, Blocks) else key >= 0
        findings.blocks = (by_group & visible[:, None])[..., starts].float().mean(dim=1).cpu()
    if read_keys is not None:
        captured = (scores.softmax(-1) * read_keys).sum(-1)
        findings.scalars["captured_mass"] = captured.mean().item()
        scores = scores.where(read_keys, -torch.inf)
    if read.sink is not None:
        sunk = (read.sink.float() - scores.logsumexp(dim=-1)).sigmoid()
        findings.scalars["sink_mass"] = sunk.mean().item()
    findings.scalars |= _summary(scores, first[:, 0] + past)
    return [findings]


def _some_of(queries: Tensor) -> Tensor:
    """Evenly spaced, up to the last."""
    count = min(_QUERIES, len(queries))
    return queries[torch.linspace(len(queries) - 1, 0, count, dtype=torch.float32).long().flip(0)]


def _scores(read: Read, query: Tensor) -> Tensor:
    """`[queries, heads, keys]` in float32, not yet masked."""
    k, _, k_shared = read.keys()
    shared = None if k_shared is None else k_shared.float()
    scores = products(read.q[:, query].float(), k.float(), shared)[0] * read.scale
    if read.score_mod is None:
        return scores
    head, key = (torch.arange(n, device=query.device) for n in scores.shape[1:])
    on_keys = query[:, None, None] + len(key) - read.q.size(1)
    return read.score_mod(scores, query.new_zeros(()), head[:, None], on_keys, key).float()


def _summary(scores: Tensor, first: Tensor) -> dict[str, float]:
    weights = scores.softmax(dim=-1).nan_to_num()
    return {
        "max_logit": scores.max().item(),
        "entropy": torch.special.entr(weights).sum(dim=-1).mean().item(),
        "first_token_mass": weights[torch.arange(len(first)), :, first].mean().item(),
    }
