"""What a result rests on, checked on a small copy of the model before the result is made.

Each check says what it saw, or raises `Failed` or `Declined`. `zoo check` runs these and more.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, wraps

import torch
from torch import Tensor

from zoo.attention import CannotShard, registry
from zoo.errors import ZooError, brief
from zoo.model import abilities, parallel
from zoo.model.abilities import honours_masks
from zoo.model.architecture import Architecture, count_parameters
from zoo.model.initialisation import seeded
from zoo.model.subject import SHORT, Declined, Failed, Subject, by_layer, in_pieces, miniature
from zoo.model.survey import survey

Check = Callable[[Subject], str]

LONGEST = 4096  # tokens that a check before use goes up to
_MOST_WEIGHTS = 30_000_000  # in the layers of the copy, beyond its first four
_HALF_PRECISION_ERROR = 0.08
_CACHE_FAULT = "gives other logits from its cache than in training"
_LOOKING_BACK = "To see earlier tokens, use ctx.lookback, ctx.recur or ctx.pool."
_DECODING = "`project` sees only new tokens, and the state in `mix` is longer than `q`."
_passed: set[tuple[object, ...]] = set()


def causality(subject: Subject) -> str:
    for model, length in subject.cases():
        tokens = subject.tokens(1, length)
        others = (tokens + 1 + subject.tokens(1, length) % 7) % model.vocab_size

        def logits(ids: Tensor) -> Tensor:
            with seeded(0, "dropout", subject.device):
                return model.train()(ids)[0]  # noqa: B023 (it is called at once)

        before = logits(tokens)
        for cut in (1, 14, 39, 61, 74) if length == SHORT else (length // 2 + 1, length - 3):
            after = logits(torch.cat([tokens[:, :cut], others[:, cut:]], dim=1))
            change = (after - before)[:cut].abs().amax(dim=-1)
            if change.max() > (0.05 if subject.autocast else 1e-4):
                raise Failed(
                    f"changing tokens from {cut} on changes the logits at position "
                    f"{int(change.argmax())} by {change.max():.2g}"
                )
    return "later tokens change no earlier output"


def _despite_ties(check: Check) -> Check:
    """Rounding can tip a router's near tie. A real fault recurs on other tokens, and that won't."""

    @wraps(check)
    def repeated(subject: Subject) -> str:
        try:
            return check(subject)
        except Failed:
            if not subject.architecture.routed:
                raise
            return check(subject)

    return repeated


@_despite_ties
def batch_rows(subject: Subject) -> str:
    model, tokens = subject.model(subject.shrunk()), subject.tokens(3, 21)
    alone = torch.cat([model(row[None]) for row in tokens])
    return subject.same(model(tokens), alone, "a row's logits in a batch and alone")


@_despite_ties
def documents(subject: Subject) -> str:
    for model, length in subject.cases():
        if not honours_masks(model):
            raise Declined("it does its own scoring, and does not set honours_masks")
        lengths = [5, length // 3 + 1, 1, length - length // 3 - 7]
        tokens = subject.tokens(1, length)
        positions = torch.cat([torch.arange(n) for n in lengths])[None].to(subject.device)
        separate = torch.cat([model(part) for part in tokens.split(lengths, dim=1)], dim=1)
        parts = {"packed and separate documents": torch.ones(length, dtype=torch.bool)}
        subject.same_logits(separate, model, (tokens, positions), parts, _LOOKING_BACK)
    return "packed documents equal separate ones"


@_despite_ties
def decoding(subject: Subject) -> str:
    for model, length in subject.cases():
        short = length == SHORT
        tokens, sizes = subject.tokens(2 if short else 1, length), [3, *[1] * 8, 7, length - 24]
        last = torch.arange(length) >= length - 6
        parts = {"decoded and full logits": last, "cached and full logits": ~last}
        cached = in_pieces(model, tokens, [*sizes, *[1] * 6])
        subject.same_logits(cached, model, (tokens,), parts, _DECODING)
        if short and honours_masks(model):
            padded = in_pieces(model, tokens[:, :33], [4, 9, *[1] * 8, 11, 1], padding=[0, 6])
            alone = model(tokens[1:, 6:33])
            subject.same(padded[1:, 6:], alone, "a short prompt in a batch and alone")
    return "cached logits equal the full pass"


def half_precision(subject: Subject, dtype: torch.dtype, cast: bool) -> float:
    """The logits' relative error where it is worst, under autocast or with the weights cast."""
    # Errors add up over layers, and they tip a router's choices.
    model = subject.model(miniature(subject.architecture, 3).without_routing())
    length = max(subject.length, SHORT)
    tokens = subject.tokens(1, length)
    exact = model(tokens)
    with torch.autocast(subject.device.type, dtype, enabled=not cast):
        rounded = model.to(dtype if cast else torch.float32)(tokens)
    quarters = zip((rounded - exact).chunk(4, dim=1), exact.chunk(4, dim=1), strict=True)
    worst = max(
        (error.norm() / size.norm()).nan_to_num(torch.inf).item() for error, size in quarters
    )
    if worst > _HALF_PRECISION_ERROR:
        how = "cast to" if cast else "under autocast to"
        raise Failed(
            f"{how} {str(dtype).removeprefix('torch.')}, logits within {length:,} tokens are up to "
            f"{worst:.0%} away from float32's. Keep long sums and positions in float32"
        )
    return worst


@_despite_ties
def shards(subject: Subject, degrees: tuple[int, ...] = (2, 4)) -> str:
    model, done = subject.model(subject.shrunk()), []
    given = subject.tokens(2, 21), subject.inputs(2, 21)
    for ranks in degrees:
        slices = [copy.deepcopy(model) for _ in range(ranks)]
        try:
            for rank, each in enumerate(slices):
                parallel.shard(each, rank, ranks)
        except CannotShard as reason:
            raise Declined(str(reason)) from reason
        except ZooError:  # this degree does not divide
            continue
        outputs = ([out for _, _, out in by_layer(each, *given)] for each in (model, *slices))
        for index, (whole, *parts) in enumerate(zip(*outputs, strict=True)):
            total = torch.stack(parts).sum(dim=0)
            subject.same(total, whole, f"the sum of {ranks} shards and the whole of layer {index}")
        done.append(str(ranks))
    if not done:
        raise Declined("it divides by neither 2 nor 4 at this size")
    return f"{' and '.join(done)} shards sum to the whole"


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
    copy_of.require(causality, "reads the future, so its loss would mean nothing")
    if masked:
        copy_of.require(documents, "reads across masked documents")
    if copy_of.is_plugin:
        copy_of.require(batch_rows, "lets the rows of a batch read each other")
        copy_of.require_precision(cast)


def require_for_decoding(
    architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
) -> None:
    """The zoo's own designs are left to its tests, so that a first token does not wait."""
    if (copy_of := _Copy(architecture, device, length, dtype)).is_plugin:
        copy_of.require(_options, "", False)
        copy_of.require(decoding, _CACHE_FAULT)
        copy_of.require_precision(cast=True)


def decoding_fault(
    architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
) -> str | None:
    """Why a design that may still train cannot decode."""
    if (copy_of := _Copy(architecture, device, length, dtype)).is_plugin:
        try:
            copy_of.require(decoding, _CACHE_FAULT)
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
        copy_of.require(shards, "has a `shard` that changes its result", (ranks,))


class _Copy:
    """Runs each check once in a process, for one design and size."""

    def __init__(
        self, architecture: Architecture, device: torch.device, length: int, dtype: torch.dtype
    ) -> None:
        self.architecture, self.device, self.dtype = architecture, device, dtype
        self.plugins, self.names = architecture.plugins, " and ".join(architecture.variants)
        self.is_plugin = not all(map(registry.built_in, self.plugins))
        self.length = min(1 << (length - 1).bit_length(), LONGEST) if self.is_plugin else SHORT

    def require_precision(self, cast: bool) -> None:
        if self.dtype.itemsize < 4:
            self.require(half_precision, "needs float32", self.dtype, cast)

    def require(self, check: Callable[..., object], fault: str, *options: object) -> None:
        design = repr(self.architecture), *self.plugins
        if (key := (*design, self.device, self.length, check, options)) in _passed:
            return
        try:
            with self.subject.conditions(check.__name__):
                check(self.subject, *options)
        except Declined:  # what it declines is refused where it is asked for
            pass
        except Failed as reason:
            raise ZooError(
                f"model.attention: {self.names} {fault}: {str(reason).rstrip('.')}. "
                "`zoo check` tells more."
            ) from None
        _passed.add(key)

    @cached_property
    def subject(self) -> Subject:
        with torch.device("meta"):
            weights = sum(count_parameters(self.architecture.layer(0).build_attention()))
        layers = max(4, _MOST_WEIGHTS // max(weights, 1) if self.is_plugin else 0)
        subject = Subject(miniature(self.architecture, layers), self.device, self.length)
        if self.is_plugin and self.dtype.itemsize < 4 and not _runs(subject):
            return replace(subject, autocast=self.dtype)  # as some kernels have no float32 form
        return subject


def _runs(subject: Subject) -> bool:
    try:
        with subject.conditions("trial"):
            subject.model(miniature(subject.architecture, 1))(subject.tokens(1, 8))
    except Exception:  # any other fault recurs in the check
        return False
    return True
