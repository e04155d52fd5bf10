"""Which checks a design must pass before it trains, decodes or is split. Most run on a copy."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import median

import torch

from zoo.errors import ZooError, brief
from zoo.model.architecture import Architecture, count_parameters
from zoo.model.checking import checks
from zoo.model.checking.subject import SHORT, Declined, Failed, Subject, widest
from zoo.model.initialisation import seeded
from zoo.model.network import Network
from zoo.model.surveying import abilities
from zoo.model.surveying.survey import survey
from zoo.model.weights import is_sharded

LONGEST = 4096  # tokens in these checks, or twice what a window or routing reads if that is more
_FLOAT32_ROUNDING, _HALF_ROUNDING = 5e-4, 0.3  # in one token's loss, generously
_CUTS = 0.19, 0.36, 0.53, 0.79, 0.92  # shares of a sequence that fall on no usual block's edge
_CACHE_FAULT = "gives other logits from its cache than in training"
_passed: dict[tuple[object, ...], int] = {}  # the greatest length at which each check has passed


def require_for_scores(
    architecture: Architecture,
    device: torch.device,
    length: int,
    dtype: torch.dtype,
    *,
    cast: bool,
    masked: bool,
) -> None:
    """Before training or scoring: a false loss would become a false verdict."""
    small = _SmallCopy(architecture, device, length, dtype)
    small.require(_options, "", masked)
    small.require(checks.causality, "reads the future, so its loss would mean nothing")
    if masked:
        small.require(checks.documents, "reads across masked documents")
    if small.is_plugin:
        small.require(checks.batch_rows, "lets the rows of a batch read each other")
        if architecture.routed:
            small.require(checks.routing, "reads more than its routing allows")
        if any(layer.site.window for layer in architecture.all_layers()):
            small.require(checks.window, "reads more than its window")
        small.require_precision(cast)


def require_causal_as_trained(model: Network, length: int, dtype: torch.dtype) -> None:
    """Try the model itself, since a leak may open only in training, as a ramped one does."""
    if model.architecture.is_built_in:
        return
    length, name = min(length, SHORT), _named(model.architecture)
    change, in_half = _effect_of_the_future(model, length), dtype.itemsize < 4
    has_float32 = all(w.dtype == torch.float32 and not is_sharded(w) for w in model.parameters())
    if in_half and has_float32 and 0 < change <= _HALF_ROUNDING:
        # Float32 settles it, unless the plugin or its kernel needs half precision.
        with suppress(Exception), torch.autocast(model.device.type, enabled=False):
            change, in_half = _effect_of_the_future(model, length), False
    effect = f"with its trained weights, later tokens change an earlier loss by {change:.2g}"
    if change > (_HALF_ROUNDING if in_half else _FLOAT32_ROUNDING):
        raise ZooError(f"{name} reads the future, so its loss would mean nothing: {effect}.")
    if change > _FLOAT32_ROUNDING:
        logging.getLogger("zoo").warning(
            f"{name} may read the future: {effect}. Score it in float32 to rule out rounding."
        )


def _effect_of_the_future(model: Network, length: int) -> float:
    """On an earlier token's loss. It is a median over cuts, as rounding can tip a router's tie."""
    draws = torch.Generator().manual_seed(0)  # the same on every rank
    ids, others = torch.randint(model.vocab_size, (2, 1, length + 1), generator=draws, device="cpu")

    def losses(cut: int) -> torch.Tensor:
        tokens = torch.cat([ids[:, :cut], others[:, cut:]], dim=1)[:, :length]
        with seeded(0, "dropout", model.device), torch.inference_mode(False), torch.no_grad():
            return model(tokens.to(model.device), None, ids[:, 1:].to(model.device)).each

    before, cuts = losses(length), [max(1, int(share * length)) for share in _CUTS]
    return median((losses(cut) - before)[:, :cut].abs().max().item() for cut in cuts)


def require_for_any_micro_batch(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> None:
    """Before the zoo picks a micro-batch to fit the memory, which must not change the loss."""
    if (small := _SmallCopy(architecture, device, SHORT, dtype)).is_plugin:
        fault = "has a loss that depends on the micro-batch"
        advice = "Set data.micro_batch_size, to the same in all runs that you compare."
        small.require(checks.losses_by_row, fault, advice=advice)


def require_for_decoding(
    architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
) -> None:
    """Before generating. Only plugins are checked, so that built-in designs start at once."""
    if (small := _SmallCopy(architecture, device, length, dtype)).is_plugin:
        small.require(_options, "", False)
        small.require(checks.decoding, _CACHE_FAULT)
        small.require_precision(cast=True)


def decoding_fault(
    architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
) -> str | None:
    """Why a design that may still train cannot decode."""
    if (small := _SmallCopy(architecture, device, length, dtype)).is_plugin:
        try:
            small.require(checks.decoding, _CACHE_FAULT)
        except ZooError as error:
            return str(error)
        except Exception as error:  # the plugin's own, such as for a state that is longer than q
            return f"{small.names} cannot decode: {brief(error)}."
    return None


def require_for_shards(architecture: Architecture, device: torch.device, ranks: int) -> None:
    """Before tensor parallelism."""
    if (small := _SmallCopy(architecture, device, SHORT, torch.float32)).is_plugin:
        small.require(checks.shards, "has a `shard` that changes its result", (ranks,))


def slow_paths(
    architecture: Architecture, device: torch.device, dtype: torch.dtype = torch.float32
) -> list[str]:
    """A sentence for each fast path that a plugin loses."""
    if not (small := _SmallCopy(architecture, device, SHORT, dtype)).is_plugin:
        return []
    with small.subject.conditions("slow paths"):
        return abilities.slow_paths(small.subject.model())


def _options(subject: Subject, masked: bool) -> None:
    model = subject.model()
    abilities.require_options_in_effect(model, survey(model))
    if masked:
        abilities.require_masks(model, "data.mask_documents")
    routing = subject.architecture.routing
    routers = [block.router for block in model.blocks if block.router is not None]
    if routing and routing.full_after and any(sum(count_parameters(r)) for r in routers):
        raise ZooError("routing.full_after would leave the router's weights without gradients.")


class _SmallCopy:
    """A small copy of a design, on which each check runs at most once in a process."""

    def __init__(
        self, architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
    ) -> None:
        self.architecture, self.device, self.dtype = architecture, device, dtype
        self.identity, self.names = architecture.identity, _named(architecture)
        self.is_plugin = not architecture.is_built_in
        self.length = SHORT
        if self.is_plugin:
            self.length = max(SHORT, min(length, max(LONGEST, 2 * widest(architecture))))

    def require_precision(self, cast: bool) -> None:
        if self.dtype.itemsize < 4:
            self.require(checks.half_precision, "needs float32", self.dtype, cast)

    def require(
        self,
        check: Callable[..., object],
        fault: str,
        *options: object,
        advice: str = "`zoo check` tells more.",
    ) -> None:
        if _passed.get(key := (self.identity, self.device, check, options), 0) >= self.length:
            return
        try:
            with self.subject.conditions(check.__name__):
                check(self.subject, *options)
        except Declined:  # what it declines is refused where it is asked for
            pass
        except Failed as reason:
            raise ZooError(f"{self.names} {fault}: {str(reason).rstrip('.')}. {advice}") from None
        _passed[key] = self.length

    @cached_property
    def subject(self) -> Subject:
        """Narrow and in float32, if a plugin allows. A plugin keeps all its layers."""
        full = self.architecture
        real = replace(full.shallow(full.n_layers if self.is_plugin else 4), ffn_dim=8)
        narrow = replace(
            real, d_model=min(full.d_model, 64), vocab_size=min(full.vocab_size or 256, 256)
        )
        options = (
            Subject(architecture, self.device, self.length, autocast)
            for autocast in ([None, self.dtype] if self.dtype.itemsize < 4 else [None])
            for architecture in (narrow, real)
        )
        running = (subject for subject in options if subject.runs(subject.architecture))
        return next(running, Subject(real, self.device, self.length))


def _named(architecture: Architecture) -> str:
    routers = {layer.routing.router for layer in architecture.all_layers() if layer.routing}
    with_routers = (f"with the router {name}" for name in sorted(routers - {"moba"}))
    return " ".join([" + ".join(architecture.variants), *with_routers])
