"""What each layer caches and asks of the kernels, found by running it without attending."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zoo.attention import State
from zoo.attention.registry import package
from zoo.errors import ZooError
from zoo.kernels import Call, Routing
from zoo.kernels.front import describe

if TYPE_CHECKING:
    from zoo.model.transformer import Transformer


@dataclass(frozen=True)
class LayerFacts:
    """One layer's findings.

    Attributes:
        state: Its state for one row. A tensor that it reuses is the very one that it came from.
        own: The names in `state` that nothing earlier holds, and so must be cached.
        calls: Its calls of `ctx.attend`. A layer that does its own scoring has none.
    """

    state: State
    own: list[str]
    calls: list[Call]

    @property
    def numbers_per_token(self) -> int:
        return sum(self.state[name][0, 0].numel() for name in self.own)


@torch.no_grad()
def survey(model: "Transformer", length: int = 1) -> list[LayerFacts]:
    weight, name = model.embedding.weight, model.architecture.attention
    tokens = weight.new_zeros(1, length, dtype=torch.long)
    x, calls = weight.new_zeros(1, length, weight.size(1)), []

    def observe(
        q: Tensor, k: Tensor, v: Tensor, *, routing: Routing | None, **given: Any
    ) -> Tensor:
        k_shared = None if given["k_shared"] is None else given["k_shared"].to(q.dtype)
        calls.append(describe(q, k.to(q.dtype), v.to(q.dtype), k_shared, None, routing))
        return v.new_zeros(*q.shape[:3], v.size(3))

    layers: list[LayerFacts] = []
    for block, ctx in zip(model.blocks, model.contexts(tokens), strict=True):
        previous = layers[-1].state if layers and block.attention.reads_previous else None
        _, state = block.attention.forward(x, replace(ctx, attention=observe, previous=previous))
        if not isinstance(state, dict) or any(
            not isinstance(t, Tensor) or t.shape[:2] != x.shape[:2] for t in state.values()
        ):
            raise ZooError(
                f"attention '{name}' (from the package {package(name)}) breaks the contract: "
                "the state must be a dict of [batch, time, ...] tensors."
            )
        held = {id(tensor) for tensor in (previous or {}).values()}
        first_names = {id(t): key for key, t in reversed(state.items()) if id(t) not in held}
        layers.append(LayerFacts(state, list(first_names.values()), calls.copy()))
        calls.clear()
    return layers


def honours_masks(model: "Transformer") -> bool:
    """Whether routing, document masks and padding reach every layer's scores."""
    return model.blocks[0].attention.honours_masks or all(layer.calls for layer in survey(model))


def require_masks(model: "Transformer", setting: str) -> None:
    if not honours_masks(model):
        raise ZooError(
            f"{setting} would have no effect: {model.architecture.attention} does its own scoring. "
            "Its `mix` must obey `ctx.mask`, and its class must set `honours_masks = True`."
        )
