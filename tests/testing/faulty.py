"""Plugins with one fault each, named for the check that must catch them."""

from dataclasses import replace

import torch
from torch import nn

import zoo
from zoo.attention import GQA, MLA


class Causality(GQA):
    def project(self, x, ctx):
        return super().project(x + 0.1 * x.roll(-1, dims=1), ctx)


class LeakThroughRouting(GQA):
    """Its queries choose blocks by what follows them. The scores themselves are untouched."""

    def mix(self, q, state, ctx):
        chosen = ctx.routing and zoo.kernels.choose_blocks(q.roll(-1, 1), state["k"], ctx.routing)
        return zoo.kernels.attention(q, state["k"], state["v"], scale=self.scale, chosen=chosen)

    honours_masks = True


class LeakInTrainingOnly(GQA):
    def project(self, x, ctx):
        return super().project(x - self.training * x.mean(dim=1, keepdim=True), ctx)


class LeakInEvaluationOnly(GQA):
    def project(self, x, ctx):
        return super().project(x - (not self.training) * x.mean(dim=1, keepdim=True), ctx)


class LeakAfterAWhile(GQA):
    """A fresh copy is causal."""

    def __init__(self, site):
        super().__init__(site)
        self.register_buffer("steps", torch.zeros(()))

    def mix(self, q, state, ctx):
        if self.training:
            self.steps += len(q) > 3  # a check's batches are smaller
        return super().mix(q, state, ctx) + 30 * (self.steps > 2) * q.roll(-1, dims=1)


class BatchRows(GQA):
    def project(self, x, ctx):
        return super().project(x + x.mean(dim=0), ctx)


class Gradients(GQA):
    def project(self, x, ctx):
        q, state = super().project(x, ctx)
        return q.detach(), state


class Decoding(GQA):
    def decode(self, q, state, ctx):
        return ctx.attend(q, state["k"], state["v"], scale=1.0)


class Documents(GQA):
    honours_masks = True

    def mix(self, q, state, ctx):
        return zoo.kernels.attention(
            q, state["k"], state["v"], scale=self.scale, routing=ctx.routing
        )


class Routing(GQA):
    honours_masks = True

    def mix(self, q, state, ctx):
        positions = ctx.positions if ctx.packed else None
        return zoo.kernels.attention(
            q, state["k"], state["v"], scale=self.scale, positions=positions
        )


class Window(GQA):
    honours_masks = True

    def mix(self, q, state, ctx):
        limits = {"positions": ctx.documents, "routing": ctx.routing}
        return zoo.kernels.attention(q, state["k"], state["v"], scale=self.scale, **limits)


class Depth(GQA):
    """Its table of gains is too short for a third layer."""

    def project(self, x, ctx):
        return super().project(x * (1.0, 0.5)[self.site.layer], ctx)


class LongSumInBf16(GQA):
    """Forgetting Attention, right for a few tokens, with its running sum in the inputs' dtype."""

    def __init__(self, site):
        super().__init__(site)
        self.forget = nn.Linear(site.d_model, site.n_heads)

    def project(self, x, ctx):
        q, state = super().project(x, ctx)
        return q, state | {"log_f": nn.functional.logsigmoid(self.forget(x))}

    def mix(self, q, state, ctx):
        total = state["log_f"].cumsum(dim=1)

        def forget(score, batch, head, query, key):
            return score + (total[batch, query, head] - total[batch, key, head])

        return ctx.attend(q, state["k"], state["v"], scale=self.scale, score_mod=forget)


class WindowOffByOne(GQA):
    def __init__(self, site, size: int = 128):
        super().__init__(site)
        self.size = size

    def mix(self, q, state, ctx):
        return ctx.attend(q, state["k"], state["v"], scale=self.scale, window=self.size)

    def decode(self, q, state, ctx):
        return ctx.attend(q, state["k"], state["v"], scale=self.scale, window=self.size + 1)


class TokenShift(GQA):
    """Causal, but blind to documents and to the cache."""

    def project(self, x, ctx):
        return super().project(x + nn.functional.pad(x, (0, 0, 1, -1)), ctx)


class _Halved:
    def mix(self, q, state, ctx):
        return super().mix(q / 2, state, ctx)


class MixinOnLatents(_Halved, MLA):
    """Not a fault, as long as it does not keep MLA's `decode`."""


class OtherExpansion(MLA):
    """Nor is this."""

    def expand(self, z):
        return super().expand(z).tanh()


class OnlyOnCuda(GQA):
    def project(self, x, ctx):
        assert x.is_cuda, "this kernel needs a GPU"
        return super().project(x, ctx)


class LeakyRouter(zoo.Router):
    def choose(self, q, state, read, ctx):
        size = self.block_size
        return ctx.top_blocks(read.q.roll(-1, 1), ctx.mean_keys(read, size), size, self.top_k - 1)


class PooledQueries(zoo.Router):
    """A block's queries choose together, so each sees those after it. It needs large blocks."""

    def __init__(self, site, routing):
        super().__init__(site, routing)
        assert routing.block_size >= 64

    def choose(self, q, state, read, ctx):
        size, time = self.block_size, read.q.size(1)
        blocks = nn.functional.pad(read.q, (0, 0, 0, 0, 0, -time % size)).unflatten(1, (-1, size))
        pooled = blocks.mean(dim=2).repeat_interleave(size, dim=1)[:, :time]
        return ctx.top_blocks(pooled, ctx.mean_keys(read, size), size, self.top_k - 1)


class RowBlocks(PooledQueries):
    """Its blocks' means ignore where documents start."""

    def choose(self, q, state, read, ctx):
        means = zoo.kernels.grouped(read.keys().k, self.block_size).mean(dim=2)
        return ctx.top_blocks(read.q, means, self.block_size, self.top_k - 1)


class LeakForItsLoss(GQA):
    def project(self, x, ctx):
        return super().project(x if ctx.losses is None else x + x.roll(-1, dims=1), ctx)


class LeakInLateLayers(GQA):
    def project(self, x, ctx):
        return super().project(x + x.roll(-1, dims=1) if self.site.layer > 9 else x, ctx)


class FixedWindow(GQA):
    def __init__(self, site):
        super().__init__(replace(site, window=16))


class Demanding(GQA):
    """Not a fault: it needs its own sizes, and convolves its output across blocks' edges."""

    def __init__(self, site):
        assert site.d_model == site.n_heads * site.head_dim
        assert (site.window or 32) >= 32
        super().__init__(site)
        self.conv = zoo.attention.ShortConv("heads", site.d_model, 20)

    def mix(self, q, state, ctx):
        return self.conv(super().mix(q, state, ctx).flatten(2), ctx)


class Bf16(GQA):
    def project(self, x, ctx):
        q, state = super().project(x, ctx)
        return (q + 200) - 200, state


class Compilation(GQA):
    def project(self, x, ctx):
        return super().project(x if x.abs().max() < 1e6 else x / 2, ctx)


class Checkpoint(GQA):
    def __init__(self, site):
        super().__init__(site)
        self.register_buffer("signs", torch.randn(site.d_model).sign(), persistent=False)

    def project(self, x, ctx):
        return super().project(x * self.signs.to(x.dtype), ctx)


class Kernels(GQA):
    def mix(self, q, state, ctx):
        return super().mix(q * (1.1 if ctx.kernel == "reference" else 1), state, ctx)


class Shards(GQA):
    def shard(self, rank, ranks):
        return super().shard(0, ranks)


class OwnScoring(GQA):
    """Not a fault: it declines masks and routing."""

    def mix(self, q, state, ctx):
        return zoo.kernels.attention(q, state["k"], state["v"], scale=self.scale)


class BadState(zoo.Attention):
    def __init__(self, site):
        super().__init__(site, qk_dim=8, v_dim=8)
        self.w = nn.Linear(site.d_model, 8 * site.n_heads)

    def project(self, x, ctx):
        q = self.w(x).unflatten(-1, (-1, 8))
        return q, {"k": q, "v": q, "gain": torch.ones(3)}


class NoProject(zoo.Attention):
    pass
