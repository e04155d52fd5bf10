"""`match: cache`: find the value of an option that gives an arm its baseline's cache.

Caches are measured, so a plugin declares nothing.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, get_args

import torch

from zoo.attention import registry
from zoo.errors import ZooError
from zoo.lightning.settings import ModelSettings
from zoo.model.measuring.cost import measure
from zoo.training.experiment import Experiment
from zoo.training.recipes import Recipe

TOLERANCE = 0.05
MARK = "match"  # as an option's value, it names the one to set
_DOUBLINGS = 15
_MOST_REFUSED = 64  # values in a row, as by an option that must be a multiple of something
Sizes = dict[int, float]  # cache bytes per token, by an option's value


def matched(recipe: Recipe, target: float) -> Recipe:
    """Set the marked options, or else the first that changes the cache, to get `target` bytes."""
    if any(_marks(recipe)):
        return _nearest(recipe, _search(recipe, target), target)
    model, own = recipe["model"], _bytes(recipe)
    if abs(own - target) <= TOLERANCE * target:
        return recipe
    cannot = f"its cache of {own:,.0f} bytes a token cannot match the baseline's {target:,.0f}"
    # In these, the first option that changes the cache need not be the one that sizes it.
    if model["layers"] or _bytes(recipe, times=2) == own / 2:
        what = "a pattern of layers" if model["layers"] else "a cache of fixed size"
        raise ZooError(f"{cannot}: for {what}, give one of its options the value `{MARK}`.")
    given = model.get("attention_args") or {}
    for option in _whole_numbers(model["attention"]):
        marked = recipe | {"model": model | {"attention_args": given | {option: MARK}}}
        if set((sizes := _search(marked, target)).values()) - {own}:
            if given.get(option) is not None:
                raise ZooError(
                    f"{cannot}: the study sets its {option}. Give that option, or another, the "
                    f"value `{MARK}`."
                )
            return _nearest(marked, sizes, target)
    raise ZooError(f"{cannot}: {model['attention']} has no option that changes it.")


def _nearest(marked: Recipe, sizes: Sizes, target: float) -> Recipe:
    options = " and ".join(dict.fromkeys(option for _, option in _marks(marked)))
    if not sizes:
        Experiment(_filled(marked, 8))  # which says why, if it can
        raise ZooError(f"no whole number was found that it takes as {options}.")
    value = min(sizes, key=lambda value: abs(sizes[value] - target))
    if abs(sizes[value] - target) > TOLERANCE * target:
        raise ZooError(
            f"its cache cannot come within {TOLERANCE:.0%} of the baseline's {target:,.0f} bytes a "
            f"token. The nearest is {sizes[value]:,.0f}, with {options} {value}. Change the "
            f"baseline's cache, or give another option the value `{MARK}`."
        )
    return _filled(marked, value)


def _whole_numbers(variant: str) -> list[str]:
    return [
        name
        for name, option in registry.options(registry.variant(variant)).items()
        if int in (type(option.default), option.annotation, *get_args(option.annotation))
        or (option.default is None and option.annotation is option.empty)
    ]


def _marks(recipe: Recipe) -> Iterator[tuple[dict[str, Any], str]]:
    """Each marked option's name, after the mapping that holds it."""
    for design in (recipe["model"], *(recipe["model"]["layers"] or [])):
        options = (isinstance(design, dict) and design.get("attention_args")) or {}
        yield from ((options, name) for name, value in options.items() if value == MARK)


def _filled(marked: Recipe, value: int) -> Recipe:
    recipe = copy.deepcopy(marked)
    for options, name in list(_marks(recipe)):
        options[name] = value
    return recipe


def _search(marked: Recipe, target: float) -> Sizes:
    """Double the value until the cache passes the target or moves away from it, then bisect."""
    size, sizes = cache(partial(_bytes_with, marked)), Sizes()
    low = high = 0
    for power in range(_DOUBLINGS):
        if value := _first_taken(size, 2**power, 2 ** (power + 1), sizes):
            gap, before = sizes[value] - target, sizes[low or value] - target
            if gap * before <= 0:
                high = value
            if high or abs(gap) > abs(before):
                break
            low = value
    while low and high - low > 1:
        middle = (low + high) // 2
        value = _first_taken(size, middle, high, sizes)
        if value and (sizes[value] < target) == (sizes[low] < target):
            low = value
        else:
            high = middle
    return sizes


def _first_taken(size: Callable[[int], float | None], start: int, stop: int, sizes: Sizes) -> int:
    """The first value in a range that the variant takes, which joins `sizes`. 0 if none."""
    for value in range(start, stop)[:_MOST_REFUSED]:
        if (found := size(value)) is not None:
            sizes[value] = found
            return value
    return 0


def _bytes_with(marked: Recipe, value: int) -> float | None:
    with suppress(Exception):  # a plugin may refuse a value in any way
        return _bytes(_filled(marked, value))
    return None


def _bytes(recipe: Recipe, times: int = 1) -> float:
    """Per token, of a sequence so many times the training length."""
    # The feed-forward layer caches nothing, and might have no width that matches.
    settings, length = ModelSettings(**recipe["model"] | {"ffn_dim": 8}), recipe["data"]["seq_len"]
    architecture = settings.architecture().resolved(length)
    with torch.device("meta"):  # a refusal would otherwise be tried again, with real weights
        for layer in architecture.all_layers():
            layer.build_attention()
    return measure(architecture, times * length).sequence_cache_bytes / (times * length)
