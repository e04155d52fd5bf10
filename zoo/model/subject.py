"""A model under test: small around its attention, with random weights, on the user's device."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from zoo.attention import Context, State, registry
from zoo.model.architecture import Architecture
from zoo.model.decoding.cache import Cache
from zoo.model.initialisation import seeded
from zoo.model.layer import Layer
from zoo.model.network import Block, Network, read_by
from zoo.model.survey import survey

SHORT = 75  # tokens: no usual block size has all the cuts that the checks make on its edges


class Failed(Exception):
    pass


class Declined(Exception):
    """The design does without an optional ability, and the zoo will refuse to use it so."""


@dataclass(frozen=True)
class Subject:
    """What a check is given.

    Attributes:
        architecture: Resolved.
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
        """A model whose window and blocks bite within few tokens, and then the model as it is."""
        yield self.model(self.shrunk()), SHORT
        if self.length > SHORT:
            yield self.model(), self.length

    def shrunk(self) -> Architecture:
        """Another's router may need the sizes that it was given."""

        def changes(layer: Layer) -> dict:
            if (blocks := layer.blocks) and registry.built_in(layer.plugins[-1]):
                return {
                    "routing": {
                        "block_size": min(blocks.block_size, 4),
                        "top_k": min(blocks.top_k, 3),
                    }
                }
            return {"window": min(layer.site.window, 5)} if layer.site.window else {}

        return self.architecture.varied(changes)

    def model(self, architecture: Architecture | None = None) -> Network:
        """One whose every weight matters. A fresh one's attention puts out zeros."""
        with torch.device("cpu"):
            model = Network(architecture or self.architecture, kernel="torch")
        with torch.no_grad():
            for weight in model.parameters():
                if weight.dim() < 2:
                    weight.add_(torch.randn_like(weight), alpha=0.2)
                else:
                    weight.normal_(std=weight.size(-1) ** -0.5)
        return model.to(self.device, torch.float32).eval()

    def tokens(self, rows: int, length: int) -> Tensor:
        vocab_size = self.architecture.layer(0).site.vocab_size
        return torch.randint(vocab_size, (rows, length), device="cpu").to(self.device)

    def inputs(self, rows: int, length: int) -> Tensor:
        """For one layer."""
        return torch.randn(rows, length, self.architecture.d_model, device="cpu").to(self.device)

    @contextmanager
    def conditions(self, name: str) -> Iterator[None]:
        """The same draws and true float32, whatever the caller has set, which is then restored."""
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
            raise Failed(f"{what} differ by {error:.2g}" + (hint and f". {hint}"))
        return f"{what} agree"

    def same_logits(
        self,
        got: Tensor,
        model: Network,
        given: tuple[Tensor, ...],
        parts: dict[str, Tensor],
        hint: str,
    ) -> None:
        """Compare with `model(*given)`, in each named part of the tokens.

        A router meets near ties in them, so it is judged by the median token. Long sums round, so
        the logits may differ as much as they do when the inputs are rounded otherwise.
        """
        want, long = model(*given), given[0].size(1) > SHORT

        @cache
        def jittered() -> Tensor:
            other = copy.deepcopy(model)
            other.embedding.weight.mul_(1 + 1e-6 * torch.randn_like(model.embedding.weight))
            return other(*given)

        def distance(logits: Tensor, where: Tensor) -> float:
            errors = (logits - want).abs().amax(dim=-1)[:, where]
            return (errors.median() if long and self.chooses else errors.max()).item()

        for what, where in parts.items():
            error = distance(got, where)
            if error <= self._allowed(want) or (long and error <= 4 * distance(jittered(), where)):
                continue
            among = f" within {len(where):,} tokens" if long else ""
            raise Failed(f"{what} differ by {error:.2g}{among}. {hint}")

    def _allowed(self, want: Tensor) -> float:
        return (0.05 if self.autocast else 1e-4) * max(want.abs().max().item(), 0.01)


def miniature(architecture: Architecture, layers: int) -> Architecture:
    """The same attention, in these few layers or one whole pattern, with little around it."""
    layers = min(architecture.n_layers, max(layers, len(architecture.layers or [])))
    routing = architecture.routing and replace(architecture.routing, full_layers=[])
    return replace(architecture, n_layers=layers, ffn_dim=8, vocab_size=64, routing=routing)


def in_pieces(
    model: Network, tokens: Tensor, sizes: list[int], padding: Sequence[int] | None = None
) -> Tensor:
    """The logits, through a cache."""
    cache = Cache(model, len(tokens), tokens.size(1), padding)
    return torch.cat([cache.extend(model, piece) for piece in tokens.split(sizes, dim=1)], dim=1)


def by_layer(model: Network, tokens: Tensor, x: Tensor) -> Iterator[tuple[Block, Context, Tensor]]:
    """Each block, its context with the earlier states, and its attention's output, all for `x`."""
    states: list[State] = []
    for index, (block, ctx) in enumerate(zip(model.blocks, model.contexts(tokens), strict=True)):
        previous, earlier = read_by(block, index, states)
        ctx = replace(ctx, previous=previous, earlier=earlier)
        out, state = block.attention(x, ctx)
        states.append(state)
        yield block, ctx, out
