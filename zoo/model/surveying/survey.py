"""What each layer caches and asks of the kernels, found by running it without attending."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from zoo import kernels
from zoo.attention import Attention, Context, Index, Read, State, Tokens, registry
from zoo.attention.strategy import Step, Strategy
from zoo.errors import ZooError
from zoo.kernels import Blocks
from zoo.kernels.delta.call import Call as DeltaCall
from zoo.model.network import Network, read_by, sources
from zoo.model.surveying.facts import ROUTERS, LayerFacts, Reach, Reading, means_name, tail_name


@torch.no_grad()
def survey(model: Network, length: int = 1) -> list[LayerFacts]:
    """The layers' facts. With a `length`, they run as in training, with their auxiliary losses."""
    firsts = _first_of_each_kind(model)
    distinct = {index: LayerFacts() for index in firsts}
    layers = [distinct[index] for index in firsts]
    observers = [Observer(facts, block.attention) for facts, block in _with_blocks(layers, model)]
    _run(model, observers, length, list(distinct))
    for index, facts in distinct.items():
        seen = observers[index]
        facts.state = seen.state | {ROUTERS + name: x for name, x in seen.router_state.items()}
    for index, (facts, block) in enumerate(_with_blocks(layers, model)):
        held = {id(x) for n in sources(block, index) for x in layers[n].state.values()}
        first_names = {id(x): key for key, x in reversed(facts.state.items()) if id(x) not in held}
        facts.own = list(reversed(first_names.values()))
    return _with_rings(model, layers)


def survey_steps(model: Network, layers: list[LayerFacts]) -> list[LayerFacts]:
    """Add what only a decoding step shows: mean keys, and what a `decode` looks at."""
    blocks = [(n, model.blocks[n]) for n in sorted(set(_first_of_each_kind(model)))]
    differing = [
        n for n, b in blocks if b.router or type(b.attention).decode is not Attention.decode
    ]
    observers = [
        Observer(LayerFacts(pooled=facts.pooled, looks_at=facts.looks_at), block.attention, True)
        for facts, block in _with_blocks(layers, model)
    ]
    for observer, facts in zip(observers, layers, strict=True):
        observer.state = {k: x[:, :1] for k, x in facts.state.items() if not k.startswith(ROUTERS)}
    with torch.no_grad(), suppress(Exception):  # a fault recurs in decoding, and is reported there
        _run(model, observers, 1, differing)
    return _with_rings(model, layers)


def _first_of_each_kind(model: Network) -> list[int]:
    """For each layer, the first one that is just like it. A plugin may differ in every layer."""
    kinds: list[object] = []
    for index, (layer, block) in enumerate(zip(model.layers, model.blocks, strict=True)):
        linked = block.passes_state or sources(block, index)
        classes = [type(part) for part in (block.attention, block.router) if part is not None]
        alike = not linked and all(map(registry.built_in, classes))
        design = replace(layer, site=replace(layer.site, layer=0)), classes
        kinds.append(design if alike else index)
    return [kinds.index(kind) for kind in kinds]


def _run(model: Network, observers: list["Observer"], length: int, which: Sequence[int]) -> None:
    weight = model.embedding.weight
    tokens = weight.new_zeros(1, length, dtype=torch.long)
    x = weight.new_zeros(1, length, weight.size(1))
    contexts = model.contexts(tokens, None, observers, losses={} if length > 1 else None)
    for index in which:
        block, states = model.blocks[index], [observer.state for observer in observers]
        with FlopCounterMode(display=False) if length > 1 else nullcontext() as counter:
            *_, losses = block.forward(x, contexts[index], *read_by(block, index, states))
        observers[index].facts.losses = list(losses or {})
        observers[index].facts.flops = counter.get_total_flops() if counter else 0


def _with_rings(model: Network, layers: list[LayerFacts]) -> list[LayerFacts]:
    """Set each `ring`. Layers that share a cache keep as many tokens as the widest needs."""
    groups = [{index} for index in range(len(layers))]
    for index, (facts, block) in enumerate(_with_blocks(layers, model)):
        ours = {id(x) for x in facts.state.values()}
        for source in sources(block, index):
            borrows = ours & {id(x) for x in layers[source].state.values()}
            if borrows or facts.looks_at & {"previous", "earlier"}:
                joined = groups[index] | groups[source]
                groups = [joined if n in joined else group for n, group in enumerate(groups)]
    for facts, group in zip(layers, groups, strict=True):
        windows = [model.blocks[n].attention.site.window for n in group]
        facts.ring = max(windows) if all(windows) else None
    return layers


def _with_blocks(layers: list[LayerFacts], model: Network) -> list[tuple[LayerFacts, Any]]:
    return list(zip(layers, model.blocks, strict=True))


class Observer(Strategy):
    """Notes what a layer asks for in its `facts`, and answers `ctx.attend` with zeros."""

    def __init__(self, facts: LayerFacts, attention: Attention, stepping: bool = False) -> None:
        self.facts, self.attention, self.stepping = facts, attention, stepping
        self.state: State = {}
        self.router_state: State = {}
        self.names: set[str] = set()
        self.means = 0

    def remember(self, state: State, ctx: Context) -> tuple[State, Context]:
        for owner, each in (self.attention, state), (ctx.router, ctx.router_state):
            if not isinstance(each, dict) or any(
                not isinstance(x, Tensor) or x.shape[:2] != ctx.tokens.shape for x in each.values()
            ):
                raise _breach(owner, "the state must be a dict of [batch, time, ...] tensors")
        self.state, self.router_state = state, ctx.router_state
        for name in state:
            self._claim(name)
        return state, _Watched(**vars(ctx))

    def _claim(self, name: str) -> None:
        if name in self.names:
            raise _breach(self.attention, f"two things that it caches are both named '{name}'")
        self.names.add(name)

    def with_tail(self, name: str, x: Tensor, count: int) -> Tensor:
        name = tail_name(name)
        self._claim(name)
        joined = super().with_tail(name, x, count)
        self.facts.fixed[name] = joined[:, :count]
        return joined

    def recur(
        self, name: str, initial: Tensor, run: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        self._claim(name)
        out, last = run(initial)
        if last.shape != initial.shape:
            shapes = f"from {list(initial.shape)} to {list(last.shape)}"
            raise _breach(self.attention, f"its recurrence '{name}' changes its shape {shapes}")
        self.facts.fixed[name] = last
        self.facts.recurrences.append(name)
        return out

    def loop(
        self, step: Step, state: Tensor, inputs: Sequence[Tensor], reset: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        with FlopCounterMode(display=False) as counter:
            out, state = super().loop(step, state, [x[:, :1] for x in inputs], reset)
        self.facts.looped_flops.append(counter.get_total_flops())
        return out.repeat_interleave(inputs[0].size(1), dim=1), state

    def delta_rule(self, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        result = super().delta_rule(*operands, **options)  # which checks the shapes
        q, k, v, log_decay, _ = operands
        sizes = v.size(2), k.size(2), k.size(3), v.size(3)
        by_column = log_decay.dim() == 4 and log_decay.size(3) > 1
        self.facts.delta_calls.append(DeltaCall(q.device, q.dtype, *sizes, by_column, False))
        return result

    def pool(
        self,
        name: str,
        size: int,
        reduce: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        ctx: Context,
    ) -> Tensor:
        self._claim(name)
        for number, x in enumerate(inputs):
            self.with_tail(f"{name}, input {number}", x, size - 1)
        entries = super().pool(name, size, reduce, inputs, ctx)
        self.facts.pooled[name] = entries, size
        return entries

    def mean_keys(self, read: Read, size: int, ctx: Context) -> Tensor:
        means = super().mean_keys(read, size, ctx)
        if self.stepping:  # `decode` may have other keys than `mix`
            self.facts.pooled[means_name(self.means)] = means, size
            self.means += 1
        return means

    def top_blocks(self, q: Tensor, summaries: Tensor, size: int, picks: int, _: Context) -> Blocks:
        self._choice(2 * q.size(2) * q.size(3), lambda positions: positions // size)
        return Blocks(q.new_full((*q.shape[:3], picks), -1, dtype=torch.int32), size)

    def top_keys(self, index: Index, picks: int, ctx: Context) -> Tokens:
        flops, scores = _one_pair(index)
        self._choice(flops, Reach(index.pooled).keys)
        shape = *index.queries[0].shape[:2], picks
        return Tokens(scores.new_full(shape, -1, dtype=torch.int32))

    def top_blocks_of(self, index: Index, size: int, picks: int, ctx: Context) -> Blocks:
        flops, scores = _one_pair(index)
        self._choice(flops, Reach().keys)
        shape = *index.queries[0].shape[:2], scores.size(2), picks
        return Blocks(scores.new_full(shape, -1, dtype=torch.int32), size)

    def _choice(self, flops: int, keys: Callable[[Tensor], Tensor]) -> None:
        self.facts.chooses = True
        self.facts.work.append((flops, keys))  # which has no backward pass

    def index_loss(self, index: Index, read: Read, ctx: Context) -> Tensor:
        (flops, scores), target = _one_pair(index), 2 * read.q.size(2) * read.q.size(3)
        self.facts.work.append((3 * flops + target, Reach.of(read, index.pooled).keys))
        return scores.sum()

    def attend(self, read: Read, ctx: Context) -> Any:
        out, lse = self._read(read, Reach.of(read), pooled=False)
        return (out, lse) if read.return_lse else out

    def attend_pooled(self, read: Read, size: int, ctx: Context) -> tuple[Tensor, Tensor]:
        return self._read(read, Reach.of(read, size), pooled=True)

    def _read(self, read: Read, reach: Reach, pooled: bool) -> tuple[Tensor, Tensor]:
        q, (k, v, k_shared) = read.q, read.keys()
        k, v = k.to(q.dtype), v.to(q.dtype)
        options: dict[str, Any] = {"score_mod": read.score_mod}
        options["k_shared"] = None if k_shared is None else k_shared.to(q.dtype)
        if isinstance(read.chosen, Tokens):
            call = kernels.describe_gathered(q, k, v, read.chosen.numbers, **options)
        elif pooled:  # as `kernels.pooled` folds the queries
            call = kernels.describe(q[:, :1], k, v, return_lse=True)
            call = call._replace(heads=call.heads * reach.pooled)
        else:
            options |= {
                key: getattr(read, key) for key in ("window", "sink", "chosen", "return_lse")
            }
            call = kernels.describe(q, k, v, **options)
        self.facts.readings.append(Reading(call, reach, pooled))
        self.facts.work.append((6 * q.size(2) * (q.size(3) + v.size(3)), reach.keys))
        wide = torch.promote_types(q.dtype, torch.float32)
        return v.new_zeros(*q.shape[:3], v.size(3)), q.new_zeros(q.shape[:3], dtype=wide)

    def mask(self, read: Read, ctx: Context) -> Tensor:
        self.facts.readings.append(Reading(None, Reach.of(read)))
        return super().mask(read, ctx)


class _Watched(Context):
    """Fills `looks_at`, so that the cache keeps ids and earlier states only if they are used."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("tokens", "previous", "earlier"):
            super().__getattribute__("strategy").facts.looks_at.add(name)
        return super().__getattribute__(name)


def _one_pair(index: Index) -> tuple[int, Tensor]:
    """The FLOPs of one query's scores of one key, and those scores."""
    with FlopCounterMode(display=False) as counter:
        scores = index.scores(*(x[:, :1] for x in (index.keys, *index.queries)))
    return counter.get_total_flops(), scores


def _breach(plugin: object, what: str) -> ZooError:
    cls = type(plugin)
    return ZooError(f"{cls.__name__} (from {registry.origin(cls)}) breaks the contract: {what}.")
