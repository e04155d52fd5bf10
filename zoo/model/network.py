"""The network: pre-norm blocks of some attention and a SwiGLU feed-forward layer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo.attention import Context, RMSNorm, Rope, State, linear
from zoo.attention.rope import Angles
from zoo.attention.strategy import Strategy
from zoo.errors import ZooError
from zoo.kernels import Kernel
from zoo.model import linears
from zoo.model.architecture import Architecture
from zoo.model.initialisation import initialise, seeded
from zoo.model.loss import Lesson, head_loss


class Loss(NamedTuple):
    total: Tensor  # what training minimises: summed over the targets, auxiliary losses included
    each: Tensor  # [batch, time]: the language model's loss alone
    auxiliary: dict[str, Tensor]  # by name, as means over the tokens. The layers' are summed


class FeedForward(nn.Module):
    def __init__(self, d_model: int, width: int) -> None:
        super().__init__()
        self.gate = linear(d_model, width)
        self.up = linear(d_model, width)
        self.output = linear(width, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, architecture: Architecture, index: int, seed: int) -> None:
        super().__init__()
        d_model, layer = architecture.d_model, architecture.layer(index)
        self.passes_state = False  # until a later layer asks for it
        self.attention_norm = RMSNorm(d_model, eps=architecture.norm_eps)
        self.ffn_norm = RMSNorm(d_model, eps=architecture.norm_eps)
        with seeded(seed, f"feed-forward {index}"):
            self.ffn = FeedForward(d_model, int(architecture.ffn_dim))
            initialise(self.ffn)
        with seeded(seed, f"attention {index}"), torch.no_grad():
            self.attention = layer.build_attention()
            initialise(self.attention)
            if architecture.zero_init:
                self.attention.output.weight.zero_()
                self.ffn.output.weight.zero_()
            self.attention.init_weights()
        with seeded(seed, f"router {index}"), torch.no_grad():
            self.router = layer.build_router(self.attention)
            if self.router is not None:
                initialise(self.router)
                self.router.init_weights()
        with seeded(seed, f"convolutions {index}"):
            self.attention_conv = layer.build_conv("model.conv, before attention")
            self.ffn_conv = layer.build_conv("model.conv, before the feed-forward layer")
        linears.adopt(self)

    def forward(
        self, x: Tensor, ctx: Context, previous: State | None, earlier: tuple[State, ...]
    ) -> tuple[Tensor, State | None, dict[str, Tensor] | None]:
        # States and losses are arguments and results, where checkpointing and sharding see them.
        losses: dict[str, Tensor] | None = None if ctx.losses is None else {}
        ctx = replace(ctx, previous=previous, earlier=earlier, losses=losses)
        mixed, state = self.attend(x, ctx)
        return self.feed_forward(x + mixed, ctx), state if self.passes_state else None, losses

    def attend(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        """What attention adds to the residual stream, and its state."""
        z = self.attention_norm(x)
        if self.attention_conv is not None:
            z = z + self.attention_conv(z, ctx)
        return self.attention(z, ctx)

    def feed_forward(self, x: Tensor, ctx: Context) -> Tensor:
        z = self.ffn_norm(x)
        if self.ffn_conv is not None:
            z = z + self.ffn_conv(z, ctx)
        return x + self.ffn(z)


class Network(nn.Module):
    """A language model around any variants. `Transformer` adds generation.

    Args:
        architecture: Its design. Open settings are resolved for 2,048 bytes of context.
        seed: Decides the initial weights.
        kernel: `auto`, a back end's name, or a list of them in order of preference.
        place: Called on each block once it is built, so that a model too large for one device can
            be sharded as it grows.

    Attributes:
        layers: Each layer's specification.
        routed: Whether the architecture's routing is in force. Hybrid training turns it off.
        progress: The share of training that is done, for the routers' warm-up.
        kernels: By `Architecture.kind`, the back ends of layers that do not use `kernel`.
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
        self.architecture = architecture = architecture.resolved()
        self.layers = architecture.all_layers()
        self.kernel = kernel
        self.kernels: dict[str, str] = {}
        self.routed = architecture.routed
        self.progress = 1.0
        self.recompute = False
        self.compiled = False
        self.ranks = 1
        self.tokenizer: Any = None
        self.vocab_size, d_model = self.layers[0].site.vocab_size, architecture.d_model
        self._kinds = {
            routed: [architecture.kind(index, routed) for index in range(len(self.layers))]
            for routed in (False, True)
        }

        with seeded(seed, "embedding"):
            self.embedding = nn.Embedding(self.vocab_size, d_model)
            initialise(self.embedding)
            self.head = None if architecture.tie_embeddings else linear(d_model, self.vocab_size)
            if self.head is not None:
                initialise(self.head)
        blocks: list[Block] = []
        self._last_reader: dict[int, int] = {}  # for each state, the last layer that reads it
        for index in range(architecture.n_layers):
            blocks.append(Block(architecture, index, seed))
            for source in sources(blocks[-1], index):
                blocks[source].passes_state, self._last_reader[source] = True, index
            place(blocks[-1])
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = RMSNorm(d_model, eps=architecture.norm_eps)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        targets: Tensor | None = None,
        strategies: Sequence[Strategy] | None = None,
        lesson: Lesson | None = None,
    ) -> Any:
        """The `[batch, time, vocab]` logits of `[batch, time]` tokens.

        Args:
            tokens: Ids.
            positions: For packed rows, each token's position in its document.
            targets: The next ids, or -100 to ignore. With these, the result is a `Loss`, and the
                logits never exist all at once.
            strategies: One for each layer, to observe it.
            lesson: A teacher's logits for the same tokens, to distil from.
        """
        learning = targets is not None and torch.is_grad_enabled()
        contexts = self.contexts(tokens, positions, strategies, losses={} if learning else None)
        hidden, auxiliary = self.hidden(tokens, contexts)
        if targets is None:
            return self.logits(hidden)
        total, each, divergence = head_loss(
            hidden, self.head_weight, targets, self.compiled, lesson
        )
        if auxiliary:
            total = total + sum(auxiliary.values()) * (targets >= 0).sum()
        if divergence is not None:
            auxiliary["teacher_kl"] = divergence / (targets >= 0).sum()
        return Loss(total, each, {name: loss.detach() for name, loss in auxiliary.items()})

    @torch.no_grad()
    def lesson(self, tokens: Tensor, positions: Tensor | None, share: float = 1.0) -> Lesson:
        """This model's logits as a teacher's, for distillation."""
        hidden, _ = self.hidden(tokens, self.contexts(tokens, positions))
        return Lesson(hidden, self.head_weight, share)

    def logits(self, hidden: Tensor) -> Tensor:
        return linears.linear(hidden, self.head_weight)

    def hidden(self, tokens: Tensor, contexts: list[Context]) -> tuple[Tensor, dict[str, Tensor]]:
        """The normed output of the last block, and the layers' auxiliary losses."""
        x = self.embedding(tokens)
        states: dict[int, State] = {}
        auxiliary: dict[str, Tensor] = {}
        # Compiling for each shape of inference would take longer than the inference does.
        eager = self.compiled and not torch.is_grad_enabled()
        with torch.compiler.set_stance("force_eager") if eager else nullcontext():
            for index, (block, ctx) in enumerate(zip(self.blocks, contexts, strict=True)):
                inputs = x, ctx, *read_by(block, index, states)
                if self.recompute and torch.is_grad_enabled():
                    x, states[index], losses = checkpoint(block, *inputs, use_reentrant=False)
                else:
                    x, states[index], losses = block(*inputs)
                states = {n: s for n, s in states.items() if self._last_reader.get(n, 0) > index}
                for name, loss in (losses or {}).items():
                    auxiliary[name] = auxiliary.get(name, 0) + loss
        return self.norm(x), auxiliary

    def contexts(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        strategies: Sequence[Strategy] | None = None,
        **shared: Any,
    ) -> list[Context]:
        """Each layer's context. Further keywords set that field in all of them."""
        shared = {"packed": positions is not None} | shared
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        angles: dict[Rope, dict[int, Angles]] = {layer.rotary: {} for layer in self.layers}
        contexts = []
        for index, (layer, block) in enumerate(zip(self.layers, self.blocks, strict=True)):
            known, width = angles[layer.rotary], block.attention.rope_dim
            if layer.site.rope and width % 2 == 0 and width not in known:
                known[width] = layer.rotary.angles(positions, width)
            own: dict[str, Any] = {
                "kernel": self.kernels.get(self._kinds[self.routed][index], self.kernel),
                "rotary": layer.rotary,
                "angles": known,
                "strategy": Strategy() if strategies is None else strategies[index],
            }
            if self.routed and layer.routing is not None:
                warming_up = self.training and self.progress < (layer.routing.warmup or 0)
                own |= {"routing": layer.blocks, "router": block.router, "warming_up": warming_up}
            contexts.append(Context(tokens, positions, **own | shared))
        return contexts

    def compile_blocks(self) -> None:
        """One graph for all blocks of a design, in place, so that weights keep their names."""
        for block in self.blocks:
            block.compile(dynamic=False)
        self.compiled = True


def sources(block: Block, index: int) -> list[int]:
    """The earlier layers whose states a block reads."""
    attention = block.attention
    if any(not 0 <= source < index for source in attention.reads_layers):
        raise ZooError(
            f"{type(attention).__name__} in layer {index} has reads_layers "
            f"{attention.reads_layers}, but a layer can read only those before it, counted from 0."
        )
    previous = [index - 1] if attention.reads_previous and index else []
    return [*attention.reads_layers, *previous]


def read_by(block: Block, index: int, states: Any) -> tuple[Any, tuple[Any, ...]]:
    """A block's `previous` and `earlier`, out of the states by layer."""
    attention = block.attention
    previous = states[index - 1] if attention.reads_previous and index else None
    return previous, tuple(states[source] for source in attention.reads_layers)


def with_states(ctx: Context, block: Block, index: int, states: Any) -> Context:
    """The context that `Block.forward` would make, for calling a part of the block directly."""
    previous, earlier = read_by(block, index, states)
    return replace(ctx, previous=previous, earlier=earlier)
