"""Both passes of the rule over chunks of C tokens, of which only the state's path is a loop.

With `w = βk`, each token adds `w zᵀ` to the decayed state, where `z = v − Sᵀk` is its error. In a
chunk that starts from `S`, with Q, K and W decayed as `decays` describes:

    (I + strictly_lower(KWᵀ)) Z = V − KS        O = QS + lower(QWᵀ) Z        S ← total · S + WᵀZ

Products take the values' dtype. The carried state and the triangular solve are float32 or wider.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels.delta.decays import Decayed, decays


class Chunks(NamedTuple):
    """N chunks of R rows, one for each head of the batch. All are contiguous."""

    readers: Tensor  # [N, R, 2, C, K]
    writers: Tensor  # [N, R, C, K]
    values: Tensor  # [N, R, C, V]
    log_decay: Tensor  # [N, R, C, 1 or K]
    state: Tensor  # [R, K, V]


class Saved(NamedTuple):
    """For the backward pass."""

    scores: Tensor  # [N, R, 2, C, C]
    inverse: Tensor  # [N, R, C, C]
    errors: Tensor  # [N, R, C, V]
    states: Tensor  # [N, R, K, V]: before each chunk


def empty_results(x: Chunks) -> tuple[Tensor, Tensor, Saved]:
    """Room for the outputs, the last state, and what is saved."""
    *chunks, size, _ = x.values.shape
    shapes = (2, size, size), (size, size), x.values.shape[2:], x.state.shape[1:]
    saved = Saved(*(x.values.new_empty(*chunks, *shape) for shape in shapes))
    return x.values.new_empty(x.values.shape), x.state.new_empty(x.state.shape), saved


def forward(x: Chunks) -> tuple[Tensor, Tensor, Saved]:
    decay = decays(x.readers, x.writers, x.log_decay)
    scores, (readers, writers, total) = decay.scores(), decay.decayed
    inverse = _inverse(scores[:, :, 1].to(x.state.dtype)).to(scores.dtype).contiguous()
    state, errors = x.state.clone(), torch.empty_like(x.values)
    states = errors.new_empty(len(errors), *state.shape)
    read = errors.new_empty(*readers.shape[:-1], errors.size(-1))  # QS and KS
    both, both_read, keys_read = readers.flatten(2, 3), read.flatten(2, 3), read[:, :, 1]
    for n in range(len(errors)):
        torch.bmm(both[n], states[n].copy_(state), out=both_read[n])
        error = torch.bmm(inverse[n], x.values[n] - keys_read[n], out=errors[n])
        state.mul_(total[n]).add_(torch.bmm(writers[n].mT, error))
    out = (scores[:, :, 0] @ errors).add_(read[:, :, 0])
    return out, state, Saved(scores, inverse, errors, states)


def backward(x: Chunks, saved: Saved, d_out: Tensor, d_last: Tensor) -> Chunks:
    decay = decays(x.readers, x.writers, x.log_decay)
    (readers, writers, total), (scores, inverse, errors, states) = decay.decayed, saved
    d_state, d_states = d_last.clone(), torch.empty_like(states)  # after each chunk
    d_errors, d_values = scores[:, :, 0].mT @ d_out, torch.empty_like(errors)
    d_read = errors.new_empty(*readers.shape[:-1], errors.size(-1))
    d_read[:, :, 0] = d_out
    both, d_both_read, d_keys_read = readers.flatten(2, 3), d_read.flatten(2, 3), d_read[:, :, 1]
    for n in reversed(range(len(errors))):
        d_error = d_errors[n].baddbmm_(writers[n], d_states[n].copy_(d_state))
        torch.neg(torch.bmm(inverse[n].mT, d_error, out=d_values[n]), out=d_keys_read[n])
        d_state.mul_(total[n]).add_(torch.bmm(both[n].mT, d_both_read[n]))

    d_scores = (d_both_read @ errors.mT).view_as(scores)
    d_scores[:, :, 1].diagonal(dim1=-2, dim2=-1).zero_()  # a key does not read its own write
    d_total = (states * d_states).sum(dim=-1, keepdim=True).to(total.dtype).sum_to_size(total.shape)
    d = Decayed((d_both_read @ states.mT).view_as(readers), errors @ d_states.mT, d_total)
    d_readers, d_writers, d_log_decay = decay.gradients(d, scores, d_scores)
    return Chunks(d_readers, d_writers, d_values, d_log_decay, d_state)


def _inverse(scores: Tensor) -> Tensor:
    """Of `I + strictly_lower(scores)`. Solving from the right is twice as fast on a CPU."""
    identity = torch.eye(scores.size(-1), dtype=scores.dtype, device=scores.device)
    return torch.linalg.solve_triangular(
        scores, identity, upper=False, left=False, unitriangular=True
    )
