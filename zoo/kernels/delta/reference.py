"""The `reference` back end: the rule, token by token. It is also every decoding step."""

import torch
from torch import Tensor

from zoo.kernels.delta.call import Operands


def scan(x: Operands) -> tuple[Tensor, Tensor]:
    x, state, outputs = x.with_all_heads(), x.state, []
    rows = (t.to(state.dtype)[..., None, :] for t in (x.q, x.k, x.v))  # [B, T, H, 1, width]
    tokens = *rows, x.log_decay.exp()[..., None], x.beta[..., None, None]
    for time, (q, k, v, decay, beta) in enumerate(zip(*(t.unbind(1) for t in tokens), strict=True)):
        if x.starts is not None:
            state = state.masked_fill(x.starts[:, time, None, None, None], 0)
        state = decay * state
        state = state.addcmul(k.mT, beta * (v - k @ state))
        outputs.append(q @ state)
    return (torch.stack(outputs, dim=1)[..., 0, :] * x.scale).to(x.v.dtype), state
