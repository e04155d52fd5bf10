"""What a result rests on, checked on a small copy of the model before the result is made."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from zoo.attention import registry
from zoo.errors import ZooError, brief
from zoo.model import abilities, checks
from zoo.model.architecture import Architecture, count_parameters
from zoo.model.subject import SHORT, Declined, Failed, Subject, widest
from zoo.model.survey import survey

LONGEST = 4096  # tokens that a check before use goes up to, unless queries read half as many
_CACHE_FAULT = "gives other logits from its cache than in training"
_passed: dict[tuple[object, ...], int] = {}  # the most tokens at which each check has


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
    copy_of = _Copy(architecture, device, length, dtype)
    copy_of.require(_options, "", masked)
    copy_of.require(checks.causality, "reads the future, so its loss would mean nothing")
    if masked:
        copy_of.require(checks.documents, "reads across masked documents")
    if copy_of.is_plugin:
        copy_of.require(checks.batch_rows, "lets the rows of a batch read each other")
        if architecture.routed:
            copy_of.require(checks.routing, "reads more than its routing allows")
        if any(layer.site.window for layer in architecture.all_layers()):
            copy_of.require(checks.window, "reads more than its window")
        copy_of.require_precision(cast)


def require_for_any_micro_batch(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> None:
    """Before the device's memory may choose one."""
    if (copy_of := _Copy(architecture, device, SHORT, dtype)).is_plugin:
        fault = "has a loss that depends on the micro-batch"
        advice = "Set data.micro_batch_size, to the same in all runs that you compare."
        copy_of.require(checks.losses_by_row, fault, advice=advice)


def require_for_decoding(
    architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
) -> None:
    """The zoo's own designs are left to its tests, so that a first token does not wait."""
    if (copy_of := _Copy(architecture, device, length, dtype)).is_plugin:
        copy_of.require(_options, "", False)
        copy_of.require(checks.decoding, _CACHE_FAULT)
        copy_of.require_precision(cast=True)


def decoding_fault(
    architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
) -> str | None:
    """Why a design that may still train cannot decode."""
    if (copy_of := _Copy(architecture, device, length, dtype)).is_plugin:
        try:
            copy_of.require(checks.decoding, _CACHE_FAULT)
        except ZooError as error:
            return str(error)
        except Exception as error:  # the plugin's own, such as for a state that is longer than q
            return f"{copy_of.names} cannot decode: {brief(error)}."
    return None


def slow_paths(
    architecture: Architecture, device: torch.device, dtype: torch.dtype = torch.float32
) -> list[str]:
    """A sentence for each fast path that a plugin loses."""
    if not (copy_of := _Copy(architecture, device, SHORT, dtype)).is_plugin:
        return []
    with copy_of.subject.conditions("slow paths"):
        return abilities.slow_paths(copy_of.subject.model())


def _options(subject: Subject, masked: bool) -> None:
    model = subject.model()
    abilities.require_options_in_effect(model, survey(model))
    if masked:
        abilities.require_masks(model, "data.mask_documents")
    routing = subject.architecture.routing
    routers = [block.router for block in model.blocks if block.router is not None]
    if routing and routing.full_after and any(sum(count_parameters(r)) for r in routers):
        raise ZooError("routing.full_after would leave the router's weights without gradients.")


def require_for_shards(architecture: Architecture, device: torch.device, ranks: int) -> None:
    if (copy_of := _Copy(architecture, device, SHORT, torch.float32)).is_plugin:
        copy_of.require(checks.shards, "has a `shard` that changes its result", (ranks,))


class _Copy:
    """Runs each check once in a process, for one design and size."""

    def __init__(
        self, architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
    ) -> None:
        self.architecture, self.device, self.dtype = architecture, device, dtype
        self.identity, self.names = architecture.identity, _named(architecture)
        self.is_plugin = not all(map(registry.built_in, architecture.plugins))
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
        """Narrow and in float32, as far as a plugin allows. Any of its layers may be at fault."""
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
