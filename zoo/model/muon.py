"""Muon, with its matrices dealt out among the ranks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zoo.model.weights import is_sharded

_NUMBERS_AT_ONCE = 2**26  # on each rank


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the `matrix` group, and AdamW for the others.

    Every update is scaled to the RMS of 0.2 that is typical of AdamW (Liu et al., arXiv
    2502.16982), so no matrix learns faster for being fused, split, tall or thin. PyTorch's own
    Muon takes neither stacks of matrices nor other parameters, and iterates on one at a time.

    Args:
        groups: Of parameters, each with its `role`.
        dtype: The run's. The iteration is in bf16 if that is, and otherwise in float32.
        replicas: Ranks that all have these weights and gradients, and so can share the work.
            Sharded weights bring their own ranks.
    """

    def __init__(
        self, groups: list[dict[str, Any]], dtype: torch.dtype, replicas: Any = None
    ) -> None:
        super().__init__(groups, fused=True)
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.replicas = replicas

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads = {}
        for group in self.param_groups:
            if group["role"] == "matrix":
                alike = defaultdict(list)
                for p in group["params"]:
                    if p.grad is not None:
                        alike[p.shape, is_sharded(p)].append(p)
                        grads[p] = p.grad
                for same in alike.values():
                    self._update(same, group)
        for p in grads:
            p.grad = None  # AdamW skips parameters without a gradient
        super().step()
        for p, grad in grads.items():
            p.grad = grad  # it may be a view of DDP's bucket
        return loss

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        """Each gradient becomes its direction, and then its update, in place."""
        for p in params:
            if not self.state[p]:
                self.state[p].update(step=torch.zeros(()), velocity=torch.zeros_like(p))
            velocity = self.state[p]["velocity"].lerp_(p.grad, 1 - group["momentum"])
            p.grad.lerp_(velocity, group["momentum"])  # Nesterov's look-ahead
        first = params[0]
        ranks = first.device_mesh.get_group() if is_sharded(first) else self.replicas
        at_once = max(1, _NUMBERS_AT_ONCE // first.numel()) * (ranks.size() if ranks else 1)
        for start in range(0, len(params), at_once):
            directions = [p.grad for p in params[start : start + at_once]]
            if is_sharded(first):
                _orthogonalise_shards_(directions, self.dtype, ranks)
            else:
                _orthogonalise_copies_(directions, self.dtype, ranks)
        for p in params:
            p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(p.grad, alpha=group["lr"])


def _orthogonalise_copies_(matrices: list[Tensor], dtype: torch.dtype, ranks: Any) -> None:
    """Each rank takes its turn of the matrices, and sends the others its results."""
    rank, count = (ranks.rank(), ranks.size()) if ranks else (0, 1)
    if own := matrices[rank::count]:
        for matrix, result in zip(own, orthogonalise(torch.stack(own), dtype), strict=True):
            matrix.copy_(result)
    for number, matrix in enumerate(matrices if count > 1 else ()):
        dist.broadcast(matrix, group=ranks, group_src=number % count)


def _orthogonalise_shards_(matrices: list[Any], dtype: torch.dtype, ranks: Any) -> None:
    """The ranks swap some rows of every matrix for all the rows of some, and then swap back."""
    shards, count, (rows, *rest) = [m.to_local() for m in matrices], ranks.size(), matrices[0].shape
    # The exchange takes equal parts, so both the matrices and their rows are padded.
    each, height = -(-len(shards) // count), -(-rows // count)
    ours = shards[0].new_zeros(count * each, height, *rest)
    for place, shard in zip(ours, shards, strict=False):
        place[: len(shard)] = shard
    dist.all_to_all_single(theirs := torch.empty_like(ours), ours, group=ranks)
    whole = torch.cat(theirs.chunk(count), dim=1)
    if len(real := whole[: max(0, len(shards) - ranks.rank() * each), :rows]):
        real.copy_(orthogonalise(real, dtype))
    dist.all_to_all_single(ours, torch.cat(whole.chunk(count, dim=1)), group=ranks)
    for place, shard in zip(ours, shards, strict=False):
        shard.copy_(place[: len(shard)])


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Even out each matrix's singular values by Newton-Schulz steps, and set its RMS to 0.2."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = (matrices.mT if tall else matrices).flatten(0, -3)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    x = x.to(matrices.dtype)
    x *= 0.2 * x[0].numel() ** 0.5 / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    return (x.mT if tall else x).reshape(matrices.shape)
