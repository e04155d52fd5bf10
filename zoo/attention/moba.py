"""Mixture of Block Attention, arXiv 2502.13189.

Each query reads its own block of keys, and the `top_k - 1` earlier blocks with the highest

    q · mean(keys of the block)

under one softmax. The rule has no parameters and lives in the kernels, so `model.routing` adds it
to any variant. Cache: its host's, and one mean key per block.
"""

from zoo.attention.grouped import MHA


class MoBA(MHA):
    """Mixture of Block Attention: MHA with routing on."""

    paper = "arXiv 2502.13189"
    routed_by_default = True
