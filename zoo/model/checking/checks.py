"""The checks that commands run on a design before they use it. `zoo.testing` adds the others.

Each returns a sentence on what it saw, or raises `Failed` or `Declined`.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, wraps

import torch
from torch import Tensor

from zoo.attention import CannotShard, Context, Index, Tokens
from zoo.attention.strategy import Strategy
from zoo.errors import ZooError
from zoo.model import parallel
from zoo.model.checking.subject import SHORT, Declined, Failed, Subject, by_layer, in_pieces, widest
from zoo.model.initialisation import seeded
from zoo.model.layer import Layer
from zoo.model.network import Network
from zoo.model.surveying.abilities import honours_masks, require_options_in_effect
from zoo.model.surveying.survey import survey

Check = Callable[[Subject], str]

_HALF_PRECISION_ERROR = 0.08
_FAR = 16  # tokens: past what a shift or a short convolution reaches without `lookback`
_LOOKING_BACK = "To see earlier tokens, use ctx.lookback, ctx.recur or ctx.pool."
_DECODING = "`project` sees only new tokens, and the state in `mix` is longer than `q`."


def causality(subject: Subject) -> str:
    for model, length in subject.cases():
        # Choices are made late in a long sequence, and a leak may end at a block's edge.
        late = [int(share * length) for share in (0.53, 0.79, 0.92)]
        cuts = (1, 14, 39, 61, 74) if length == SHORT else late
        for training in (True, False):
            _require_causal(subject, model.train(training), length, cuts)
    return "later tokens change no earlier output"


def _require_causal(subject: Subject, model: Network, length: int, cuts: Iterable[int]) -> None:
    tokens = subject.tokens(1, length)
    others = (tokens + 1 + subject.tokens(1, length) % 7) % model.vocab_size

    def logits(ids: Tensor, end: int) -> Tensor:
        with seeded(0, "dropout", subject.device):
            return (_as_in_training(model, ids) if model.training else model(ids))[:, :end]

    before = logits(tokens, length)
    for cut in cuts:
        after = logits(torch.cat([tokens[:, :cut], others[:, cut:]], dim=1), cut)
        change = (after - before[:, :cut]).abs().amax(dim=-1)
        if change.max() <= (0.05 if subject.autocast else 1e-4):
            continue
        # Kernels group queries by their choices, so later ones can change how earlier ones round.
        rounds = length > SHORT and subject.chooses
        if rounds and not subject.difference(
            after, before[:, :cut], model, partial(logits, tokens, cut)
        ):
            continue
        raise Failed(
            f"changing tokens from {cut} on changes the logits at position "
            f"{int(change.argmax())} by {change.max():.2g}"
            + ("" if model.training else ", in evaluation mode")
        )


def _as_in_training(model: Network, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
    """The logits with auxiliary losses on, as in training. A short input has gradients too."""
    with torch.set_grad_enabled(tokens.size(1) <= SHORT):
        hidden, _ = model.hidden(tokens, model.contexts(tokens, positions, losses={}))
    return model.logits(hidden.detach())


def _despite_ties(check: Callable[..., str]) -> Callable[..., str]:
    """Retry on new tokens: rounding can tip a router's near tie, but only a real fault recurs."""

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
    model, tokens = subject.model(subject.shrunk), subject.tokens(3, 21)
    alone = torch.cat([model(row[None]) for row in tokens])
    return subject.same_logits(
        alone, model, partial(model, tokens), "a row's logits in a batch and alone"
    )


@_despite_ties
def losses_by_row(subject: Subject) -> str:
    model, tokens = subject.model(subject.shrunk), subject.tokens(3, 21)

    def losses(rows: Tensor) -> dict[str, Tensor]:
        return model.hidden(rows, model.contexts(rows, losses={}))[1]

    alone = [losses(row[None]) for row in tokens]
    for name, together in losses(tokens).items():
        mean = torch.stack([each[name] for each in alone]).mean()
        subject.same(mean, together, f"'{name}' of a batch and the mean of its rows'")
    return "auxiliary losses are means over the rows"


@_despite_ties
def documents(subject: Subject) -> str:
    for model, length in subject.cases():
        if not honours_masks(model):
            raise Declined("it does its own scoring, and does not set honours_masks")
        lengths = [5, length // 7 + 1, 1, length - length // 7 - 7]
        tokens = subject.tokens(1, length)
        positions = torch.cat([torch.arange(n) for n in lengths])[None].to(subject.device)
        run = partial(_as_in_training, model)
        separate = torch.cat([run(part) for part in tokens.split(lengths, dim=1)], dim=1)
        packed = partial(run, tokens, positions)
        subject.same_logits(separate, model, packed, "packed and separate documents", _LOOKING_BACK)
    return "packed documents equal separate ones"


@_despite_ties
def decoding(subject: Subject) -> str:
    for model, length in subject.cases():
        tokens = subject.tokens(2 if length == SHORT else 1, length)
        cached = in_pieces(model, tokens, [3, *[1] * 8, 7, length - 24, *[1] * 6])
        want, among = model(tokens), "" if length == SHORT else f" within {length:,} tokens"
        for what, part in ("decoded", slice(-6, None)), ("cached", slice(-6)):
            again = partial(_logits_of, model, tokens, part)
            if error := subject.difference(cached[:, part], want[:, part], model, again):
                raise Failed(f"{what} and full logits differ by {error:.2g}{among}. {_DECODING}")
        if length == SHORT and honours_masks(model):
            padded = in_pieces(model, tokens[:, :33], [4, 9, *[1] * 8, 11, 1], padding=[0, 6])
            alone = partial(model, tokens[1:, 6:33])
            subject.same_logits(padded[1:, 6:], model, alone, "a short prompt in a batch and alone")
    return "cached logits equal the full pass"


def _logits_of(model: Network, tokens: Tensor, part: slice) -> Tensor:
    return model(tokens)[:, part]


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
    model = subject.model(subject.architecture.shallow(3).without_routing())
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
    model, done = subject.model(subject.shrunk), []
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
    model = with_option(plain, routing={"block_size": 4, "top_k": 4}).model()
    tokens = plain.tokens(1, 16)
    everything = model(tokens)
    model.routed = False
    subject.same(everything, model(tokens), "routing to every block and full attention")
    local = with_option(plain, routing={"block_size": _far(plain), "top_k": 1})
    _require_local(local, "with top_k 1", lambda layer: layer.routing)
    return "only the chosen blocks are read"


def window(subject: Subject) -> str:
    if any(layer.site.window for layer in subject.architecture.all_layers()):
        windowed = replace(subject, architecture=subject.shrunk, length=SHORT)
    else:
        windowed = with_option(subject, window=5)
    _require_local(windowed, "with a short window", lambda layer: layer.site.window)
    try:
        decoding(windowed)
    except Failed as reason:  # as when `mix` looks at the neighbours of the keys that it reads
        raise Declined(f"it trains with a window, and cannot decode: {reason}") from reason
    return "only the window is read and cached"


def with_option(subject: Subject, **option: object) -> Subject:
    """The subject at `SHORT` tokens, with the option in each layer that has full attention."""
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
    except (ValueError, AssertionError) as reason:  # as a plugin refuses a size, or the zoo does
        raise Declined(str(reason).partition(" Its `mix`")[0]) from reason
    return varied


def _far(subject: Subject) -> int:
    """More tokens than any one layer looks back."""
    tails = (
        sum(x.size(1) for name, x in facts.fixed.items() if name not in facts.recurrences)
        for facts in survey(subject.model())
    )
    return _FAR + max(tails)


def _require_local(subject: Subject, how: str, applies: Callable[[Layer], object]) -> None:
    """Far tokens must not matter. Each layer is tried alone, as a stack of them sees further."""
    far = _far(subject) + max(_far(subject), widest(subject.architecture))
    model, tokens, x = subject.model(), subject.tokens(1, far + 8), subject.inputs(1, far + 8)
    changed = torch.cat([subject.inputs(1, 4), x[:, 4:]], dim=1)
    layers = zip(model.layers, survey(model), by_layer(model, tokens, x), strict=True)
    for layer, facts, (block, ctx, before) in layers:
        if not applies(layer):
            continue
        after = block.attention(changed, ctx)[0]
        what = f"{how}, layer {layer.site.layer}'s outputs before and after changing far tokens"
        try:
            subject.same(after[:, far:], before[:, far:], what)
        except Failed:
            if not (facts.recurrences or facts.pooled):  # which may see any distance
                raise
