"""Conclusions from a survey: which options a layer would ignore, and which fast paths it loses."""

from collections.abc import Iterator

from zoo.attention import Attention
from zoo.errors import ZooError
from zoo.model.network import Network
from zoo.model.surveying.facts import LayerFacts
from zoo.model.surveying.survey import survey

_DEFAULTS = {"window": None, "sink": False, "output_gate": False, "rope": True}
_HOW = "Its `mix` must obey `ctx.mask`, and its class must set `honours_masks = True`."


def honours_masks(model: Network) -> bool:
    """Whether document masks and padding reach every layer's scores."""
    return _ignoring_masks(model) is None


def require_masks(model: Network, setting: str) -> None:
    if name := _ignoring_masks(model):
        raise ZooError(f"{setting} would have no effect: {name} does its own scoring. {_HOW}")


def _ignoring_masks(model: Network) -> str | None:
    for layer, block, facts in zip(model.layers, model.blocks, survey(model), strict=True):
        if facts.state and not (facts.calls or block.attention.honours_masks):
            return layer.attention
    return None


def require_options_in_effect(model: Network, layers: list[LayerFacts]) -> None:
    """Refuse a window, a sink or routing that a layer would ignore."""
    for layer, block, facts in zip(model.layers, model.blocks, layers, strict=True):
        attends = any(each.call and not each.pooled for each in facts.readings)
        masks = attends or block.attention.honours_masks
        for setting, unset in _DEFAULTS.items():
            asked, own = getattr(layer.site, setting), getattr(block.attention.site, setting)
            if asked not in (unset, own):
                raise ZooError(
                    f"model.{setting} would have no effect: {layer.attention} sets it to {own}."
                )
        for setting, is_ignored, off in (
            ("window", layer.site.window and not masks, "null"),
            ("routing", layer.routing and not masks, "null"),
            ("sink", layer.site.sink and not attends, "false"),
        ):
            if not is_ignored:
                continue
            reason = f"{layer.attention} takes no softmax through `ctx.attend`."
            if facts.state and setting != "sink":
                reason = f"{layer.attention} does its own scoring. {_HOW}"
            if model.architecture.layers:
                reason += f" Give its entry in model.layers `{setting}: {off}`."
            raise ZooError(f"model.{setting} would have no effect: {reason}")


def reads_in_any_order(attention: Attention, facts: LayerFacts) -> bool:
    """Whether a step may read its ring buffer in place, which needs it to read every slot."""
    cls = type(attention)
    method = cls.mix if cls.decode is Attention.decode else cls.decode
    all_read = all(each.reach.most == facts.ring for each in facts.readings if not each.pooled)
    return hasattr(method, "any_order") and all_read and not facts.scores_itself


def slow_paths(model: Network) -> list[str]:
    """A sentence for each fast path that a layer loses."""
    layers = zip(model.layers, model.blocks, survey(model), strict=True)
    found = (
        f"{layer.attention} {sentence}"
        for layer, block, facts in layers
        for sentence in _slow_paths_of(block.attention, facts)
    )
    return list(dict.fromkeys(found))


def _slow_paths_of(attention: Attention, facts: LayerFacts) -> Iterator[str]:
    cls = type(attention)
    if facts.scores_itself:
        yield (
            "does its own scoring, so it gets no kernel and no CUDA graph, and may need quadratic "
            "memory. `ctx.attend` takes a `score_mod`, a `window` and `return_lse`."
        )
    if facts.looped_flops:
        yield "trains its recurrence token by token. Give `ctx.recur` a `scan`."
    faster = [b for b in cls.__mro__ if vars(b).get("decode", Attention.decode) != Attention.decode]
    if faster and cls.decode is Attention.decode:
        yield (
            f"decodes by `mix`: it changes what {faster[0].__name__}'s faster `decode` computes. "
            "Give it a `decode` of its own."
        )
    # A ring that is shared with a wider window must be copied, whatever the author does.
    own_ring = facts.ring and facts.state and facts.ring == attention.site.window
    if own_ring and not (facts.scores_itself or reads_in_any_order(attention, facts)):
        yield (
            "copies its window at each decoding step, to put it in order. If the order does not "
            "matter to it, mark its `mix` with `@zoo.attention.any_order`."
        )
