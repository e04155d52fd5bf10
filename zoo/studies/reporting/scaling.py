"""Fit each arm's loss against compute, over a study's groups."""

import math
from collections import defaultdict
from typing import Any

from zoo.storage.records import POSITION_RANGES
from zoo.studies.judging import statistics
from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.ranking import Arm
from zoo.studies.judging.results import position_tags

PFLOPS_DAY = 1e15 * 86_400
COUNTING = (
    "Compute is in PFLOP/s-days and counts matrix products, the output head and attention "
    "included, with the backward pass as twice the forward. Dense compute charges every arm for "
    "full causal attention; real compute, for routing and the keys that it reads."
)


def families(comparison: Comparison) -> dict[str, list[Arm]]:
    """Each arm at all of its sizes, unless it failed at one: a law would hide that."""
    main = [ranking for ranking in comparison.rankings if not ranking.apart]
    failed = {name for ranking in main for name in ranking.failed}
    sizes = defaultdict(list)
    for ranking in main:
        for arm in ranking.arms:
            if arm.name not in failed and all(run.status == "finished" for run in arm.runs):
                sizes[arm.name].append(arm)
    return sizes


def loss_tag(arm: Arm, sixteenth: int) -> str:
    """The scalar that holds the loss in that part of the context. 0 is all of it."""
    tags = ["val/loss", *position_tags(arm.runs[0].facts["data.seq_len"])]
    return tags[sixteenth] if sixteenth < len(tags) else ""


def compute(arm: Arm, dense: bool) -> float:
    return arm.mean("dense_flops" if dense else "flops") / PFLOPS_DAY


def fit(sizes: list[Arm], sixteenth: int, dense: bool) -> statistics.PowerLaw | None:
    costs = [compute(arm, dense) for arm in sizes]
    losses = [arm.mean(loss_tag(arm, sixteenth)) for arm in sizes]
    if len(set(costs)) < 2 or not all(map(math.isfinite, losses)):
        return None
    return statistics.power_law(costs, losses)


def fits(comparison: Comparison) -> list[dict[str, Any]]:
    """Every fit, if the study draws any."""
    panels = (panel for figure in comparison.design.figures.values() for panel in figure)
    if not any(panel["kind"] == "scaling" for panel in panels):
        return []
    return [
        {
            "positions": loss_tag(sizes[0], sixteenth).partition("/")[2] if sixteenth else "all",
            "arm": name,
            "compute": "dense" if dense else "real",
            **law._asdict(),
        }
        for dense in (True, False)
        for sixteenth in range(POSITION_RANGES + 1)
        for name, sizes in families(comparison).items()
        if (law := fit(sizes, sixteenth, dense))
    ]
