"""Plugins with one fault each, named for the check that must catch them."""

import torch
from torch import nn

import zoo
from zoo.attention.grouped import GQA
from zoo.kernels import reference
from zoo.kernels.call import Operands


class Causality(GQA):
    def project(self, x, ctx):
        return super().project(x + 0.1 * x.roll(-1, dims=1), ctx)


class LeakThroughRouting(GQA):
    """Its queries choose blocks by what follows them. The scores themselves are untouched."""

    def mix(self, q, state, ctx):
        x = Operands(q, state["k"], state["v"], None, None, None, 0, self.scale)
        if ctx.routing is not None:
            chosen = reference.choose_blocks(x._replace(q=q.roll(-1, dims=1)), ctx.routing)
            x = x._replace(chosen=chosen, block_size=ctx.routing.block_size)
        return reference.attend(x)

    honours_masks = True


class LeakInTrainingOnly(GQA):
    def project(self, x, ctx):
        return super().project(x - self.training * x.mean(dim=1, keepdim=True), ctx)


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
        return reference.attend(
            Operands(q, state["k"], state["v"], None, None, None, 0, self.scale)
        )


class BadState(zoo.Attention):
    def __init__(self, site):
        super().__init__(site, qk_dim=8, v_dim=8)
        self.w = nn.Linear(site.d_model, 8 * site.n_heads)

    def project(self, x, ctx):
        q = self.w(x).unflatten(-1, (-1, 8))
        return q, {"k": q, "v": q, "gain": torch.ones(3)}


class NoProject(zoo.Attention):
    pass
