"""Dense attention on a CPU as matrix products, for a panel of queries at a time.

PyTorch's fused CPU kernel multiplies at a third of the speed of its bf16 matrix products, computes
all of a 512-wide tile that the causal mask half hides, and needs equal widths. A panel meets only
the keys up to its last query, and is small enough to stay in the cache.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Upstream
from zoo.kernels.dense import Mask

_SCORES_AT_ONCE = 2**21
WORTH_A_CALL = 2**17  # scores of one key head, from which oneDNN takes a float32 panel alone


class _Panel(NamedTuple):
    groups: slice  # of key heads, over all rows of the batch
    rows: slice  # of a key head's queries, which are ordered by token and then by head
    keys: slice
    weights: Tensor  # the softmax over the panel's keys
    lse: Tensor
    spare: Tensor  # room for another such matrix


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    kv_heads = k.size(2)
    q_, k_, v_ = folded(q, kv_heads, scale), folded(k, kv_heads), folded(v, kv_heads)
    out = q.new_empty(*q_.shape[:2], v.size(3))
    lse = q.new_empty(*q_.shape[:2], 1, dtype=torch.float32)
    for groups, rows, keys, weights, panel_lse, _ in _panels(q_, k_, mask):
        out[groups, rows] = product(weights, v_[groups, keys])
        lse[groups, rows] = panel_lse
    return unfolded(out, q), unfolded(lse, q)[..., 0]


def dense_backward(
    q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, mask: Mask, scale: float
) -> list[Tensor]:
    kv_heads, (out, lse, d_out, d_lse) = k.size(2), upstream
    q_, k_, v_ = folded(q, kv_heads, scale), folded(k, kv_heads), folded(v, kv_heads)
    d_out_, lse_ = folded(d_out, kv_heads), folded(lse[..., None], kv_heads)
    d_lse_ = None if d_lse is None else folded(d_lse[..., None], kv_heads)
    dq = torch.empty_like(q_)
    # A few panels can be summed in bf16, since they come in order of growing contribution.
    total = q.dtype if q.size(1) <= 1024 else torch.float32
    dk, dv = (torch.zeros_like(x, dtype=total) for x in (k_, v_))
    delta = None
    for groups, rows, keys, weights, panel_lse, spare in _panels(q_, k_, mask):
        q_part, d_part = q_[groups, rows], d_out_[groups, rows]
        if torch.equal(panel_lse, lse_[groups, rows]):
            d_scores = product(d_part, v_[groups, keys].mT, spare)
            aten.softmax_backward_(d_scores, weights)
            if d_lse_ is not None:
                d_scores.addcmul_(weights, d_lse_[groups, rows].to(q.dtype))
        else:  # these keys are only some of those under the queries' softmax
            if delta is None:
                delta = folded((out * d_out).sum(dim=-1, keepdim=True), kv_heads)
                delta = delta if d_lse_ is None else (delta - d_lse_).to(q.dtype)
            share = (panel_lse - lse_[groups, rows]).exp_().to(q.dtype)
            d_part = d_part * share
            d_scores = product(d_part, v_[groups, keys].mT, spare)
            d_scores.sub_(delta[groups, rows] * share).mul_(weights)
        dq[groups, rows] = product(d_scores, k_[groups, keys])
        dk[groups, keys].add_(product(d_scores.mT, q_part))
        dv[groups, keys].add_(product(weights.mT, d_part))
    grads = dq.mul_(scale), dk.to(q.dtype), dv.to(q.dtype)
    return [unfolded(grad, like) for grad, like in zip(grads, (q, k, v), strict=True)]


def _panels(q: Tensor, k: Tensor, mask: Mask) -> Iterator[_Panel]:
    groups, queries, length = *q.shape[:2], k.size(1)
    causal, bias = mask is True, None if isinstance(mask, bool) else mask
    time = bias.size(1) if bias is not None else length if causal else queries
    heads = queries // time
    # Taller panels multiply faster, and compute more of what the mask hides.
    tokens = min(max(length // 4, 64), max(256 // heads, 64)) if causal else 1024
    least = min(torch.get_num_threads(), groups)
    # Fresh memory for each panel would cost more in page faults than the softmax does.
    room = q.new_empty(2, max(_SCORES_AT_ONCE, least * min(tokens * heads, queries) * length))
    for first in reversed(range(0, time, tokens)):
        last = min(first + tokens, time)
        rows, keys = slice(first * heads, last * heads), slice(last if causal else length)
        size = (last - first) * heads, keys.stop
        own = torch.arange(rows.start, rows.stop)[:, None] // heads + length - time
        read = torch.zeros_like(own) if mask is False else own
        at_once = max(_SCORES_AT_ONCE // math.prod(size) // least, 1) * least  # even over threads
        if takes_onednn(q) and math.prod(size) >= WORTH_A_CALL:
            at_once = 1
        for group in range(0, groups, at_once):
            some = slice(group, group + at_once)
            count = min(at_once, groups - group)
            scores, weights = room[:, : count * math.prod(size)].unflatten(1, (count, *size))
            scores = product(q[some, rows], k[some, keys].mT, scores)
            if causal:
                scores[..., first:].add_(_future(last - first, heads, q.dtype))
            elif bias is not None:
                row = torch.arange(group, group + count) // (groups // len(bias))
                added = bias[:, first:last] if len(bias) == 1 else bias[row, first:last]
                scores.unflatten(1, (-1, heads)).add_(added[:, :, None])
            torch.softmax(scores, dim=-1, out=weights)
            lse = _log_sum_exp(scores, weights, read.expand(count, -1, -1))
            yield _Panel(some, rows, keys, weights, lse, scores)


def takes_onednn(x: Tensor) -> bool:
    return aten.ONEDNN_LEADS and x.dtype == torch.float32  # PyTorch gives it bf16 by itself


def product(a: Tensor, b: Tensor, room: Tensor | None = None) -> Tensor:
    if len(a) > 1 or not takes_onednn(a):
        return torch.bmm(a, b, out=room)
    if a.is_contiguous():
        return aten.onednn_linear(a, b[0].T)
    return aten.onednn_linear(b.mT, a[0]).mT  # it would copy `a`, which is the large one


def _log_sum_exp(scores: Tensor, weights: Tensor, read: Tensor) -> Tensor:
    """Any score and its weight give it. Those of a key that is `read` spare a pass, as a rule."""
    score, weight = scores.gather(-1, read), weights.gather(-1, read).float()
    if weight.min() < 1e-30:
        score, weight = scores.amax(-1, keepdim=True), weights.amax(-1, keepdim=True).float()
    return score - weight.log()


@lru_cache(maxsize=64)
def _future(tokens: int, heads: int, dtype: torch.dtype) -> Tensor:
    mask = torch.full((tokens, tokens), -torch.inf, dtype=dtype, device="cpu").triu(1)
    return mask.repeat_interleave(heads, dim=0)


def folded(x: Tensor, kv_heads: int, scale: float | None = None) -> Tensor:
    """`[B, T, H, width]` as `[B · G, T · H / G, width]`."""
    x = x.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    x = x.contiguous() if scale is None else torch.mul(x, scale, out=x.new_empty(x.shape))
    return x.flatten(0, 1).flatten(1, 2)


def unfolded(x: Tensor, like: Tensor) -> Tensor:
    batch, time, heads, _ = like.shape
    x = x.view(batch, len(x) // batch, time, -1, x.size(-1))
    return x.transpose(1, 2).reshape(batch, time, heads, -1)
