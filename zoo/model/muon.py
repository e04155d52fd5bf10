"""The Muon optimiser. It orthogonalises each head on its own, and the ranks share that work."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zoo.attention.division import Widths
from zoo.model.weights import is_sharded

_NUMBERS_AT_ONCE = 2**26  # on each rank


class _Alike(NamedTuple):
    """The updates of matrices that have the same shape and the same head widths."""

    matrices: list[Any]
    widths: Widths
    ranks: Any


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the `matrix` group, and AdamW for the others.

    Every update is scaled to the RMS of 0.2 that is typical of AdamW (Liu et al., arXiv
    2502.16982), so no matrix learns faster for being fused, split, tall or thin. PyTorch's own
    Muon takes neither stacks of matrices nor other parameters, and iterates on one at a time.

    Args:
        groups: Parameter groups, each with its `role`.
        divisions: The matrices whose heads are orthogonalised apart, in a group with `by_head`.
        dtype: The run's precision. Newton-Schulz runs in bf16 if that does, and else in float32.
        replicas: Ranks that all have these weights and gradients, and so can share the work.
            Sharded weights bring their own ranks.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        divisions: Mapping[Tensor, Widths],
        dtype: torch.dtype,
        replicas: Any = None,
    ) -> None:
        super().__init__(groups, fused=True)
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.divisions, self.replicas = divisions, replicas

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if group["role"] == "matrix" and params:
                self._update(params, group)
                grads |= {p: p.grad for p in params}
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
        weights, grads = [_local(p) for p in params], [_local(p.grad) for p in params]
        velocities = [_local(self.state[p]["velocity"]) for p in params]
        torch._foreach_lerp_(velocities, grads, 1 - group["momentum"])
        torch._foreach_lerp_(grads, velocities, group["momentum"])  # Nesterov's look-ahead
        for batch in _batches(self._alike(params, group["by_head"])):
            with ExitStack() as exchanges:
                pieces = []
                for matrices, widths, ranks in batch:
                    deal = _dealt_shards if is_sharded(matrices[0]) else _dealt_copies
                    pieces += _heads(exchanges.enter_context(deal(matrices, ranks)), widths)
                _orthogonalise_together_(pieces, self.dtype)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, grads, alpha=-group["lr"])

    def _alike(self, params: list[Any], by_head: bool) -> Iterator[_Alike]:
        kinds = defaultdict(list)
        for p in params:
            widths = self.divisions.get(p, ()) if by_head else ()
            kinds[p.shape, is_sharded(p), widths].append(p.grad)
        for (_, sharded, widths), matrices in kinds.items():
            ranks = matrices[0].device_mesh.get_group() if sharded else self.replicas
            yield _Alike(matrices, widths, ranks)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _batches(kinds: Iterator[_Alike]) -> Iterator[list[_Alike]]:
    """As many matrices at a time as a rank has room for. Every rank forms the same batches."""
    batch: list[_Alike] = []
    taken = 0
    for kind in kinds:
        size, count = kind.matrices[0].numel(), kind.ranks.size() if kind.ranks else 1
        at_once = max(1, _NUMBERS_AT_ONCE // size) * count
        for start in range(0, len(kind.matrices), at_once):
            some = kind.matrices[start : start + at_once]
            numbers = -(-len(some) // count) * size
            if batch and taken + numbers > _NUMBERS_AT_ONCE:
                yield batch
                batch, taken = [], 0
            batch.append(kind._replace(matrices=some))
            taken += numbers
    yield batch


@contextmanager
def _dealt_copies(matrices: list[Tensor], ranks: Any) -> Iterator[Tensor]:
    """Yield this rank's share of the matrices to change in place, and then broadcast it."""
    rank, count = (ranks.rank(), ranks.size()) if ranks else (0, 1)
    if own := matrices[rank::count]:
        yield (stack := torch.stack(own))
        torch._foreach_copy_(own, stack.unbind())
    else:
        yield matrices[0].new_empty(0, *matrices[0].shape)
    if count > 1:
        for number, matrix in enumerate(matrices):
            dist.broadcast(matrix, group=ranks, group_src=number % count)


@contextmanager
def _dealt_shards(matrices: list[Any], ranks: Any) -> Iterator[Tensor]:
    """The ranks swap some rows of every matrix for all the rows of some, and then swap back."""
    shards, count, (rows, *rest) = [m.to_local() for m in matrices], ranks.size(), matrices[0].shape
    # The exchange takes equal parts, so both the matrices and their rows are padded.
    each, height = -(-len(shards) // count), -(-rows // count)
    ours = shards[0].new_zeros(count * each, height, *rest)
    places = ours[: len(shards), : len(shards[0])].unbind()
    torch._foreach_copy_(places, shards)
    dist.all_to_all_single(theirs := torch.empty_like(ours), ours, group=ranks)
    whole = torch.cat(theirs.chunk(count), dim=1)
    del theirs
    yield whole[: max(0, len(shards) - ranks.rank() * each), :rows]
    dist.all_to_all_single(ours, torch.cat(whole.chunk(count, dim=1)), group=ranks)
    torch._foreach_copy_(shards, places)


def _heads(matrices: Tensor, widths: Widths) -> list[Tensor]:
    """Views that cover the matrices: a `[..., width, inputs]` for each run of equal heads."""
    if not widths:
        return [matrices]
    runs = [(len(list(equal)), width) for width, equal in groupby(widths)]
    repeats = matrices.unflatten(-2, (-1, sum(widths)))
    parts = repeats.split([count * width for count, width in runs], dim=-2)
    return [part.unflatten(-2, run) for part, run in zip(parts, runs, strict=True)]


def _orthogonalise_together_(stacks: list[Tensor], dtype: torch.dtype) -> None:
    """Orthogonalise in place, with one batched iteration for each shape and its transpose."""
    by_shape = defaultdict(list)
    for stack in filter(torch.numel, stacks):
        wide = stack.mT if stack.size(-2) > stack.size(-1) else stack
        by_shape[wide.shape[-2:]].append(wide)
    for same in by_shape.values():
        flat = [stack.flatten(0, -3) for stack in same]
        results = orthogonalise(torch.cat(flat) if len(flat) > 1 else flat[0], dtype)
        for stack, result in zip(same, results.split([len(x) for x in flat]), strict=True):
            stack.copy_(result.unflatten(0, stack.shape[:-2]))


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
