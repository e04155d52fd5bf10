"""The module's keywords, and the architecture that they give on some data."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Literal

from jsonargparse import get_loader

from zoo import interop
from zoo.attention import registry
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError, require_known
from zoo.kernels.selection import candidates
from zoo.model import Architecture, RoutingPolicy
from zoo.model.optimizers import Optimization

ARCHITECTURE = [field.name for field in fields(Architecture)]


@dataclass(frozen=True)
class ModelSettings(Architecture):
    """The model, and how it is run.

    Args:
        init_from: Start from the weights of anything that `zoo.load` reads, with its architecture
            and tokenizer as the defaults.
        kernel: `auto`, a back end's name, or a list of them in order of preference.
        compile: Use torch.compile. `auto` does so when the run is long enough to repay it.
        recompute: Activation checkpointing: less memory for about a third more time.
        trainable: Train only the weights whose names match one of these patterns, such as
            `*.router.*`, and freeze the rest.
        teacher: Learn the next-token distributions of anything that `zoo.load` reads, with its
            tokenizer as the default.
        teacher_weight: The share of KL(teacher ‖ model) in the loss. The rest is cross-entropy.
    """

    routing: RoutingPolicy | Literal["auto"] | None = "auto"  # type: ignore[assignment]
    init_from: str | None = None
    kernel: str | list[str] = "auto"
    compile: bool | Literal["auto"] = "auto"
    recompute: bool = False
    trainable: list[str] | None = None
    teacher: str | None = None
    teacher_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        candidates(self.kernel)
        if not 0 <= self.teacher_weight <= 1:
            raise ZooError(
                f"model.teacher_weight is a share from 0 to 1, not {self.teacher_weight}."
            )
        if self.teacher_weight != 1 and not self.teacher:
            raise ZooError("model.teacher_weight has no effect without model.teacher.")

    def architecture(self) -> Architecture:
        return Architecture(**{name: getattr(self, name) for name in ARCHITECTURE})


@contextmanager
def refusing_wrong_types(section: str, given: object) -> Iterator[None]:
    """No parser has checked what comes from Python."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        raise ZooError(f"{section}: a value in {given} has the wrong type: {error}.") from error


def optimization_of(given: Mapping[str, Any]) -> Optimization:
    if not isinstance(given, Mapping):
        raise ZooError(f"optimizer takes a dict, such as {{'name': 'muon'}}, not {given!r}.")
    require_known("optimizer", Optimization, given)
    with refusing_wrong_types("optimizer", given):
        return Optimization(**given)


def from_lightning_cli(parsed: dict[str, Any]) -> dict[str, Any]:
    """What the user gave. LightningCLI adds every default, and leaves options as text."""
    defaults = ModelSettings().to_dict() | {"routing": "auto"}
    options = registry.options(registry.variant(parsed.get("attention", defaults["attention"])))
    for key, value in parsed.get("attention_args", {}).items():
        if isinstance(value, str) and getattr(options.get(key), "annotation", None) is not str:
            parsed["attention_args"][key] = get_loader("yaml")(value)
    return {key: value for key, value in parsed.items() if value != defaults.get(key, ...)}


def with_stored_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords with `init_from`'s settings for those that are left out."""
    require_known("model", ModelSettings, given)
    given |= {key: os.fspath(given[key]) for key in ("init_from", "teacher") if given.get(key)}
    if not given.get("init_from"):
        return given
    changes = {key: value for key, value in given.items() if key in ARCHITECTURE}
    if len(changes) < len(ARCHITECTURE):
        given |= interop.read(given["init_from"]).as_it_ended.overridden(changes).to_dict()
    return given


def resolved_for_data(
    architecture: Architecture, seq_len: int, tokenizer: Tokenizer
) -> Architecture:
    require_room_for_tokens(architecture, tokenizer)
    return architecture.resolved(seq_len, tokenizer.vocab_size)


def require_room_for_tokens(architecture: Architecture, tokenizer: Tokenizer) -> None:
    if (rows := architecture.vocab_size) is not None and rows < tokenizer.vocab_size:
        raise ZooError(
            f"model.vocab_size is {rows}, but the tokenizer has {tokenizer.vocab_size} tokens."
        )


def require_sparse(architecture: Architecture, seq_len: int) -> None:
    """Routing that keeps every block would be full attention under another name."""
    routings = [layer.blocks for layer in architecture.all_layers() if layer.blocks]
    if architecture.routed and not routings:
        raise ZooError("model.routing.full_layers leaves no layer routed.")
    for routing in routings:
        if routing.top_k >= (blocks := math.ceil(seq_len / routing.block_size)):
            raise ZooError(
                f"model.routing keeps every block: top_k is {routing.top_k}, and data.seq_len "
                f"{seq_len} has {blocks} of block_size {routing.block_size}. Lower either."
            )
