"""What each layer's attention looks like, from a few queries of one sequence."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo import kernels
from zoo.kernels import Routing
from zoo.kernels.call import Operands
from zoo.kernels.routing import choose_blocks
from zoo.model.transformer import Transformer

_QUERIES = 64


@dataclass
class Findings:
    """One call of `ctx.attend`.

    Attributes:
        scalars: The largest logit, and the mean entropy and mass on the document's first token.
            With routing, also the share of full attention's mass that lies in the kept blocks.
        blocks: With routing, `[queries, blocks]`: the share of heads that read each block.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    blocks: Tensor | None = None


@torch.no_grad()
def diagnose(model: Transformer, tokens: Tensor, positions: Tensor | None) -> dict[str, Findings]:
    """By layer, for the first row. A layer that does its own scoring has no entry."""
    found: dict[str, Findings] = {}

    def observe(layer: int, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Tensor:
        name = f"layer_{layer}"
        while name in found:  # a second softmax in the same layer
            name += "+"
        x = Operands(q, k, v, given["k_shared"], given["positions"], None, 0, given["scale"])
        with torch.autocast(q.device.type, enabled=False):
            found[name] = _examine(x, given["routing"])
        return kernels.attention(q, k, v, **given)

    model(tokens[:1], None if positions is None else positions[:1], tokens[:1], observe=observe)
    return found


def _examine(x: Operands, routing: Routing | None) -> Findings:
    length, positions = x.k.size(1), x.key_positions()[0]
    key = torch.arange(length, device=x.q.device)
    # Evenly spaced, without the first token, which has nothing to choose from.
    count = min(_QUERIES + 1, length)
    query = torch.linspace(length - 1, 0, count, dtype=torch.float32, device=key.device).long()
    query = query[: max(1, len(query) - 1)].flip(0)
    first = query - positions[query]
    q = x.q[0, query].float().unflatten(1, (x.k.size(2), -1))
    scores = torch.einsum("tgrd,sgd->tgrs", q, x.joined_keys()[0].float()).flatten(1, 2) * x.scale
    scores.masked_fill_(((key > query[:, None]) | (key < first[:, None]))[:, None], -torch.inf)

    findings = Findings()
    if routing is not None:
        size, block = routing.block_size, key - positions % routing.block_size
        chosen = choose_blocks(x._replace(positions=positions[None].int()), routing)[0, query]
        kept = torch.cat([block[query, None, None].expand(-1, chosen.size(1), 1), chosen], dim=-1)
        starts = torch.zeros(*kept.shape[:2], length + 1, dtype=torch.bool, device=key.device)
        read = starts.scatter_(2, kept + 1, True)[..., block + 1]
        findings.scalars["captured_mass"] = (scores.softmax(-1) * read).sum(-1).mean().item()
        findings.blocks = starts[..., 1:][..., positions % size == 0].float().mean(dim=1).cpu()
        scores.masked_fill_(~read, -torch.inf)
    weights = scores.softmax(dim=-1)
    findings.scalars |= {
        "max_logit": scores.max().item(),
        "entropy": torch.special.entr(weights).sum(dim=-1).mean().item(),
        "first_token_mass": weights[torch.arange(len(query)), :, first].mean().item(),
    }
    return findings
