"""Try a back end on random tensors: how wrong is it, and how fast?"""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import reference
from zoo.kernels.backends import backend, run, run_step
from zoo.kernels.blocks import Blocks, mean_keys, ranking
from zoo.kernels.call import Call, Operands, Routing, Step

_BIASES = 16  # distances that the trials' `score_mod` tells apart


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


def disagreement(name: str, x: Operands, routing: Routing | None = None) -> str | None:
    """How a back end strays from the specification in float64, or None if it does not.

    It may err a few times as much as the specification does in the same dtype. The choice of
    blocks is compared on its own and then held fixed, since rounding can flip a near tie.
    """
    if routing is not None and (fault := _choice_disagreement(name, x, routing)):
        return fault
    x = routed("reference", x, routing)
    generator = torch.Generator(x.q.device).manual_seed(0)
    noise = torch.randn(*x.q.shape[:3], x.v.size(3) + 1, generator=generator, device=x.q.device)
    noise = noise.to(x.q.dtype)
    d_out, d_lse = noise[..., :-1].contiguous(), noise[..., -1]
    exact = _both_passes("reference", x, d_out.double(), d_lse)
    plain = _both_passes("reference", x, d_out, d_lse)
    ours = _both_passes(name, x, d_out, d_lse)
    for what, truth in exact.items():
        if fault := stray(what, ours[what], plain[what], truth, x.q.dtype):
            return fault
    return None


def _choice_disagreement(name: str, x: Operands, routing: Routing) -> str | None:
    ours, wanted = (routed(each, x, routing).chosen for each in (name, "reference"))
    assert ours is not None
    assert wanted is not None
    if (differ := (ours != wanted).any(dim=-1).float().mean()) <= 0.002:
        return None
    return f"it chooses other blocks than the reference for {differ:.1%} of the queries"


def sample_step(call: Call, batch: int, length: int, seed: int = 0) -> Step:
    """A random decoding step, whose span has cache on both sides if the call has one."""
    x = sample(call._replace(documents=False), batch, length, queries=1, seed=seed)
    step = Step(x.q[:, 0], x.k, x.v, x.k_shared, x.scale)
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
        earlier, shape = (
            (end - 1 - first) // size,
            (batch, call.heads, length // size + call.routing.top_k),
        )
        block = torch.rand(shape, generator=generator).argsort()[..., : call.routing.top_k - 1]
        chosen = (first[..., None] + block * size).where(block < earlier[..., None], -1)
        step = step._replace(chosen=chosen.int().to(call.device), block_size=size)
        first = first + earlier * size
    return step._replace(span=torch.cat([first, end], dim=1).int().to(call.device))


def step_disagreement(name: str, x: Step) -> str | None:
    """`disagreement`, for a decoding step."""
    wide = Step._make(
        t.double() if isinstance(t, Tensor) and t.is_floating_point() else t for t in x
    )
    outcomes = run_step(name, x), reference.decode(x), reference.decode(wide)
    for what, result, baseline, truth in zip(("output", "log-sum-exp"), *outcomes, strict=True):
        if fault := stray(what, result, baseline, truth, x.q.dtype):
            return fault
    return None


def stray(
    what: str, result: Tensor, baseline: Tensor, truth: Tensor, dtype: torch.dtype
) -> str | None:
    result, baseline, truth = (t.where(t != -torch.inf, -1.0) for t in (result, baseline, truth))
    rounding = max(torch.finfo(dtype).eps, 1e-5) * truth.abs().max().clamp(min=1)
    allowed = 3 * (baseline - truth).abs().max() + rounding
    if (error := (result - truth).abs().max()) <= allowed:
        return None
    return f"its {what} is off by {error:.2g}, where {allowed:.2g} is allowed"


def check(name: str, call: Call) -> str | None:
    """`disagreement` on a short sequence with the call's dtype, widths, head ratio and options."""
    if call.decoding and not call.gathered:
        blocks = call.routing.block_size * 4 if call.routing else 0
        return step_disagreement(name, sample_step(call, 2, max(1333, min(blocks, 5000))))
    kv_heads = min(call.kv_heads, 2)
    call = call._replace(heads=call.heads // call.kv_heads * kv_heads, kv_heads=kv_heads)
    length = 333
    if routing := call.routing:
        routing = Routing(min(routing.block_size, 128), min(routing.top_k, 3))
        length = 5 * routing.block_size + 13
    if call.window is not None:  # wide enough to hold whole tiles, and shorter than the sequence
        call, length = call._replace(window=min(call.window, 400)), 777
    queries = 1 if call.decoding else None
    x = sample(call._replace(documents=call.documents or call.ranking), 2, length, queries)
    may_tie = call.gathered and call.k_dim <= call.v_dim  # one load then serves key and value
    if may_tie and (fault := disagreement(name, x._replace(k=x.v[..., : call.k_dim]))):
        return fault
    trial: Callable[..., str | None] = _choice_disagreement if call.ranking else disagreement
    for tuning in getattr(backend(name), "tunings", lambda: [nullcontext()])():
        with tuning:
            if fault := trial(name, x, routing):
                return fault
    return None


def seconds(name: str, call: Call, batch: int, length: int) -> float:
    """The median time of routing and of both passes, if the call has them, after a warm-up."""
    x = sample(call, batch, length)
    d_out, d_lse = x.q.new_ones(*x.q.shape[:3], call.v_dim), x.q.new_ones(x.q.shape[:3])
    times = []
    for _ in range(6):
        start = time.perf_counter()
        x = routed(name, x, call.routing)
        if not call.ranking:
            _both_passes(name, x, d_out, d_lse)
        torch.get_device_module(call.device).synchronize(call.device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _both_passes(name: str, x: Operands, d_out: Tensor, d_lse: Tensor) -> dict[str, Tensor]:
    """The results and the gradients by name, computed in the dtype of `d_out`."""
    leaves: dict[str, Any] = {
        key: tensor.detach().to(d_out.dtype).requires_grad_()
        for key, tensor in x.differentiable().items()
    }
    x = x._replace(**leaves)
    if isinstance(x.score_mod, RelativeBias):
        wide = torch.promote_types(d_out.dtype, torch.float32)
        table = leaves["score_mod's table"] = x.score_mod.table.detach().to(wide).requires_grad_()
        x = x._replace(score_mod=RelativeBias(table))
    out, lse = run(name, x)
    results, upstream = {"output": out}, [d_out]
    if lse is not None:
        results["log-sum-exp"] = lse
        upstream.append(d_lse.to(lse.dtype))
    grads = torch.autograd.grad(
        list(results.values()), list(leaves.values()), upstream, materialize_grads=True
    )
    results |= {f"gradient of {key}": grad for key, grad in zip(leaves, grads, strict=True)}
    return {what: result.detach() for what, result in results.items()}
