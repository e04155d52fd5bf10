"""The one norm that blocks and variants share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """RMSNorm with a learned gain, computed in float32. Each of `groups` is normed on its own."""

    def __init__(self, width: int, groups: int = 1, eps: float = 1e-6) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (self.groups, -1))
        return (F.rms_norm(wide, wide.shape[-1:], eps=self.eps).flatten(-2) * self.weight).to(
            x.dtype
        )
