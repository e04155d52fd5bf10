"""The decoder: pre-norm blocks of some attention and a SwiGLU feed-forward layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo.attention import Context, RMSNorm, Rope, State
from zoo.attention.contract import linear
from zoo.kernels import Kernel
from zoo.model import generation, linears
from zoo.model.architecture import Architecture
from zoo.model.cache import Cache
from zoo.model.initialisation import initialise, seeded
from zoo.model.loss import head_loss


class FeedForward(nn.Module):
    def __init__(self, d_model: int, width: int) -> None:
        super().__init__()
        self.gate = linear(d_model, width)
        self.up = linear(d_model, width)
        self.output = linear(width, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, shape: Architecture, layer: int, seed: int) -> None:
        super().__init__()
        self.passes_state = False  # until a next layer asks for it
        self.attention_norm = RMSNorm(shape.d_model, eps=shape.norm_eps)
        self.ffn_norm = RMSNorm(shape.d_model, eps=shape.norm_eps)
        with seeded(seed, f"feed-forward {layer}"):
            self.ffn = FeedForward(shape.d_model, int(shape.ffn_dim))
            initialise(self.ffn)
        with seeded(seed, f"attention {layer}"), torch.no_grad():
            self.attention = shape.build_attention(layer)
            initialise(self.attention)
            if shape.zero_init:
                self.attention.output.weight.zero_()
                self.ffn.output.weight.zero_()
            self.attention.init_weights()
        linears.adopt(self)

    def forward(
        self, x: Tensor, ctx: Context, previous: State | None
    ) -> tuple[Tensor, State | None]:
        # The state is an argument of its own, where checkpointing and sharding can see it.
        if previous is not None:
            ctx = replace(ctx, previous=previous)
        mixed, state = self.attention(self.attention_norm(x), ctx)
        x = x + mixed
        return x + self.ffn(self.ffn_norm(x)), state if self.passes_state else None


class Transformer(nn.Module):
    """A language model around any variant.

    Args:
        architecture: Its shape. Open settings are resolved for 2,048 bytes of context.
        seed: Decides the initial weights.
        kernel: `auto`, a back end's name, or a list of them in order of preference.
        place: Called on each block once it is built, so that a model too large for one device can
            be sharded as it grows.

    Attributes:
        routed: Whether the architecture's routing is in force. Hybrid training turns it off.
        routed_kernel: The kernel for routed layers, if not `kernel`.
        recompute: Keep only the blocks' inputs for the backward pass.
        ranks: How many processes share the model, after `tensor_parallel`.
        tokenizer: The tokenizer, in a model that was loaded with one.
    """

    def __init__(
        self,
        architecture: Architecture,
        seed: int = 0,
        kernel: Kernel = "auto",
        place: Callable[[Block], object] = lambda block: None,
    ) -> None:
        super().__init__()
        self.architecture = shape = architecture.resolved()
        self.kernel = kernel
        self.routed_kernel: Kernel | None = None
        self.routed = shape.routing is not None
        self.recompute = False
        self.compiled = False
        self.ranks = 1
        self.tokenizer: Any = None
        self.rope = Rope(shape.rope_base, shape.rope_scaling)
        self.vocab_size = shape.site(0).vocab_size

        with seeded(seed, "embedding"):
            self.embedding = nn.Embedding(self.vocab_size, shape.d_model)
            initialise(self.embedding)
            self.head = None if shape.tie_embeddings else linear(shape.d_model, self.vocab_size)
            if self.head is not None:
                initialise(self.head)
        blocks: list[Block] = []
        for layer in range(shape.n_layers):
            blocks.append(Block(shape, layer, seed))
            place(blocks[-1])
        for block, after in pairwise(blocks):
            block.passes_state = after.attention.reads_previous
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = RMSNorm(shape.d_model, eps=shape.norm_eps)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        targets: Tensor | None = None,
        observe: Callable[..., Tensor] | None = None,
    ) -> Any:
        """The `[batch, time, vocab]` logits of `[batch, time]` tokens.

        Args:
            tokens: Ids.
            positions: For packed rows, each token's position in its document.
            targets: The next ids, or -100 to ignore. With these, the result is the summed loss and
                each token's loss, and the logits never exist all at once.
            observe: Called instead of `zoo.kernels.attention`, with the layer's index first.
        """
        contexts = self.contexts(tokens, positions)
        if observe is not None:
            contexts = [replace(c, attention=partial(observe, n)) for n, c in enumerate(contexts)]
        hidden = self.hidden(tokens, contexts)
        if targets is None:
            return self.logits(hidden)
        return head_loss(hidden, self.head_weight, targets, self.compiled)

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 32, **sampling: Any
    ) -> list[list[int]]:
        """The new ids after each prompt's ids. `Sampling` describes the options."""
        steps = list(self.stream(prompts, max_new_tokens, **sampling))
        return [
            [t for step in steps if (t := step[row]) is not None] for row in range(len(prompts))
        ]

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 32, **sampling: Any
    ) -> Iterator[list[int | None]]:
        """Like `generate`, step by step: each row's next id, or None once the row has stopped."""
        return generation.stream(self, prompts, max_new_tokens, generation.Sampling(**sampling))

    @torch.no_grad()
    def extend(self, tokens: Tensor, cache: Cache, last_only: bool = False) -> Tensor:
        """The logits of `[batch, time]` tokens that follow those in the cache, and join them."""
        cache.advance(tokens.size(1))
        hidden = self.hidden(tokens, cache.contexts(self, tokens, None))
        return self.logits(hidden[:, -1:] if last_only else hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return linears.linear(hidden, self.head_weight)

    def hidden(self, tokens: Tensor, contexts: list[Context]) -> Tensor:
        x, state = self.embedding(tokens), None
        # Compiling for each shape of inference would take longer than the inference does.
        eager = self.compiled and not torch.is_grad_enabled()
        with torch.compiler.set_stance("force_eager") if eager else nullcontext():
            for block, ctx in zip(self.blocks, contexts, strict=True):
                if self.recompute and torch.is_grad_enabled():
                    x, state = checkpoint(block, x, ctx, state, use_reentrant=False)
                else:
                    x, state = block(x, ctx, state)
        return self.norm(x)

    def contexts(self, tokens: Tensor, positions: Tensor | None = None) -> list[Context]:
        """Each layer's context."""
        packed = positions is not None
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        widths = {block.attention.rope_dim for block in self.blocks}
        angles = {width: self.rope.angles(positions, width) for width in widths if width % 2 == 0}
        full = Context(tokens, positions, packed, None, self.kernel, None, self.rope, angles)
        if not self.routed:
            return [full] * len(self.blocks)
        rules = map(self.architecture.routing_in, range(len(self.blocks)))
        kernel = self.routed_kernel or self.kernel
        return [replace(full, routing=rule, kernel=kernel) if rule else full for rule in rules]

    def compile_blocks(self) -> None:
        """Compile one block's graph for all blocks, in place, so that weights keep their names."""
        for block in self.blocks:
            block.compile(dynamic=False)
        self.compiled = True
