"""The commonest way to a better loss is to read the future. This catches it in milliseconds."""

from dataclasses import replace

import torch
from torch import Tensor

from zoo.model.architecture import Architecture, RoutingPolicy
from zoo.model.initialisation import seeded
from zoo.model.transformer import Transformer

SHORT_BLOCKS = RoutingPolicy(block_size=4, top_k=3)
_LENGTH, _CUTS = 75, (1, 14, 39, 61, 74)  # no block size has all of these on its edges


def randomised(architecture: Architecture, seed: int = 0) -> Transformer:
    """A model whose every weight matters. A fresh one's attention puts out zeros."""
    model = Transformer(architecture, seed, kernel="torch")
    with seeded(seed, "randomised"), torch.no_grad():
        for weight in model.parameters():
            if weight.dim() < 2:
                weight.add_(torch.randn_like(weight), alpha=0.2)
            else:
                weight.normal_(std=weight.size(-1) ** -0.5)
    return model


def miniature(architecture: Architecture) -> Architecture:
    """The same attention in a few layers, with next to nothing around it."""
    routing = SHORT_BLOCKS if architecture.routing else None
    layers = min(architecture.n_layers, 4)
    return replace(architecture, n_layers=layers, ffn_dim=8, vocab_size=64, routing=routing)


@torch.no_grad()
def leak(model: Transformer) -> str | None:
    """How later tokens reach earlier outputs in training, or None if they do not."""
    with seeded(0, "tokens"):
        tokens = torch.randint(model.vocab_size, (1, _LENGTH))
        others = (tokens + torch.randint(1, model.vocab_size, tokens.shape)) % model.vocab_size

    def logits(ids: Tensor) -> Tensor:
        with seeded(0, "dropout"):
            return model.train()(ids)[0]

    before = logits(tokens)
    for cut in _CUTS:
        after = logits(torch.cat([tokens[:, :cut], others[:, cut:]], dim=1))
        change = (after - before)[:cut].abs().amax(dim=-1)
        if change.max() > 1e-4:
            return (
                f"changing tokens from {cut} on changes the logits at position "
                f"{int(change.argmax())} by {change.max():.2g}"
            )
    return None
