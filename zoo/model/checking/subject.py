"""A model under test: small around its attention, with random weights, on the user's device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from zoo.attention import Context, State
from zoo.model.architecture import Architecture
from zoo.model.decoding.cache import Cache
from zoo.model.initialisation import seeded
from zoo.model.layer import Layer
from zoo.model.network import Block, Network, with_states
from zoo.model.surveying.survey import survey

SHORT = 75  # tokens in the quick checks, whose cuts then fall inside blocks of any usual size
KERNELS = "torch", "reference"  # in order of preference


class Failed(Exception):
    """The design breaks the rule that a check tests."""


class Declined(Exception):
    """The design does without an optional ability, and the zoo will refuse to use it so."""


@dataclass(frozen=True)
class Subject:
    """What a check is given.

    Attributes:
        architecture: The model's, already resolved.
        device: Where it runs.
        length: The most tokens to try, besides `SHORT`.
        autocast: For a design that cannot run in float32. It is then held to fewer digits.
    """

    architecture: Architecture
    device: torch.device
    length: int
    autocast: torch.dtype | None = None

    @cached_property
    def chooses(self) -> bool:
        """Whether rounding can change which keys a query reads."""
        return self.architecture.routed or any(facts.chooses for facts in survey(self.model()))

    def cases(self) -> Iterator[tuple[Network, int]]:
        """Models to check, each with a length: the `shrunk` one, and then the model as it is."""
        yield self.model(self.shrunk), SHORT
        if self.length > SHORT:
            yield self.model(), self.length

    @cached_property
    def shrunk(self) -> Architecture:
        """With windows and blocks small enough to matter in `SHORT` tokens, if plugins allow."""

        def changes(size: int, layer: Layer) -> dict:
            if (blocks := layer.blocks) is not None:
                sizes = {"block_size": min(blocks.block_size, size), "top_k": min(blocks.top_k, 3)}
                return {"routing": sizes}
            return {"window": min(layer.site.window, size + 1)} if layer.site.window else {}

        smaller = (self.architecture.varied(partial(changes, size)) for size in (4, 16))
        return next(filter(self.runs, smaller), self.architecture)

    def runs(self, architecture: Architecture) -> bool:
        """Whether a forward pass works. A plugin may refuse the sizes or dtype of a check."""
        if architecture.is_built_in:
            return True
        try:
            with self.conditions("trial"):
                self.model(architecture)(self.tokens(1, 8))
        except Exception:  # any other fault recurs in the check
            return False
        return True

    def model(self, architecture: Architecture | None = None) -> Network:
        """A model with random weights throughout, since a fresh one's attention gives zeros."""
        with torch.device("cpu"):
            model = Network(architecture or self.architecture, kernel=KERNELS)
        with torch.no_grad():
            for weight in model.parameters():
                if weight.dim() < 2:
                    weight.add_(torch.randn_like(weight), alpha=0.2)
                else:
                    weight.normal_(std=weight.size(-1) ** -0.5)
        return model.to(self.device, torch.float32).eval()

    def tokens(self, rows: int, length: int) -> Tensor:
        vocab_size = self.architecture.layer(0).site.vocab_size
        # Few repeats, since a router without positions would find them tied.
        order = torch.rand(rows, max(vocab_size, length), device="cpu").argsort(dim=1)
        return (order[:, :length] % vocab_size).to(self.device)

    def inputs(self, rows: int, length: int) -> Tensor:
        """Random inputs for one attention layer."""
        return torch.randn(rows, length, self.architecture.d_model, device="cpu").to(self.device)

    @contextmanager
    def conditions(self, name: str) -> Iterator[None]:
        """Run with a fixed seed and without TF32, and then restore the caller's settings."""
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            with (
                seeded(0, name, self.device),
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None),
                torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            ):
                yield
        finally:
            torch.set_float32_matmul_precision(precision)

    def same(self, got: Tensor, want: Tensor, what: str, hint: str = "") -> str:
        if not (error := (got - want).abs().max().item()) <= self._allowed(want):
            raise _mismatch(what, error, hint)
        return f"{what} agree"

    def difference(
        self, got: Tensor, want: Tensor, model: Network, again: Callable[[], Tensor]
    ) -> float:
        """How far `[rows, time, vocab]` logits are from `want`, or 0 if rounding explains that.

        Long sums round, and a router meets near ties. To see how much that does, `again` gives
        `want` once more, from inputs that are rounded otherwise.
        """
        if (error := (got - want).abs().nan_to_num(torch.inf).max().item()) <= self._allowed(want):
            return 0
        jitter, draws = 1e-5 if self.chooses else 1e-6, torch.Generator().manual_seed(0)
        with model.embedding.register_forward_hook(
            lambda _, __, x: x * (1 + jitter * torch.randn(x.shape, generator=draws).to(x))
        ):
            jittered = again()
        ours, rounding = ((x - want).abs().amax(dim=-1) for x in (got, jittered))
        size = torch.mean if self.chooses else torch.max  # a tipped choice moves a few tokens far
        return 0 if size(ours) <= 4 * size(rounding) else error

    def same_logits(
        self, got: Tensor, model: Network, run: Callable[[], Tensor], what: str, hint: str = ""
    ) -> str:
        if error := self.difference(got, run(), model, run):
            raise _mismatch(what, error, hint)
        return f"{what} agree"

    def _allowed(self, want: Tensor) -> float:
        return (0.05 if self.autocast else 1e-4) * max(want.abs().max().item(), 0.01)


def _mismatch(what: str, error: float, hint: str) -> Failed:
    message = f"{what} differ by {error:.2g}"
    return Failed(f"{message}. {hint}" if hint else message)


def widest(architecture: Architecture) -> int:
    """The most tokens that a window or routing lets a query read."""
    layers = architecture.all_layers()
    routed = (layer.blocks.block_size * layer.blocks.top_k for layer in layers if layer.blocks)
    return max(*(layer.site.window or 0 for layer in layers), *routed, 0)


def in_pieces(
    model: Network, tokens: Tensor, sizes: list[int], padding: Sequence[int] | None = None
) -> Tensor:
    """The logits, from feeding the tokens through a cache in pieces of these sizes."""
    cache = Cache(model, len(tokens), tokens.size(1), padding)
    return torch.cat([cache.extend(model, piece) for piece in tokens.split(sizes, dim=1)], dim=1)


def by_layer(model: Network, tokens: Tensor, x: Tensor) -> Iterator[tuple[Block, Context, Tensor]]:
    """Each block, its context with the earlier states, and its attention's output, all for `x`."""
    states: list[State] = []
    for index, (block, ctx) in enumerate(zip(model.blocks, model.contexts(tokens), strict=True)):
        ctx = with_states(ctx, block, index, states)
        out, state = block.attention(x, ctx)
        states.append(state)
        yield block, ctx, out
