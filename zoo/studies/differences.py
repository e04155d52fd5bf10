"""How far one arm lies from another, with an interval over whatever could have been otherwise."""

import math
from collections.abc import Sequence

import numpy as np

from zoo.studies import statistics
from zoo.studies.results import Result, depends_on_seed
from zoo.studies.statistics import Difference


def between(
    arm: Sequence[Result], baseline: Sequence[Result], metric: str, family: int
) -> Difference:
    """Trained arms are paired by seed.

    A run that has not trained is moved little by its seed, or not at all, and seeds alone would
    make any gap look certain. So the choice of documents adds its margin to that of the seeds.
    """
    ours, theirs = _by_seed(arm, baseline), _by_seed(baseline, arm)
    new, old = ({seed: run.number(metric) for seed, run in x.items()} for x in (ours, theirs))
    gap = statistics.paired(new, old, family)
    if arm[0].trained and baseline[0].trained:
        return gap
    if not any(depends_on_seed(runs[0].record["recipe"]) for runs in (arm, baseline)):
        gap = gap._replace(margin=0.0, pairs=1)
    seeds = sorted(ours.keys() & theirs.keys())
    tables = [runs[s].facts.get("loss_by_document") for runs in (ours, theirs) for s in seeds]
    lengths = {tuple(tokens for _, tokens in table or ()) for table in tables}
    if metric != "val/loss" or len(lengths) != 1 or not all(lengths):
        return gap._replace(margin=math.nan)
    nats = np.array(tables)[:, :, 0].reshape(2, len(seeds), -1).mean(axis=1)
    tokens = np.array(lengths.pop(), dtype=float)
    margin = statistics.over_documents(nats[0] - nats[1], tokens, family)
    return gap._replace(margin=math.hypot(gap.margin, margin), documents=len(tokens))


def _by_seed(runs: Sequence[Result], others: Sequence[Result]) -> dict[int, Result]:
    """A run with nothing random in it stands for every seed."""
    if depends_on_seed(runs[0].record["recipe"]):
        return {run.seed: run for run in runs}
    return dict.fromkeys((run.seed for run in (*runs, *others)), runs[0])
