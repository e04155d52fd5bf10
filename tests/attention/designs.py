"""Sound plugins that use the corners of the contract which the examples leave out."""

import torch
import torch.nn.functional as F
from torch import nn

import zoo
from zoo.attention import GQA, MLA, any_order, split_heads
from zoo.kernels import Blocks


class Decayed(zoo.Attention):
    """Linear attention: only a recurrence, which it trains token by token."""

    def __init__(self, site):
        super().__init__(site, qk_dim=4, v_dim=4)
        self.qkv = nn.Linear(site.d_model, 3 * site.n_heads * 4, bias=False)
        self.start = nn.Parameter(torch.zeros(4))

    def project(self, x, ctx):
        return split_heads(self.qkv(x), 4).float().chunk(3, dim=2), {}

    def mix(self, q, state, ctx):
        def step(memory, q, k, v):
            memory = 0.8 * memory + k[..., None] * v[..., None, :]
            return (q[..., None, :] @ memory)[..., 0, :] / 4, memory

        initial = self.start.float().expand(len(q[0]), self.site.n_heads, 4, 4)
        return ctx.recur("memory", initial, step, *q).to(self.output.weight.dtype)


class Alibi(GQA):
    """Uses the distance between the indices, so a ring must reach it in order."""

    def mix(self, q, state, ctx):
        def penalty(score, batch, head, query, key):
            return score - (query - key) * 0.5 ** (head + 1)

        return ctx.attend(q, state["k"], state["v"], scale=self.scale, score_mod=penalty)


class AlibiOnLatents(MLA):
    """Rebuilds its keys, and reads their positions and ids."""

    @any_order
    def mix(self, q, state, ctx):
        positions, ids = ctx.positions.expand(len(q), -1), ctx.tokens

        def penalty(score, batch, head, query, key):
            return (
                score - (positions[batch, query] - positions[batch, key]) / 9 + ids[batch, key] % 3
            )

        def rebuild(take):
            k, v = split_heads(self.expand(take(state["z"])), 2 * self.head_dim).chunk(2, -1)
            return zoo.attention.Keys(k, v, take(state["k_rope"]))

        return ctx.attend_rebuilt(q, rebuild, scale=self.scale, score_mod=penalty)


class LocalAndGlobal(GQA):
    def mix(self, q, state, ctx):
        k, v = state["k"], state["v"]
        return ctx.attend(q, k, v, scale=self.scale) + ctx.attend(q, k, v, scale=1.0, window=3)


class FirstValues(GQA):
    """Reads the first layer's cache in `mix`."""

    def __init__(self, site):
        super().__init__(site)
        self.reads_layers = (0,) if site.layer else ()

    def mix(self, q, state, ctx):
        v = sum((each["v"] for each in ctx.earlier), state["v"])
        return ctx.attend(q, state["k"], v, scale=self.scale)


class ConvInMix(GQA):
    """Convolves its whole cache at every step, which is slow and right."""

    def mix(self, q, state, ctx):
        before = F.pad(state["k"], (0, 0, 0, 0, 1, -1)) * (ctx.positions > 0)[..., None, None]
        return ctx.attend(q, state["k"] + before / 2, state["v"], scale=self.scale)


class Shifted(GQA):
    def project(self, x, ctx):
        one, two = ctx.lookback("x", x, 2)
        return super().project(x + one / 2 - two / 3, ctx)


class ByToken(zoo.Router):
    """Caches a number for each token, and names blocks that it may not read."""

    def project(self, x, ctx):
        return None, {"mark": (ctx.tokens % 7)[..., None]}

    def choose(self, q, state, read, ctx):
        first = ctx.positions.expand(len(read.q), -1) == 0
        index = torch.arange(first.size(1), device=first.device)
        start = index.where(first, 0).cummax(dim=1).values[:, -read.q.size(1) :]
        marks = state["mark"].gather(1, start[..., None])[..., None]
        return Blocks(torch.cat([marks, marks, marks - 2, marks + 99], dim=-1), self.block_size)
