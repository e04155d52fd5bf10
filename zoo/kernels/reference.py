"""The specification that every other back end is held to. It stores all the scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.call import Call, Operands, Routing, Step


def decline(call: Call) -> str | None:
    return None


def attend(x: Operands) -> Tensor:
    weights = scores(x).softmax(dim=-1, dtype=torch.promote_types(x.q.dtype, torch.float32))
    return torch.einsum("bths,bshd->bthd", weights.to(x.v.dtype), _per_query_head(x.v, x))


def scores(x: Operands) -> Tensor:
    """`[B, T, H, S]`, and minus infinity where the query may not read the key."""
    products = torch.einsum("bthd,bshd->bths", x.q, _per_query_head(x.joined_keys(), x))
    return (products * x.scale).masked_fill(~mask(x), -torch.inf)


def mask(x: Operands) -> Tensor:
    """`[B, T, H or 1, S]`: true where the query may read the key."""
    keep = visible(x.key_positions(), x.q.size(1))[:, :, None]
    if x.chosen is None:
        return keep
    block = _block_starts(x, x.block_size)
    own = block[:, -x.q.size(1) :, None, None].expand(-1, -1, x.q.size(2), -1)
    kept = torch.cat([own, x.chosen], dim=-1)
    return keep & (kept[..., None] == block[:, None, None, None]).any(dim=-2)


def visible(positions: Tensor, queries: int) -> Tensor:
    """`[B, T, S]`: true where the key is in the query's document and not after the query."""
    key = torch.arange(positions.size(1), device=positions.device)
    query = key[-queries:, None]
    return (key <= query) & (key >= query - positions[:, -queries:, None])


def choose_blocks(x: Operands, routing: Routing) -> Tensor:
    size, queries, length = routing.block_size, x.q.size(1), x.k.size(1)
    # Score the mean of the `size` keys from every token on; only blocks' first tokens compete.
    keys = F.pad(_per_query_head(x.joined_keys(), x).float(), (0, 0, 0, 0, 0, size - 1))
    gate = torch.einsum("bthd,bshd->bths", x.q.float(), keys.unfold(1, size, 1).mean(dim=-1))
    block, token = _block_starts(x, size), torch.arange(length, device=x.q.device)
    earlier = (block == token)[:, None] & (token < block[:, -queries:, None])
    gate = gate.masked_fill(
        ~(earlier & visible(x.key_positions(), queries))[:, :, None], -torch.inf
    )
    gate = F.pad(gate, (0, routing.top_k), value=-torch.inf)
    best, start = gate.sort(dim=-1, descending=True, stable=True)
    return start.where(best > -torch.inf, -1)[..., : routing.top_k - 1].int()


def decode(x: Step) -> tuple[Tensor, Tensor]:
    whole = Operands(x.q[:, None], x.k, x.v, x.k_shared, None, None, 0, x.scale)
    k = _per_query_head(whole.joined_keys(), whole) if x.k_mix is None else x.k_mix @ x.k
    v = _per_query_head(x.v, whole) if x.v_mix is None else x.v_mix @ x.v
    key = torch.arange(k.size(1), device=k.device)
    keep = key >= 0
    if x.window is not None:
        keep = (key >= x.window[:, None, :1]) & (key < x.window[:, None, 1:])
    if x.chosen is not None:
        start = x.chosen[..., None]
        keep = keep | ((start >= 0) & (key >= start) & (key < start + x.block_size)).any(dim=-2)
    products = torch.einsum("bhd,bshd->bhs", x.q, k).to(torch.promote_types(k.dtype, torch.float32))
    products = (products * x.scale).masked_fill(~keep, -torch.inf)
    weights = products.softmax(dim=-1).where(keep, 0).to(v.dtype)
    return torch.einsum("bhs,bshd->bhd", weights, v), products.logsumexp(dim=-1)


def _block_starts(x: Operands, block_size: int) -> Tensor:
    """`[B, S]`: the first token of each token's block. Blocks count from a document's start."""
    return torch.arange(x.k.size(1), device=x.k.device) - x.key_positions() % block_size


def _per_query_head(heads: Tensor, x: Operands) -> Tensor:
    return heads.repeat_interleave(x.q.size(2) // heads.size(2), dim=2)
