"""What each layer's attention looks like, from a few queries of one sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo.attention import Context, Read
from zoo.attention.strategy import Places, Strategy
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
        f"layer_{layer}{'+' * call}": findings
        for layer, observer in enumerate(observers)
        for call, findings in enumerate(observer.found)
    }


class _Examiner(Strategy):
    def __init__(self) -> None:
        self.found: list[Findings] = []

    def attend(self, read: Read, ctx: Context) -> Any:
        with torch.autocast(read.q.device.type, enabled=False):
            self.found.append(_examine(read, self.places(ctx)))
        return super().attend(read, ctx)

    def attend_pooled(self, read: Read, size: int, ctx: Context) -> tuple[Tensor, Tensor]:
        starts, positions = (x[0] for x in self.places(ctx))
        query = _some_of(((positions + 1) // size).nonzero()[:, 0])
        if len(query):
            with torch.autocast(read.q.device.type, enabled=False):
                scores, first = _scores(read, query), starts[query] // size
            entry = torch.arange(scores.size(2), device=query.device) - first[:, None]
            seen = (entry >= 0) & (entry < (positions[query, None] + 1) // size)
            self.found.append(Findings(_summary(scores.where(seen[:, None], -torch.inf), first)))
        return super().attend_pooled(read, size, ctx)

    def recur(
        self, name: str, initial: Tensor, run: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        out, last = run(initial)
        self.found.append(Findings({"state_rms": last.float().square().mean().sqrt().item()}))
        return out


def _examine(read: Read, places: Places) -> Findings:
    starts, positions = (x[0] for x in places)
    # Without the first token, which has nothing to choose from.
    query = _some_of(torch.arange(len(positions), device=starts.device)[len(positions) > 1 :])
    scores = _scores(read, query)
    past = scores.size(2) - len(positions)  # keys that the layer puts before the tokens' own
    key, first = torch.arange(scores.size(2), device=query.device) - past, starts[query]
    visible = (key <= query[:, None]) & ((key >= first[:, None]) | (key < 0))
    scores = scores.where(visible[:, None], -torch.inf)

    findings, kept = Findings(), None
    if read.window is not None:
        kept = (query[:, None] - key < read.window)[:, None]
    elif read.chosen is not None and not past:
        kept, findings.blocks = _kept_blocks(read.chosen, places, query, scores.size(1))
    if kept is not None:
        findings.scalars["captured_mass"] = (scores.softmax(-1) * kept).sum(-1).mean().item()
        scores = scores.where(kept, -torch.inf)
    if read.sink is not None:
        sunk = (read.sink.float() - scores.logsumexp(dim=-1)).sigmoid()
        findings.scalars["sink_mass"] = sunk.mean().item()
    findings.scalars |= _summary(scores, first + past)
    return findings


def _some_of(queries: Tensor) -> Tensor:
    """Evenly spaced, up to the last."""
    count = min(_QUERIES, len(queries))
    return queries[torch.linspace(len(queries) - 1, 0, count, dtype=torch.float32).long().flip(0)]


def _scores(read: Read, query: Tensor) -> Tensor:
    """`[queries, heads, keys]` in float32, not yet masked."""
    k, _, k_shared = read.keys()
    if k_shared is not None:
        k = torch.cat([k, k_shared.expand(-1, -1, k.size(2), -1)], dim=-1)
    q = read.q[0, query].float().unflatten(1, (k.size(2), -1))
    scores = torch.einsum("tgrd,sgd->tgrs", q, k[0].float()).flatten(1, 2) * read.scale
    if read.score_mod is None:
        return scores
    head, key = (torch.arange(n, device=query.device) for n in scores.shape[1:])
    on_keys = query[:, None, None] + len(key) - read.q.size(1)
    return read.score_mod(scores, query.new_zeros(()), head[:, None], on_keys, key).float()


def _kept_blocks(
    blocks: Blocks, places: Places, query: Tensor, heads: int
) -> tuple[Tensor, Tensor]:
    """Which keys each head reads, and the share of heads that read each block."""
    offset = places.positions[0] % blocks.size
    block = torch.arange(len(offset), device=query.device) - offset  # each token's block's start
    chosen = blocks.first_tokens(*places, heads)[0, query]
    kept = torch.cat([block[query, None, None].expand(-1, heads, 1), chosen], dim=-1)
    starts = kept.new_zeros(len(query), heads, len(offset) + 1, dtype=torch.bool)
    starts = starts.scatter_(2, kept + 1, True)[..., 1:]
    return starts[..., block], starts[..., offset == 0].float().mean(dim=1).cpu()


def _summary(scores: Tensor, first: Tensor) -> dict[str, float]:
    weights = scores.softmax(dim=-1).nan_to_num()
    return {
        "max_logit": scores.max().item(),
        "entropy": torch.special.entr(weights).sum(dim=-1).mean().item(),
        "first_token_mass": weights[torch.arange(len(first)), :, first].mean().item(),
    }
