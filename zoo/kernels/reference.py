"""The specification that every other back end is held to. It stores all the scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.call import Call, Operands, Ranking, Step
from zoo.kernels.merging import softmax_and_lse


def decline(call: Call) -> str | None:
    return None


def attend(x: Operands) -> tuple[Tensor, Tensor]:
    if x.named is not None:
        x = _without_unnamed_keys(x)
    weights, lse = softmax_and_lse(scores(x), dim=-1)
    return torch.einsum("bths,bshd->bthd", weights.to(x.v.dtype), _per_query_head(x.v, x)), lse


def scores(x: Operands) -> Tensor:
    """`[B, T, H, S]` in float32 or wider, and minus infinity where the query may not read."""
    products = torch.einsum("bthd,bshd->bths", x.q, _per_query_head(x.joined_keys(), x))
    scaled, keep = _widened(products * x.scale), mask(x)
    if x.score_mod is not None:
        batch, query, head, key = indices(scaled)
        # A masked pair takes the indices of one that is read, so that no NaN reaches a gradient.
        if x.named is None:
            query = query + x.past
            key = key.where(keep, query)
        else:
            first = keep.flatten().byte().argmax(dim=0, keepdim=True)
            pairs = (i.expand_as(keep) for i in (batch, query, key))
            batch, query, key = (i.where(keep, i.flatten()[first]) for i in pairs)
        modified = x.score_mod(scaled, batch, head, query, key)
        scaled = modified.to(scaled.dtype).expand_as(scaled)
    return scaled.masked_fill(~keep, -torch.inf)


def indices(x: Tensor) -> list[Tensor]:
    """Each element's index along each axis, in shapes that broadcast to that of `x`."""
    return [
        torch.arange(size, device=x.device).view([-1 if i == axis else 1 for i in range(x.dim())])
        for axis, size in enumerate(x.shape)
    ]


def mask(x: Operands) -> Tensor:
    """`[B, T, H or 1, S]`: true where the query may read the key."""
    key = torch.arange(x.k.size(1), device=x.k.device)
    if x.named is not None:
        place = x.named.long().clamp(-1, len(key)) + 1  # with a spare column at each end
        named = place.new_zeros(*place.shape[:2], len(key) + 2, dtype=torch.bool)
        return named.scatter(-1, place, True)[:, :, None, 1:-1]
    distance = key[x.past :, None, None] - key
    keep = (distance >= 0) & (distance <= x.key_positions()[:, x.past :, None, None])
    if x.window:
        keep = keep & (distance < x.window)
    if x.chosen is None:
        return keep
    block = key - x.key_positions() % x.block_size  # the first token of each token's block
    own = block[:, x.past :, None, None].expand(-1, -1, x.q.size(2), -1)
    kept = torch.cat([own, x.chosen], dim=-1)
    return keep & (kept[..., None] == block[:, None, None, None]).any(dim=-2)


def top_blocks(x: Ranking) -> Tensor:
    summaries = x.summaries.repeat_interleave(x.q.size(2) // x.summaries.size(2), dim=2)
    gate = torch.einsum("bthd,bshd->bths", x.q.float(), summaries)
    first = (x.starts // x.size)[..., None, None]
    number = torch.arange(gate.size(3), device=gate.device) - first
    earlier = (number >= 0) & ((number + 1) * x.size <= x.positions[..., None, None])
    gate = gate.where(earlier, -torch.inf)
    best, slot = F.pad(gate, (0, x.picks), value=-torch.inf).sort(descending=True, stable=True)
    return (slot - first).where(best > -torch.inf, -1)[..., : x.picks].int()


def decode(x: Step) -> tuple[Tensor, Tensor]:
    whole = Operands(x.q[:, None], x.k, x.v, x.k_shared)
    k = _per_query_head(whole.joined_keys(), whole) if x.k_mix is None else x.k_mix @ x.k
    v = _per_query_head(x.v, whole) if x.v_mix is None else x.v_mix @ x.v
    key = torch.arange(k.size(1), device=k.device)
    keep = key >= 0
    if x.span is not None:
        keep = (key >= x.span[:, None, :1]) & (key < x.span[:, None, 1:])
    if x.chosen is not None:
        start = x.chosen[..., None]
        keep = keep | ((start >= 0) & (key >= start) & (key < start + x.block_size)).any(dim=-2)
    scaled = _widened(torch.einsum("bhd,bshd->bhs", x.q, k)) * x.scale
    if x.score_mod is not None:
        scaled = x.score_mod(scaled, *indices(scaled)).to(scaled.dtype).expand_as(scaled)
    weights, lse = softmax_and_lse(scaled.masked_fill(~keep, -torch.inf), dim=-1)
    return torch.einsum("bhs,bshd->bhd", weights.to(v.dtype), v), lse


def _without_unnamed_keys(x: Operands) -> Operands:
    """Zero the keys that no query names: they may hold NaN, which a weight of 0 would not hide."""
    named = mask(x).any(dim=1).mT[..., None]
    k_shared = None if x.k_shared is None else x.k_shared.where(named, 0)
    return x._replace(k=x.k.where(named, 0), v=x.v.where(named, 0), k_shared=k_shared)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_query_head(heads: Tensor, x: Operands) -> Tensor:
    return heads.repeat_interleave(x.q.size(2) // heads.size(2), dim=2)
