"""Join softmaxes over disjoint keys by their log-sum-exp."""

import torch
from torch import Tensor

from zoo.errors import ZooError


def merge(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of one softmax over the keys of all the parts.

    Each part is `[..., heads, width]` and `[..., heads]`. A part that read no key has an output of
    zero and a log-sum-exp of minus infinity, and so has the result if none read any.
    """
    if not parts:
        raise ZooError("merge needs at least one (out, lse).")
    first = parts[0][0]
    for out, lse in parts:
        _require_fit(out, lse)
        if out.shape != first.shape:
            raise ZooError(f"Cannot merge outputs of {list(first.shape)} and {list(out.shape)}.")
    shares, lse = softmax_and_lse(torch.stack([lse for _, lse in parts]), dim=0)
    terms = [out * share[..., None] for (out, _), share in zip(parts, shares, strict=True)]
    return sum(terms[1:], terms[0]).to(first.dtype), lse


def with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """`(out, lse)` once the `[heads]` logits of `sink` have joined the softmax, with no value."""
    _require_fit(out, lse)
    if sink.shape != lse.shape[-1:]:
        raise ZooError(f"sink must be [{lse.size(-1)}], not {list(sink.shape)}.")
    shares, lse = softmax_and_lse(torch.stack([lse, sink.to(lse.dtype).expand_as(lse)]), dim=0)
    return (out * shares[0, ..., None]).to(out.dtype), lse


def softmax_and_lse(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Where all scores are minus infinity: zeros and minus infinity, and no NaN in a gradient."""
    empty = scores.detach().amax(dim, keepdim=True) == -torch.inf
    scores = scores.masked_fill(empty, 0)
    lse = scores.logsumexp(dim).masked_fill(empty.squeeze(dim), -torch.inf)
    return scores.softmax(dim).masked_fill(empty, 0), lse


def _require_fit(out: Tensor, lse: Tensor) -> None:
    if out.dim() < 2 or lse.shape != out.shape[:-1]:
        raise ZooError(
            "out and lse must be [..., heads, width] and [..., heads], "
            f"not {list(out.shape)} and {list(lse.shape)}."
        )
