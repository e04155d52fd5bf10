"""Gated DeltaNet, arXiv 2412.06464.

Each of the `H` value heads has a memory `S` of `dk × dv`, zero at a document's start. `g` key heads
serve them, and `unit` scales a head to length 1. Nothing is rotated.

    [q | k | v] = silu(conv(W x))      q = unit(q) / √dk      k = unit(k)
    β = sigmoid(Wb x)                  α = exp(−exp(a_log) · softplus(Wa x + dt_bias))
    S ← αS                             S ← S + β k (v − Sᵀk)ᵀ
    heads = norm(Sᵀq) · silu(Wz x)

Cache: nothing for each token. In all, H·dk·dv in float32, and (taps − 1)(2g·dk + H·dv).
"""

import math
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention, linear, split_heads
from zoo.attention.conv import ShortConv
from zoo.attention.division import by_head, undivided
from zoo.attention.norm import RMSNorm
from zoo.attention.original import Original
from zoo.attention.sharding import keep_outputs, part, serving, share
from zoo.attention.site import Site
from zoo.attention.sizes import option
from zoo.attention.strategy import State
from zoo.errors import ZooError

_SMALL = 0.1  # inputs of this size pass through SiLU almost linearly


class GDN(Attention):
    """Gated DeltaNet.

    Args:
        key_heads: Query and key heads, each serving adjacent value heads. Default: n_heads.
        key_dim: The width of queries and keys. Default: head_dim.
        value_dim: The width of values. Default: head_dim.
        taps: The tokens that the convolution sees. Default: 4.
    """

    paper = "arXiv 2412.06464"

    def __init__(
        self,
        site: Site,
        key_heads: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        taps: int | None = None,
    ) -> None:
        heads, g = site.n_heads, option("key_heads", key_heads, site.n_heads)
        dk = option("key_dim", key_dim, site.head_dim)
        dv = option("value_dim", value_dim, site.head_dim)
        if heads % g:
            raise ZooError(f"attention_args.key_heads ({g}) must divide n_heads ({heads}).")
        super().__init__(replace(site, rope=False), qk_dim=dk, v_dim=dv)
        self.key_heads, self.key_dim, self.value_dim = g, dk, dv
        self.qkv = by_head(linear(site.d_model, sum(self.widths)), *self.head_dims)
        self.conv = ShortConv("qkv", sum(self.widths), option("taps", taps, 4))
        self.beta = undivided(linear(site.d_model, heads))
        self.norm = RMSNorm(dv, eps=site.norm_eps)
        decays = self.add_gates()
        # Rates uniform up to 16 and steps log-uniform in [0.001, 0.1], for memories of all lengths.
        self.a_log = nn.Parameter((16 * (1 - torch.rand(heads))).log())
        steps = torch.empty(decays).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(steps.expm1().log())

    @property
    def widths(self) -> list[int]:
        """How the outputs of `qkv` split into queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return [keys, keys, self.site.n_heads * self.value_dim]

    @property
    def head_dims(self) -> list[int]:
        """How they split into heads."""
        return [self.key_dim] * (2 * self.key_heads) + [self.value_dim] * self.site.n_heads

    def add_gates(self) -> int:
        """Build the weights of `gates`, and say how many decays they give."""
        self.decay = undivided(linear(self.site.d_model, self.site.n_heads))
        self.gate = undivided(linear(self.site.d_model, self.site.n_heads * self.value_dim))
        return self.decay.out_features

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The decays' logits and the output's gate, with the heads side by side."""
        return self.decay(x), F.silu(self.gate(x))

    def project(self, x: Tensor, ctx: Context) -> tuple[tuple[Tensor, ...], State]:
        q, k, v = F.silu(self.conv(self.qkv(x), ctx)).split(self.widths, dim=-1)
        q, k = _unit(split_heads(q, self.key_dim)), _unit(split_heads(k, self.key_dim))
        logits, gate = self.gates(x)
        steps = F.softplus(_wide(logits) + self.dt_bias).unflatten(-1, (self.site.n_heads, -1))
        log_decay = -_wide(self.a_log).exp()[:, None] * steps  # [batch, time, heads, 1 or dk]
        beta = _wide(self.beta(x)).sigmoid()
        v, gate = split_heads(v, self.value_dim), split_heads(gate, self.value_dim)
        return (q, k, v, log_decay, beta, gate), {}

    def mix(self, q: tuple[Tensor, ...], state: State, ctx: Context) -> Tensor:
        *operands, gate = q
        return self.norm(ctx.delta_rule("memory", *operands, scale=self.scale)) * gate

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer = self.copy_for_heads(heads)
        groups = serving(heads, self.site.n_heads // self.key_heads)

        def kept(rows: Tensor) -> nn.Parameter:
            q, k, v = rows.split(self.widths)
            keys = (part(each, groups, self.key_dim) for each in (q, k))
            return nn.Parameter(torch.cat([*keys, part(v, heads, self.value_dim)]))

        layer.key_heads = len(groups)
        layer.qkv.weight, layer.qkv.out_features = kept(self.qkv.weight), sum(layer.widths)
        by_head(layer.qkv, *layer.head_dims)
        layer.conv.taps = nn.ParameterList(map(kept, self.conv.taps))
        layer.a_log = part(self.a_log, heads, 1)
        layer.dt_bias = part(self.dt_bias, heads, len(self.dt_bias) // self.site.n_heads)
        for weights in layer.beta, *layer.gates_by_head():
            keep_outputs(weights, heads, weights.out_features // self.site.n_heads)
        return layer

    def gates_by_head(self) -> tuple[nn.Linear, ...]:
        """The weights of `gates` that `shard` slices."""
        return self.decay, self.gate

    def start_from(self, original: Original) -> None:
        """The same projections, through a convolution that passes the present token alone."""
        heads, serves = original.heads, self.site.n_heads // self.key_heads
        if heads is None or (heads.k.size(1), heads.v.size(1)) != (self.key_dim, self.value_dim):
            return
        q, k = (maps.unflatten(0, (-1, serves)).mean(dim=1) for maps in (heads.q, heads.k))
        inputs = original.x.flatten(0, 1).double()
        for ours, maps in zip(self.qkv.weight.split(self.widths), (q, k, heads.v), strict=True):
            maps = maps.flatten(0, 1)  # their size is free, since all three are normed
            ours.copy_(maps / (inputs @ maps.T).square().mean().sqrt() * _SMALL)
        for delay, tap in enumerate(self.conv.taps):
            tap.fill_(1 if delay == 0 else 0)
        self.open_gate(original.constant)

    def open_gate(self, constant: Tensor) -> None:
        """Make the output's gate the same for all tokens, given a map that gives 1."""
        self.gate.weight.copy_(constant.expand_as(self.gate.weight))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit(heads: Tensor) -> Tensor:
    wide = _wide(heads)
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True) ** 2
    return (wide * (squares + 1e-6).rsqrt()).to(heads.dtype)
