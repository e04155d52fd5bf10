"""The checks that results rest on. Each says what it saw, or raises `Failed` or `Declined`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import torch
from torch import Tensor

from zoo.attention import CannotShard, Context, Index, Tokens
from zoo.attention.strategy import Strategy
from zoo.errors import ZooError
from zoo.model import parallel
from zoo.model.abilities import honours_masks, require_options_in_effect
from zoo.model.initialisation import seeded
from zoo.model.layer import Layer
from zoo.model.subject import SHORT, Declined, Failed, Subject, by_layer, in_pieces, miniature
from zoo.model.survey import survey

Check = Callable[[Subject], str]

_HALF_PRECISION_ERROR = 0.08
_FAR = 32  # tokens: past what a shift or a short convolution reaches
_LOOKING_BACK = "To see earlier tokens, use ctx.lookback, ctx.recur or ctx.pool."
_DECODING = "`project` sees only new tokens, and the state in `mix` is longer than `q`."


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


def _despite_ties(check: Callable[..., str]) -> Callable[..., str]:
    """Rounding can tip a router's near tie. A real fault recurs on other tokens, and that won't."""

    @wraps(check)
    def repeated(subject: Subject, *options: object) -> str:
        try:
            return check(subject, *options)
        except Failed:
            if not subject.chooses:
                raise
            return check(subject, *options)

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


class _SameChoices(Strategy):
    """In a second pass, gives the keys that it chose in the first."""

    def __init__(self) -> None:
        self.chosen: dict[tuple[int, ...], Tokens] = {}

    def top_keys(self, index: Index, picks: int, ctx: Context) -> Tokens:
        call = picks, index.pooled, *index.keys.shape
        return self.chosen.setdefault(call, super().top_keys(index, picks, ctx))


def half_precision(subject: Subject, dtype: torch.dtype, cast: bool) -> float:
    """The logits' relative error where it is worst, under autocast or with the weights cast."""
    # Errors add up over layers, and they tip choices: routing is off, and an index keeps its own.
    model = subject.model(miniature(subject.architecture, 3).without_routing())
    length = max(subject.length, SHORT)
    tokens = subject.tokens(1, length)
    choices = [_SameChoices() for _ in model.layers]
    exact = model(tokens, strategies=choices)
    with torch.autocast(subject.device.type, dtype, enabled=not cast):
        rounded = model.to(dtype if cast else torch.float32)(tokens, strategies=choices)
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


def routing(subject: Subject) -> str:
    plain = replace(subject, architecture=subject.architecture.without_routing())
    model, tokens = (
        with_option(plain, routing={"block_size": 4, "top_k": 4}).model(),
        plain.tokens(1, 16),
    )
    everything, model.routed = model(tokens), False
    subject.same(everything, model(tokens), "routing to every block and full attention")
    local = with_option(plain, routing={"block_size": _FAR, "top_k": 1})
    _require_local(local, "with top_k 1", lambda layer: layer.routing)
    return "only the chosen blocks are read"


def window(subject: Subject) -> str:
    if any(layer.site.window for layer in subject.architecture.all_layers()):
        windowed = replace(subject, architecture=subject.shrunk(), length=SHORT)
    else:
        windowed = with_option(subject, window=5)
    _require_local(windowed, "with a short window", lambda layer: layer.site.window)
    try:
        decoding(windowed)
    except Failed as reason:  # as when `mix` looks at the neighbours of the keys that it reads
        raise Declined(f"it trains with a window, and cannot decode: {reason}") from reason
    return "only the window is read and cached"


def with_option(subject: Subject, **option: object) -> Subject:
    """For short sequences, with one more option in each layer that reads all earlier tokens."""
    layers = survey(subject.model())

    def changes(layer: Layer) -> dict[str, object]:
        readings = [each for each in layers[layer.site.layer].readings if not each.pooled]
        limited = any(each.sparse for each in readings)
        attends = readings or layers[layer.site.layer].scores_itself
        return option if attends and not limited else {}

    if not any(map(changes, subject.architecture.all_layers())):
        raise Declined("none of its layers reads all earlier tokens")
    varied = replace(subject, architecture=subject.architecture.varied(changes), length=SHORT)
    try:
        model = varied.model()
        require_options_in_effect(model, survey(model))
    except ZooError as reason:
        raise Declined(str(reason).partition(" Its `mix`")[0]) from reason
    return varied


def _require_local(subject: Subject, how: str, applies: Callable[[Layer], object]) -> None:
    """Layer by layer, since a shift or a convolution may carry a change on in the next."""
    model, tokens, x = subject.model(), subject.tokens(1, 2 * _FAR), subject.inputs(1, 2 * _FAR)
    changed = torch.cat([subject.inputs(1, 4), x[:, 4:]], dim=1)
    layers = zip(model.layers, survey(model), by_layer(model, tokens, x), strict=True)
    for layer, facts, (block, ctx, before) in layers:
        if not applies(layer):
            continue
        after, whole = block.attention(changed, ctx)[0], f"layer {layer.site.layer}'s outputs"
        try:
            what = f"{how}, {whole} before and after changing far tokens"
            subject.same(after[:, _FAR:], before[:, _FAR:], what)
        except Failed:
            if not (facts.recurrences or facts.pooled):  # which may see any distance
                raise
