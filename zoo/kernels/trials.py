"""Compare a back end with the reference, and time it, on random tensors."""

import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import reference
from zoo.kernels.backends import backend, run, run_step
from zoo.kernels.blocks import Blocks, mean_keys, ranking
from zoo.kernels.call import Call, Operands, Routing, Step

_BIASES = 16  # distances that the trials' `score_mod` tells apart
_UNTUNED = (nullcontext(),)

Tunings = Iterable[AbstractContextManager[None]]


@dataclass(frozen=True)
class RelativeBias:
    """A `score_mod` that uses every argument, and a `[H, distances]` table that can learn."""

    table: Tensor

    def __call__(
        self, score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor
    ) -> Tensor:
        distance = (query - key + batch).clamp(0, self.table.size(1) - 1)
        return score + self.table[head, distance]


def sample(
    call: Call, batch: int, length: int, queries: int | None = None, seed: int = 0
) -> Operands:
    """Random operands for a call, not yet routed. Leaves the global random state alone."""
    generator = torch.Generator(call.device).manual_seed(seed)

    def normal(time: int, heads: int, width: int) -> Tensor:
        shape = batch, time, heads, width
        return torch.randn(shape, generator=generator, device=call.device).to(call.dtype)

    positions = None
    if call.documents and not call.gathered:  # one long document between two short ones
        token = torch.arange(length, device=call.device)
        cuts = torch.rand(batch, 2, 1, generator=generator, device=call.device) / 8
        cuts[:, 1] += 7 / 8
        cuts = (cuts * length).long()
        positions = (token - cuts.where(cuts <= token, 0).amax(dim=1)).int()
    qk_dim = call.k_dim + call.shared_dim
    return Operands(
        q=normal(queries or length, call.heads, qk_dim),
        k=normal(length, call.kv_heads, call.k_dim),
        v=normal(length, call.kv_heads, call.v_dim),
        k_shared=normal(length, 1, call.shared_dim) if call.shared_dim else None,
        positions=positions,
        scale=qk_dim**-0.5,
        window=call.window or 0,
        score_mod=RelativeBias(normal(1, call.heads, _BIASES)[0, 0]) if call.score_mod else None,
        needs_lse=call.lse,
        named=_index(call, batch, length, queries or length, generator) if call.gathered else None,
    )


def _index(call: Call, batch: int, length: int, queries: int, generator: torch.Generator) -> Tensor:
    """A random key from each of as many stretches of a query's past as there are picks."""
    past = torch.arange(length - queries, length, device=call.device)[:, None]
    edges = past * torch.arange(call.gathered + 1, device=call.device) // call.gathered
    first, size = edges[:, :-1], edges.diff()
    chance = torch.rand(batch, queries, call.gathered, generator=generator, device=call.device)
    return (first + (chance * size).int()).where(size > 0, -1).int()


def routed(name: str, x: Operands, routing: Routing | None) -> Operands:
    """`x` with the blocks that MoBA chooses on a back end."""
    if routing is None:
        return x
    size, picks, places = routing.block_size, routing.top_k - 1, x.query_places()
    numbers = x.q.new_empty(*x.q.shape[:3], 0, dtype=torch.int32)
    if picks:
        means = mean_keys(x.k, x.k_shared, size, x.positions)
        numbers = backend(name).top_blocks(ranking(x.q, means, size, picks, *places))
    chosen = Blocks.sound(numbers, size).first_tokens(*places, x.q.size(2))
    return x._replace(chosen=chosen, block_size=size)


def disagreement(
    name: str,
    x: Operands,
    routing: Routing | None = None,
    tunings: Tunings = _UNTUNED,
    backward: bool = True,
) -> str | None:
    """How a back end differs from the reference in float64, or None if it does not.

    It may err a few times as much as the reference does in the same dtype. The choice of
    blocks is compared on its own and then held fixed, since rounding can flip a near tie.
    """
    chosen = routed("reference", x, routing)
    generator = torch.Generator(x.q.device).manual_seed(0)
    noise = torch.randn(*x.q.shape[:3], x.v.size(3) + 1, generator=generator, device=x.q.device)
    noise = noise.to(x.q.dtype)
    upstream = (noise[..., :-1].contiguous(), noise[..., -1]) if backward else None
    exact = outcomes("reference", chosen, torch.float64, upstream)
    plain = outcomes("reference", chosen, x.q.dtype, upstream)

    def fault() -> str | None:
        if other := _other_blocks(routed(name, x, routing).chosen, chosen.chosen):
            return other
        ours = outcomes(name, chosen, x.q.dtype, upstream)
        return _first(
            excess_error(what, ours[what], plain[what], exact[what], x.q.dtype) for what in exact
        )

    return _first_fault_under(tunings, fault)


def choice_disagreement(
    name: str, x: Operands, routing: Routing | None, tunings: Tunings = _UNTUNED
) -> str | None:
    """`disagreement`, for the choice of blocks alone."""
    wanted = routed("reference", x, routing).chosen
    return _first_fault_under(
        tunings, lambda: _other_blocks(routed(name, x, routing).chosen, wanted)
    )


def _other_blocks(ours: Tensor | None, wanted: Tensor | None) -> str | None:
    if ours is None or wanted is None:
        return None
    near_ties = 2e-4 * max(wanted.size(-1), 10)  # rounding may swap any two neighbouring picks
    if (differ := (ours != wanted).any(dim=-1).float().mean()) <= near_ties:
        return None
    return f"it chooses other blocks than the reference for {differ:.1%} of the queries"


def _first_fault_under(tunings: Tunings, trial: Callable[[], str | None]) -> str | None:
    for tuning in tunings:
        with tuning:
            if fault := trial():
                return fault
    return None


def _first(faults: Iterable[str | None]) -> str | None:
    return next(filter(None, faults), None)


def sample_step(call: Call, batch: int, length: int, seed: int = 0) -> Step:
    """A random decoding step, whose span has cache on both sides if the call has one."""
    x = sample(call._replace(documents=False), batch, length, queries=1, seed=seed)
    step = Step(x.q[:, 0], x.v[..., : call.k_dim] if call.tied else x.k, x.v, x.k_shared, x.scale)
    generator = torch.Generator().manual_seed(seed)
    if call.factored:
        k_mix, v_mix = torch.randn(2, batch, length, call.heads, call.kv_heads, generator=generator)
        step = step._replace(k_mix=k_mix.to(x.q), v_mix=v_mix.to(x.q))
    if (score_mod := x.score_mod) is not None:
        query = torch.tensor(length - 1, device=call.device)
        step = step._replace(
            score_mod=lambda s, batch, head, key: score_mod(s, batch, head, query, key)
        )
    if not (call.documents or call.routing):
        return step
    first = torch.randint(length // 4 + 1, (batch, 1), generator=generator)
    end = length - torch.randint(length // 4 + 1, (batch, 1), generator=generator)
    if call.routing is not None:
        size = call.routing.block_size
        earlier = (end - 1 - first) // size
        shape = batch, call.heads, length // size + call.routing.top_k
        block = torch.rand(shape, generator=generator).argsort()[..., : call.routing.top_k - 1]
        chosen = (first[..., None] + block * size).where(block < earlier[..., None], -1)
        step = step._replace(chosen=chosen.int().to(call.device), block_size=size)
        first = first + earlier * size
    return step._replace(span=torch.cat([first, end], dim=1).int().to(call.device))


def step_disagreement(name: str, x: Step, tunings: Tunings = _UNTUNED) -> str | None:
    """`disagreement`, for a decoding step."""
    plain, exact = reference.decode(x), reference.decode(x.to(torch.float64))

    def fault() -> str | None:
        each = zip(("output", "log-sum-exp"), run_step(name, x), plain, exact, strict=True)
        return _first(excess_error(*compared, x.q.dtype) for compared in each)

    return _first_fault_under(tunings, fault)


def excess_error(
    what: str, result: Tensor, baseline: Tensor, truth: Tensor, dtype: torch.dtype
) -> str | None:
    """A complaint if `result` is much further from `truth` than `baseline` is."""
    result, baseline, truth = (t.where(t != -torch.inf, -1.0) for t in (result, baseline, truth))
    rounding = max(torch.finfo(dtype).eps, 1e-5) * truth.abs().max().clamp(min=1)
    allowed = 3 * (baseline - truth).abs().max() + rounding
    if (error := (result - truth).abs().max()) <= allowed:
        return None
    return f"its {what} is off by {error:.2g}, where {allowed:.2g} is allowed"


def seconds(name: str, call: Call, batch: int, length: int) -> float:
    """The median time of routing and of both passes, if the call has them, after a warm-up."""
    x = sample(call, batch, length)
    d_out, d_lse = x.q.new_ones(*x.q.shape[:3], call.v_dim), x.q.new_ones(x.q.shape[:3])
    times = []
    for _ in range(6):
        start = time.perf_counter()
        x = routed(name, x, call.routing)
        if not call.ranking:
            outcomes(name, x, call.dtype, (d_out, d_lse))
        torch.get_device_module(call.device).synchronize(call.device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def outcomes(
    name: str, x: Operands, dtype: torch.dtype, upstream: tuple[Tensor, Tensor] | None
) -> dict[str, Tensor]:
    """The results by name, computed in `dtype`. Given their gradients, also the operands'."""
    leaves: dict[str, Any] = {key: t.detach().to(dtype) for key, t in x.differentiable().items()}
    x = x._replace(**leaves)
    if isinstance(x.score_mod, RelativeBias):
        wide = torch.promote_types(dtype, torch.float32)
        table = leaves["score_mod's table"] = x.score_mod.table.detach().to(wide)
        x = x._replace(score_mod=RelativeBias(table))
    for leaf in leaves.values():
        leaf.requires_grad_(upstream is not None)
    with torch.set_grad_enabled(upstream is not None):
        out, lse = run(name, x)
    results = {"output": out} if lse is None else {"output": out, "log-sum-exp": lse}
    if upstream is None:
        return results
    given = [grad.to(t.dtype) for t, grad in zip(results.values(), upstream, strict=False)]
    grads = torch.autograd.grad(
        list(results.values()), list(leaves.values()), given, materialize_grads=True
    )
    results |= {f"gradient of {key}": grad for key, grad in zip(leaves, grads, strict=True)}
    return {what: result.detach() for what, result in results.items()}
