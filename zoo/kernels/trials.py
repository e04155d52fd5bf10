"""Try a back end on random tensors: how wrong is it, and how fast?"""

import statistics
import time
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import reference
from zoo.kernels.backends import backend, run, run_step
from zoo.kernels.call import Call, Operands, Routing, Step

_RESULTS = "output", "gradient of q", "gradient of k", "gradient of v", "gradient of k_shared"


def sample(
    call: Call, batch: int, length: int, queries: int | None = None, seed: int = 0
) -> Operands:
    """Random operands for a call, not yet routed. Leaves the global random state alone."""
    generator = torch.Generator(call.device).manual_seed(seed)

    def normal(time: int, heads: int, width: int) -> Tensor:
        shape = batch, time, heads, width
        return torch.randn(shape, generator=generator, device=call.device).to(call.dtype)

    positions = None
    if call.documents:  # one long document between two short ones, cut elsewhere in each row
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
        chosen=None,
        block_size=0,
        scale=qk_dim**-0.5,
    )


def disagreement(name: str, x: Operands, routing: Routing | None = None) -> str | None:
    """How a back end strays from the specification in float64, or None if it does not.

    It may err a few times as much as the specification does in the same dtype. The choice of
    blocks is compared on its own and then held fixed, since rounding can flip a near tie.
    """
    if routing is not None:
        chosen = reference.choose_blocks(x, routing)
        differ = (backend(name).choose_blocks(x, routing) != chosen).any(dim=-1).float().mean()
        if differ > 0.002:
            return f"it chooses other blocks than the reference for {differ:.1%} of the queries"
        x = x._replace(chosen=chosen, block_size=routing.block_size)
    generator = torch.Generator(x.q.device).manual_seed(0)
    d_out = torch.randn(*x.q.shape[:3], x.v.size(3), generator=generator, device=x.q.device)
    d_out = d_out.to(x.q.dtype)
    exact = _both_passes("reference", x, None, d_out.double())
    plain = _both_passes("reference", x, None, d_out)
    ours = _both_passes(name, x, None, d_out)
    for what, truth, baseline, result in zip(_RESULTS, exact, plain, ours, strict=False):
        if fault := _stray(what, result, baseline, truth, x.q.dtype):
            return fault
    return None


def sample_step(call: Call, batch: int, length: int, seed: int = 0) -> Step:
    """A random decoding step, whose window has cache on both sides if the call has one."""
    x = sample(call._replace(documents=False), batch, length, queries=1, seed=seed)
    step = Step(x.q[:, 0], x.k, x.v, x.k_shared, x.scale)
    generator = torch.Generator().manual_seed(seed)
    if call.factored:
        k_mix, v_mix = torch.randn(2, batch, length, call.heads, call.kv_heads, generator=generator)
        step = step._replace(k_mix=k_mix.to(x.q), v_mix=v_mix.to(x.q))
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
    return step._replace(window=torch.cat([first, end], dim=1).int().to(call.device))


def step_disagreement(name: str, x: Step) -> str | None:
    """`disagreement`, for a decoding step."""
    wide = Step._make(
        t.double() if isinstance(t, Tensor) and t.is_floating_point() else t for t in x
    )
    outcomes = run_step(name, x), reference.decode(x), reference.decode(wide)
    for what, *three in zip(("output", "log-sum-exp"), *outcomes, strict=True):
        result, baseline, truth = (t.where(t != -torch.inf, -1.0) for t in three)
        if fault := _stray(what, result, baseline, truth, x.q.dtype):
            return fault
    return None


def _stray(
    what: str, result: Tensor, baseline: Tensor, truth: Tensor, dtype: torch.dtype
) -> str | None:
    rounding = max(torch.finfo(dtype).eps, 1e-5) * truth.abs().max().clamp(min=1)
    allowed = 3 * (baseline - truth).abs().max() + rounding
    if (error := (result - truth).abs().max()) <= allowed:
        return None
    return f"its {what} is off by {error:.2g}, where {allowed:.2g} is allowed"


def check(name: str, call: Call) -> str | None:
    """`disagreement` on a short sequence with the call's dtype, widths, head ratio and options."""
    if call.decoding:
        blocks = call.routing.block_size * 4 if call.routing else 0
        return step_disagreement(name, sample_step(call, 2, max(1333, min(blocks, 5000))))
    kv_heads = min(call.kv_heads, 2)
    call = call._replace(heads=call.heads // call.kv_heads * kv_heads, kv_heads=kv_heads)
    if routing := call.routing:
        routing = Routing(min(routing.block_size, 128), min(routing.top_k, 3))
    x = sample(call, 2, 5 * routing.block_size + 13 if routing else 333)
    for tuning in getattr(backend(name), "tunings", lambda: [nullcontext()])():
        with tuning:
            if fault := disagreement(name, x, routing):
                return fault
    return None


def seconds(name: str, call: Call, batch: int, length: int) -> float:
    """The median time of routing and both passes, after a warm-up."""
    x = sample(call, batch, length)
    d_out = x.q.new_ones(*x.q.shape[:3], call.v_dim)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        _both_passes(name, x, call.routing, d_out)
        torch.get_device_module(call.device).synchronize(call.device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _both_passes(name: str, x: Operands, routing: Routing | None, d_out: Tensor) -> list[Tensor]:
    """The output and the gradients, computed in the dtype of `d_out`."""
    tensors = {"q": x.q, "k": x.k, "v": x.v, "k_shared": x.k_shared}
    leaves: dict[str, Any] = {
        key: tensor.detach().to(d_out.dtype).requires_grad_()
        for key, tensor in tensors.items()
        if tensor is not None
    }
    out = run(name, x._replace(**leaves), routing)
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), d_out)]
