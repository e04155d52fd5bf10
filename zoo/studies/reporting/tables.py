"""A comparison's numbers, unrounded, as DataFrames. What is not known is missing."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from zoo.storage.records import kernel_names
from zoo.studies.judging import further
from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.ranking import Ranking
from zoo.studies.judging.results import RecordedRun
from zoo.studies.judging.statistics import PowerLaw
from zoo.studies.reporting import scaling, spending

_MEANS = (
    *("optimizer.lr", "tokens", "parameters", "total_parameters", "flops", "dense_flops"),
    *("attended_share", "cache_per_token", "cache_per_device", "cache_devices"),
    *("perf/tokens_per_s", "decode_tokens_per_s", "decode_context"),
)
_BYTES = "cache_bytes", "cache_bytes_per_device"
_ARMS = {
    **{"group": str, "apart": str, "arm": str, "seeds": int, "metric": str, "score": float},
    **{"difference": float, "margin": float, "verdict": str, "on_front": bool},
    **{"low": float, "high": float, "more_seeds": float, "may_be_on_front": bool},
    **dict.fromkeys(_MEANS, float),
    **{"kernel": str, "runs": str},
    **dict.fromkeys(_BYTES, float),
    "under_all": str,
}
_RUN = {"run": str, "group": str, "arm": str}


def arms(rankings: Iterable[Ranking]) -> pd.DataFrame:
    rows = [
        {
            "group": ranking.group,
            "apart": ranking.apart,
            "arm": arm.name,
            "seeds": len(arm.runs),
            "metric": ranking.metric,
            "score": ranking.score(arm),
            "difference": arm.difference.mean if arm.difference else None,
            "margin": arm.difference.margin if arm.difference else None,
            "verdict": ranking.verdict(arm),
            "on_front": arm.on_front,
            "low": arm.difference.low if arm.difference else None,
            "high": arm.difference.high if arm.difference else None,
            "more_seeds": arm.more_seeds,
            "may_be_on_front": arm.may_be_on_front,
            "under_all": arm.under_all,
            **{key: arm.mean(key) for key in (*_MEANS, *_BYTES)},
            "kernel": ", ".join(dict.fromkeys(kernel_names(run.record) for run in arm.runs)),
            "runs": "; ".join(run.name for run in arm.runs),
        }
        for ranking in rankings
        for arm in ranking.arms
    ]
    return _frame(rows, _ARMS)


def scores(comparison: Comparison) -> pd.DataFrame:
    rows = [
        {"group": ranking.group, "apart": ranking.apart, "arm": score.arm.name}
        | {"metric": score.tag, "length": score.length, "seeds": len(score.arm.runs)}
        | {"score": score.mean, "failed": bool(score.arm.failed)}
        | (
            {"difference": gap.mean, "low": gap.low, "high": gap.high}
            if (gap := score.difference)
            else {}
        )
        for ranking, found in further.scores(comparison.rankings)
        for score in found
    ]
    names = dict.fromkeys(("group", "apart", "arm", "metric"), str)
    numbers = dict.fromkeys(("score", "difference", "low", "high"), float)
    return _frame(rows, {**names, "length": "Int64", "seeds": int, **numbers, "failed": bool})


def runs(comparison: Comparison) -> pd.DataFrame:
    # Int64 has room for a gap: a run that has not started has neither seed nor tokens.
    numbers = {"seed_everything": "Int64", "optimizer.lr": float, "tokens": "Int64"}
    numbers |= dict.fromkeys(["val/loss", *(each.metric for each in comparison.rankings)], float)
    numbers |= {tag: float for ranking in comparison.rankings for tag in further.tags(ranking)}
    rows = [
        {"run": run.name, "group": run.group, "arm": run.arm, "status": run.status}
        | {key: run.number(key) for key in numbers}
        for run in comparison.runs
    ]
    return _frame(rows, _RUN | {"status": str} | numbers)


def curves(comparison: Comparison) -> pd.DataFrame:
    rows = [row for run in comparison.runs if run.record for row in _steps(run)]
    places = _RUN | {"seed": int, "step": int, "tokens": int}
    spent = {"flops": float, "seconds": float, "hardware": str}
    tags = {tag: float for row in rows for tag in row if tag not in places and tag not in spent}
    dtypes = places | tags | spent
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)


def _steps(run: RecordedRun) -> Iterator[dict[str, Any]]:
    tokens = np.array(list(run.logged)) * run.tokens_per_step
    spent = {key: count(run, tokens) for key, count in spending.SPENT.items()}
    whose = {"run": run.name, "group": run.group, "arm": run.arm, "seed": run.seed}
    whose["hardware"] = spending.hardware(run)
    for n, scalars in enumerate(run.logged.values()):
        yield scalars | whose | {key: values[n] for key, values in spent.items()}


def fits(comparison: Comparison) -> pd.DataFrame:
    names = {"positions": str, "arm": str, "compute": str}
    return _frame(scaling.fits(comparison), names | dict.fromkeys(PowerLaw._fields, float))


def _frame(rows: list[dict[str, Any]], dtypes: Mapping[str, Any]) -> pd.DataFrame:
    """It has its columns even without rows, and no infinities, which JSON cannot hold."""
    frame = pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
    return frame.replace([math.inf, -math.inf], math.nan)
