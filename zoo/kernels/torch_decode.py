"""Decoding in PyTorch operations. The heads that share a key are the rows of one matrix product."""

import math

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Step, is_tied
from zoo.kernels.gathering.readers import Sparse
from zoo.kernels.reference import indices

_SHORT = 2048  # keys up to which one fused call beats several faster ones


def decode(x: Step) -> tuple[Tensor, Tensor]:
    if x.chosen is not None and x.k.size(1) >= x.block_size:  # or else it names no block
        return _routed(x, x.chosen)
    batch, _, kv_heads, k_dim = x.k.shape
    if _fused_is_faster(x):
        rows = x.q.contiguous().view(batch, kv_heads, -1, k_dim).transpose(1, 2)
        out, lse = aten.dense(rows, x.k, x.v, False, x.scale)
        return out.transpose(1, 2).flatten(1, 2), lse.mT.flatten(1)

    q = x.q * x.scale
    if x.k_mix is None:
        scores = _scores(q[..., :k_dim].unflatten(1, (kv_heads, -1)), x.k).flatten(1, 2)
    else:
        products = _scores(q[:, None].expand(-1, kv_heads, -1, -1), x.k)
        scores = (products * x.k_mix.permute(0, 3, 2, 1)).sum(dim=1)
    if x.k_shared is not None:
        scores += _scores(q[:, None, :, k_dim:], x.k_shared)[:, 0]
    keep = None
    if x.span is not None:
        key = torch.arange(x.k.size(1), device=q.device)
        keep = (key >= x.span[:, None, :1]) & (key < x.span[:, None, 1:])
    weights, lse = _softmax(x, scores, keep)
    if x.v_mix is None:
        return _weighted(weights.unflatten(1, (kv_heads, -1)), x.v).flatten(1, 2), lse
    return _weighted(weights[:, None] * x.v_mix.permute(0, 3, 2, 1), x.v).sum(dim=1), lse


def _fused_is_faster(x: Step) -> bool:
    """Whether the CPU's fused kernel can serve the step, and beats separate products."""
    batch, length, kv_heads, k_dim = x.k.shape
    plain = x.span is None and x.k_mix is None and x.k_shared is None and x.score_mod is None
    fused = x.q.is_cpu and aten.HAS_FUSED["cpu"]
    if not (plain and fused and k_dim == x.v.size(3) and x.k.stride(3) == x.v.stride(3) == 1):
        return False
    # In half precision it also wins if it has rows to multiply, and a key head for each thread.
    busy = x.q.size(1) >= 4 * kv_heads and batch * kv_heads >= torch.get_num_threads()
    return length <= _SHORT or (busy and x.q.itemsize < 4)


def _routed(x: Step, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Gather each head's own few blocks. The span is the query's block, so it is one of them."""
    assert x.span is not None
    batch, heads, _ = x.q.shape
    first, end = x.span[:, None, :1], x.span[:, None, 1:]
    starts = torch.cat([first.expand(-1, heads, -1), chosen], dim=-1)[..., None]
    key = starts + torch.arange(x.block_size, device=x.q.device)
    keep = ((starts >= 0) & (key < end[..., None])).flatten(2)
    key = key.flatten(2).clamp(0, x.k.size(1) - 1)
    row = torch.arange(batch, device=key.device)[:, None, None]
    group = torch.arange(heads, device=key.device)[:, None] // (heads // x.k.size(2))

    v = x.v[row, key, group]  # [B, H, keys, v_dim]
    k = v[..., : x.k.size(3)] if is_tied(x.k, x.v) else x.k[row, key, group]
    q = (x.q * x.scale)[:, :, None]
    scores = q[..., : k.size(3)] @ k.mT
    if x.k_shared is not None:
        scores += q[..., k.size(3) :] @ x.k_shared[row, key, 0].mT
    weights, lse = _softmax(x, scores[:, :, 0], keep, key)
    return (weights[:, :, None] @ v)[:, :, 0], lse


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """`[B, G, rows, width]` queries by `[B, S, G, width]` keys, as `[B, G, rows, S]`."""
    if q.is_cpu and q.dtype == torch.float32:  # this way round, the keys are read and not copied
        return (k.transpose(1, 2) @ q.mT).mT
    return _product(q, k.permute(0, 2, 3, 1))


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    """`[B, G, rows, S]` weights of `[B, S, G, width]` values, as `[B, G, rows, width]`."""
    if _sparse_is_faster(weights, v):
        batch, length = v.shape[:2]
        every_key = Sparse(torch.arange(length).expand(batch, 1, -1), length)
        by_head = weights.flatten(1, 2).transpose(0, 1)[:, :, None]
        out = every_key.mix(by_head, v.movedim(2, 0))[:, :, 0]
        return out.transpose(0, 1).unflatten(1, weights.shape[1:3])
    if not v.is_cpu or v.dtype != torch.float32 or len(v) * v.size(2) > 1:
        return _product(weights, v.transpose(1, 2))
    # One thin product would run on one thread, so each takes some of the columns.
    columns = v[0, :, 0].unflatten(1, (math.gcd(v.size(3), torch.get_num_threads()), -1))
    parts = weights[0] @ columns.transpose(0, 1)
    return parts.transpose(0, 1).flatten(1)[None, None]


def _sparse_is_faster(weights: Tensor, v: Tensor) -> bool:
    """MKL is slow with one or two rows. The values must lie as a cache lays them out."""
    _, length, _, width = v.shape
    if not (v.is_cpu and v.dtype == torch.float32 and aten.ONEDNN_LEADS) or length <= _SHORT:
        return False
    in_rows = math.gcd(*v.stride()[:3]) == v.stride(1) == width and v.stride(3) == 1
    return in_rows and width > 32 and weights.size(2) <= 2


def _product(a: Tensor, cached: Tensor) -> Tensor:
    """`[B, G, m, n] @ [B, G, n, p]`."""
    if not a.is_cpu or a.dtype.itemsize > 2 or cached[0, 0].numel() < 2**14:
        return a @ cached
    # In half precision, a CPU's batched product would first copy the filled part of the cache.
    out = a.new_empty(*a.shape[:3], cached.size(3))
    for row in zip(a, cached, out, strict=True):
        for left, right, result in zip(*row, strict=True):
            torch.mm(left, right, out=result)
    return out


def _softmax(
    x: Step, scores: Tensor, keep: Tensor | None, key: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp of `[B, H, keys]` scores. `key` indexes the cache, if gathered."""
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32)).contiguous()
    if x.score_mod is not None:
        batch, head, place = indices(wide)
        modified = x.score_mod(wide, batch, head, place if key is None else key)
        wide = modified.to(wide.dtype).expand_as(wide)
    if keep is not None:
        wide = wide.where(keep, -torch.inf)
    weights, largest = wide.softmax(dim=-1), wide.amax(dim=-1)
    lse = largest - weights.amax(dim=-1).log()
    if keep is not None or x.score_mod is not None:  # a row without keys is all NaN
        empty = largest == -torch.inf
        weights.masked_fill_(empty[..., None], 0)
        lse.masked_fill_(empty, -torch.inf)
    return weights.to(scores.dtype), lse
