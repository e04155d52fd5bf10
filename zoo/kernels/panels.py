"""Dense attention on a CPU as matrix products, for a panel of queries at a time.

PyTorch's fused CPU kernel multiplies at a third of the speed of its bf16 matrix products, computes
all of a 512-wide tile that the causal mask half hides, and needs equal widths. A panel meets only
the keys that its mask needs, and is small enough to stay in the cache.

A softmax takes two to three times as long as `exp2`. So scores are in base 2, and only the rows
that would leave the exponent's range have their maximum subtracted.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Upstream
from zoo.kernels.dense import HUGE, Mask
from zoo.kernels.panel_masks import PanelMask, panel_mask

_SCORES_AT_ONCE = 2**21
WORTH_A_CALL = 2**17  # scores: a float32 panel this large gets a oneDNN call to itself
_RANGE = 60  # a row whose sum of weights is within 2^±60 needs no max subtracted
LN_2 = math.log(2)


class _Panel(NamedTuple):
    groups: slice  # of key heads, over all rows of the batch
    rows: slice  # of a key head's queries, which are ordered by token and then by head
    keys: slice
    q: Tensor
    k: Tensor
    weights: Tensor  # the softmax over the panel's keys, times `sums`
    sums: Tensor
    lse: Tensor
    spare: Tensor  # room for another such matrix


def dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | PanelMask, scale: float
) -> tuple[Tensor, Tensor]:
    kv_heads, mask = k.size(2), panel_mask(mask, q, k)
    q_, k_, v_ = folded(q, kv_heads), _folded_keys(k, mask), _folded_keys(v, mask)
    out = q.new_empty(*q_.shape[:2], v.size(3))
    lse = q.new_empty(*q_.shape[:2], 1, dtype=torch.float32)
    for panel in _panels(q_, k_, mask, scale):
        mixed = product(panel.weights, v_[panel.groups, panel.keys])
        if v.size(3) % 32:  # part of a vector is slow in bf16
            mixed = mixed.float()
        out[panel.groups, panel.rows] = mixed.div_(panel.sums.to(mixed.dtype))
        lse[panel.groups, panel.rows] = panel.lse
    return unfolded(out, q), unfolded(lse, q)[..., 0]


def dense_backward(
    q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, mask: Mask | PanelMask, scale: float
) -> list[Tensor]:
    kv_heads, mask, (out, lse, d_out, d_lse) = k.size(2), panel_mask(mask, q, k), upstream
    q_, k_, v_ = folded(q, kv_heads), _folded_keys(k, mask), _folded_keys(v, mask)
    d_out_, lse_ = folded(d_out, kv_heads), folded(lse[..., None], kv_heads)
    d_lse_ = None if d_lse is None else folded(d_lse[..., None], kv_heads)
    dq = torch.empty_like(q_)
    dk, dv = (_zero_gradient(x, q.size(1)) for x in (k_, v_))
    is_padding, delta = lse_ == HUGE, None
    for panel in _panels(q_, k_, mask, scale):
        groups, rows, keys, weights = panel.groups, panel.rows, panel.keys, panel.weights
        d_part, v_part = packed(d_out_[groups, rows]), packed(v_[groups, keys])
        given, padding = lse_[groups, rows], is_padding[groups, rows]
        if torch.equal(panel.lse.masked_fill(padding, HUGE), given):
            weights.div_(panel.sums.masked_fill(padding, torch.inf))
            d_scores = product(d_part, v_part.mT, panel.spare)
            aten.softmax_backward_(d_scores, weights)
            if d_lse_ is not None:
                d_scores.addcmul_(weights, d_lse_[groups, rows].to(q.dtype))
        else:  # these keys are only some of those under the queries' softmax
            if delta is None:
                delta = folded((out * d_out).sum(dim=-1, keepdim=True), kv_heads)
                delta = delta if d_lse_ is None else (delta - d_lse_).to(q.dtype)
            share = (panel.lse - given).exp_().nan_to_num_(0)  # NaN without a key
            share = share.div_(panel.sums).to(q.dtype)
            d_part = d_part * share
            d_scores = product(d_part, v_part.mT, panel.spare)
            d_scores.sub_(delta[groups, rows] * share).mul_(weights)
        dq[groups, rows] = product(d_scores, panel.k)
        dk[groups, keys].add_(product(d_scores.mT, panel.q))
        dv[groups, keys].add_(product(weights.mT, d_part))
    dk, dv = (grad[:, : k.size(1)].to(q.dtype) for grad in (dk.mul_(scale), dv))
    return [unfolded(dq.mul_(scale), q), unfolded(dk, k), unfolded(dv, v)]


def _panels(q: Tensor, k: Tensor, mask: PanelMask, scale: float) -> Iterator[_Panel]:
    groups, heads = len(q), q.size(1) // mask.queries
    least = min(torch.get_num_threads(), groups)
    # Fresh memory for each panel would cost more in page faults than the exponentials do.
    room = q.new_empty(2, max(_SCORES_AT_ONCE, least * mask.height * heads * k.size(1)))
    for first in reversed(range(0, mask.queries, mask.height)):
        tokens = slice(first, min(first + mask.height, mask.queries))
        rows, keys = slice(first * heads, tokens.stop * heads), slice(mask.end(tokens))
        size = rows.stop - rows.start, keys.stop
        at_once = max(_SCORES_AT_ONCE // math.prod(size) // least, 1) * least  # even over threads
        if takes_onednn(q) and math.prod(size) >= WORTH_A_CALL:
            at_once = 1
        for group in range(0, groups, at_once):
            count = min(at_once, groups - group)
            some = slice(group, group + count)
            scores, weights = room[:, : count * math.prod(size)].unflatten(1, (count, *size))
            q_part, k_part = packed(q[some, rows]), packed(k[some, keys])
            scores = product(q_part, k_part.mT, scores, scale / LN_2)
            mask.hide_(scores.unflatten(1, (-1, heads)), some, tokens)
            sums, lse = exponentiate(scores, weights)
            yield _Panel(some, rows, keys, q_part, k_part, weights, sums, lse, scores)


def packed(x: Tensor) -> Tensor:
    """Contiguous if it is bf16, where each product would otherwise copy it again."""
    return x.contiguous() if x.dtype == torch.bfloat16 else x


def exponentiate(scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Fill in the `weights` of scores in base 2. Gives their sums, and the natural log-sum-exp.

    A row of minus infinity gets weights of 0 and a sum of 1.
    """
    wide = torch.promote_types(scores.dtype, torch.float32)
    sums = torch.exp2(scores, out=weights).sum(dim=-1, keepdim=True)
    in_range, lse = sums.clamp(2.0**-_RANGE, 2.0**_RANGE), sums.to(wide).log()
    if not torch.equal(sums, in_range):
        far = (sums != in_range)[..., 0].nonzero(as_tuple=True)
        theirs = scores[far]
        largest = theirs.amax(dim=-1, keepdim=True)
        weights[far] = theirs.sub_(largest.nan_to_num()).exp2_()
        sums[far] = theirs.sum(dim=-1, keepdim=True).clamp(min=1)
        lse[far] = sums[far].to(wide).log() + largest.to(wide) * LN_2
    return sums, lse


def _zero_gradient(x: Tensor, queries: int) -> Tensor:
    """Zeros in which to sum the gradient of folded keys or values."""
    if takes_onednn(x) and queries >= 1024:  # which gives its terms transposed
        return x.new_zeros(x.mT.shape).mT
    # A few panels can be summed in bf16, since they come in order of growing contribution.
    return torch.zeros_like(x, dtype=x.dtype if queries <= 1024 else torch.float32)


def takes_onednn(x: Tensor) -> bool:
    return aten.ONEDNN_LEADS and x.dtype == torch.float32  # PyTorch gives it bf16 by itself


def product(a: Tensor, b: Tensor, room: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`scale · a @ b`, which may be put in `room`."""
    if len(a) > 1 or not takes_onednn(a):
        room = a.new_empty(*a.shape[:2], b.size(2)) if room is None else room
        return room.baddbmm_(a, b, beta=0, alpha=scale)
    a = a if scale == 1 else a * scale
    if a.is_contiguous():
        return aten.onednn_linear(a, b[0].T)
    return aten.onednn_linear(b.mT, a[0]).mT  # it would copy `a`, which is the large one


def folded(x: Tensor, kv_heads: int, scale: float | None = None) -> Tensor:
    """`[B, T, H, width]` as `[B · G, T · H / G, width]`."""
    x = x.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    x = x.contiguous() if scale is None else torch.mul(x, scale, out=x.new_empty(x.shape))
    return x.flatten(0, 1).flatten(1, 2)


def _folded_keys(x: Tensor, mask: PanelMask) -> Tensor:
    """With zeros for any keys that the last panel meets beyond the real ones."""
    x, extra = folded(x, x.size(2)), mask.end(slice(0, mask.queries)) - x.size(1)
    return F.pad(x, (0, 0, 0, extra)) if extra > 0 else x


def unfolded(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `folded`, with the batch, time and heads of `like`."""
    batch, time, heads, _ = like.shape
    x = x.view(batch, len(x) // batch, time, -1, x.size(-1))
    return x.transpose(1, 2).reshape(batch, time, heads, -1)
