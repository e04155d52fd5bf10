"""The arms that a study adds to find out whether its runs can rank designs at all."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zoo.errors import ZooError
from zoo.registered import entries_of
from zoo.studies.judging.results import (
    BLOCK_LOCAL,
    CONTROLS,
    WINDOW_LOCAL,
    reads_only_its_own_block,
)
from zoo.training import recipes
from zoo.training.recipes import Recipe

if TYPE_CHECKING:
    from zoo.model import Architecture
    from zoo.studies.sweeping.planning import RunPlan

MOST_CACHE = 0.5  # of the starved control, as a share of any design's


def local(
    base: list[Recipe], baseline: list[Recipe], size: int | Recipe
) -> tuple[str, list[Recipe]]:
    """The name and overlays of the baseline when it reads one block, or `{window: N}` tokens."""
    plain = [*baseline, _one_plain_design(recipes.merge([*base, *baseline])["model"])]
    if isinstance(size, int):
        return BLOCK_LOCAL, [*plain, {"model.routing": {"block_size": size, "top_k": 1}}]
    if size.keys() != {"window"} or type(size["window"]) is not int:
        raise ZooError(f"control is a block size or a window such as {{window: 16}}, not {size}.")
    return WINDOW_LOCAL, [*plain, {"model.window": size["window"]}]


def starved(baseline: list[Recipe], design: int | list[Recipe]) -> list[Recipe]:
    """A width asks for one key and one value that narrow, which all the heads share."""
    if isinstance(design, int):
        if design < 2 or design % 2:
            raise ZooError(f"starved is a key's width, an even number from 2, not {design}.")
        whole = dict.fromkeys(("routing", "window", "layers"))
        design = [{"model": whole | {"attention": "mfa", "attention_args": {"width": design}}}]
    own = recipes.merge(baseline)
    if own.get("convert", {}).get("tokens") is None:  # the control is fitted, as the designs are
        own.pop("convert", None)
    return [own, *design]


def narrower(control: "RunPlan", others: Sequence["RunPlan"]) -> Recipe:
    """Half the width, if its cache is too large beside the designs'. Empty if it is to stay."""
    model = control.recipe["model"]
    width = model.get("attention_args", {}).get("width", 0) if model["attention"] == "mfa" else 0
    if width <= 2 or control.cache_bytes <= MOST_CACHE * _smallest(others).cache_bytes:
        return {}
    return {"model.attention_args.width": max(2, width // 4 * 2)}


def require_block_local(architecture: Recipe) -> None:
    """A report would take any other arm for a design, and give verdicts without a control."""
    if not reads_only_its_own_block(architecture):
        raise ZooError(
            "this control must read only its own block, in every layer and throughout training. "
            "Does a flag change its routing? Set that in the study's base or arms instead."
        )


def require_window_local(
    architecture: "Architecture", control: "RunPlan", baseline: "RunPlan"
) -> None:
    """Or beating it would not show that the baseline uses distant context."""
    windows = {layer.site.window for layer in architecture.all_layers()}
    reads_less = control.cost.attended_share < baseline.cost.attended_share
    if windows != {architecture.window} or not reads_less:
        raise ZooError(
            "this control must have its window in every layer, and read less than the baseline."
        )


def require_starved(control: "RunPlan", others: Sequence["RunPlan"], baseline: "RunPlan") -> None:
    """It must lack cache and nothing else, or beating it would say nothing about caches."""
    model, smallest, theirs = control.recipe["model"], _smallest(others), baseline.cost.parameters
    rounding = 8 * 3 * model["d_model"] * model["n_layers"]  # one step of ffn_dim
    if control.cache_bytes > MOST_CACHE * smallest.cache_bytes:
        problem = (
            f"its cache of {control.cache_bytes:,.0f} bytes a token is over half of "
            f"{smallest.arm}'s {smallest.cache_bytes:,.0f}. Give `starved` a smaller design"
        )
    elif control.cost.attended_share < 1 - 1e-9:
        problem = "it must read the whole context. Give it no window and no routing"
    elif control.cost.parameters < 0.98 * theirs - rounding and not model["init_from"]:
        problem = (
            f"it has {control.cost.parameters:,} parameters, and {baseline.arm} has {theirs:,}. "
            "Set `match: parameters`"
        )
    else:
        return
    raise ZooError(f"{problem}.")


def _smallest(plans: Sequence["RunPlan"]) -> "RunPlan":
    designs = (plan for plan in plans if plan.arm not in CONTROLS)
    return min(designs, key=lambda plan: plan.cache_bytes)


def _one_plain_design(model: Recipe) -> Recipe:
    """Of a pattern, the last entry's, which by custom is the full attention."""
    if model.get("init_from") and not model.get("layers"):  # stored weights need their own layers
        return {"model": dict.fromkeys(("routing", "window"))}
    last = (entries_of(model) or [{}])[-1]
    design = {key: value for key, value in last.items() if key != "routing"}
    return {"model": design | dict.fromkeys(("routing", "window", "layers"))}
