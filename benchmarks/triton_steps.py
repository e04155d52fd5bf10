"""Decoding steps at the papers' shapes, laid out as the cache lays them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels import Routing
from zoo.kernels.call import Step


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    k_dim: int
    shared_dim: int
    v_dim: int
    tied: bool = False
    factored: bool = False
    routing: Routing | None = None


STEPS = {
    "MHA": Shape(24, 24, 128, 0, 128),
    "GQA": Shape(24, 6, 128, 0, 128),
    "GQA-64": Shape(16, 4, 64, 0, 64),
    "MQA": Shape(24, 1, 128, 0, 128),
    "MFA": Shape(24, 1, 256, 0, 256),
    "TPA": Shape(24, 2, 128, 0, 128, factored=True),
    "GTA": Shape(24, 6, 64, 64, 128, tied=True),
    "MLA": Shape(24, 1, 512, 64, 512, tied=True),
    "MLA-128": Shape(128, 1, 512, 64, 512, tied=True),
    "GLA-2": Shape(24, 2, 256, 64, 256, tied=True),
    "MLRA-4": Shape(96, 4, 128, 64, 128, tied=True),
    "MoBA": Shape(24, 24, 128, 0, 128, routing=Routing(512, 8)),
}


def full_step(
    shape: Shape, batch: int, length: int, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> Step:
    """A random step at the end of a full cache. A routed one needs `top_k` whole blocks."""

    def cached(heads: int, width: int) -> Tensor:
        return torch.randn(batch, heads, length, width, dtype=dtype, device=device).transpose(1, 2)

    width = shape.k_dim + shape.shared_dim
    q = torch.randn(batch, shape.heads, width, dtype=dtype, device=device)
    v = cached(shape.kv_heads, shape.v_dim)
    k = v[..., : shape.k_dim] if shape.tied else cached(shape.kv_heads, shape.k_dim)
    x = Step(q, k, v, cached(1, shape.shared_dim) if shape.shared_dim else None, width**-0.5)
    if shape.factored:
        k_mix, v_mix = (cached(shape.heads, shape.kv_heads) for _ in range(2))
        x = x._replace(k_mix=k_mix, v_mix=v_mix)
    first = 0
    if shape.routing is not None:
        size = shape.routing.block_size
        first = length - size
        order = torch.rand(batch, shape.heads, first // size).argsort()
        chosen = order[..., : shape.routing.top_k - 1] * size
        x = x._replace(chosen=chosen.int().to(device), block_size=size)
    return x._replace(span=torch.tensor([[first, length]] * batch).int().to(device))


def step_work(shape: Shape, batch: int, length: int) -> tuple[int, int]:
    """The FLOPs of such a step, and the bytes of half-precision cache that it must read."""
    own = shape.v_dim + (0 if shape.tied else shape.k_dim)
    numbers = shape.kv_heads * own + shape.shared_dim
    products = shape.heads * (shape.k_dim + shape.shared_dim + shape.v_dim)
    if shape.factored:
        numbers += 2 * shape.heads * shape.kv_heads
        products *= shape.kv_heads
    if shape.routing is not None:  # as if no two heads chose the same block
        length = shape.routing.block_size * shape.routing.top_k
        numbers = shape.heads * (own + shape.shared_dim)
    return 2 * batch * length * products, 2 * batch * length * numbers
