"""What a comparison found, in one sentence that claims no more than its verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zoo.studies import intervals
from zoo.studies.comparison import Comparison
from zoo.studies.ranking import Arm, Ranking
from zoo.studies.results import Result

MOST_NAMES = 3
_RESOLVED = "better", "equivalent", "worse"
_OPEN = "unresolved", "no interval"


class _Rival(NamedTuple):
    name: str
    arm: Arm


def of_report(comparison: Comparison) -> str:
    """Runs that are ranked apart are only counted."""
    main = [ranking for ranking in comparison.rankings if not ranking.apart]
    clauses = _clauses(main, comparison.runs)
    apart = [r for r in comparison.rankings if r.apart]
    if count := sum(len(arm.runs) for ranking in apart for arm in ranking.arms):
        clauses.append(f"{count} {'run is' if count == 1 else 'runs are'} ranked apart")
    return _sentence(clauses)


def of_ranking(ranking: Ranking) -> str:
    runs = [run for arm in ranking.arms for run in (*arm.runs, *arm.failed)]
    return _sentence(_clauses([ranking], runs + ranking.absent))


def _clauses(rankings: Sequence[Ranking], runs: Sequence[Result]) -> list[str]:
    """What limits the finding comes first. No clause starts with a name, which has no capital."""
    several, clauses = len(rankings) > 1, []
    blind = [ranking for ranking in rankings if ranking.blind]
    if blind:
        some = len(blind) < len(rankings)
        whose = f"the runs of {_listed((r.group for r in blind), 'groups')}"
        clauses.append(
            f"{whose if some else 'these runs'} cannot rank the designs, because the baseline is "
            "not shown to beat a control"
        )
    if failures := sum(bool(run.failure) for run in runs):
        names = [_named(name, r, several) for r in rankings for name in r.failed]
        unjudged = f", so {_are(names, 'arms')} not judged" if names else ""
        clauses.append(f"{failures} of {len(runs)} runs failed{unjudged}")
    if not rankings:
        clauses.append("no run has a score")
    elif seeing := [ranking for ranking in rankings if not ranking.blind]:
        clauses.append(("elsewhere, " if blind else "") + _verdicts(seeing, several))
    if left := sum(run.status != "finished" and not run.failure for run in runs):
        clauses.append(f"{left} of {len(runs)} runs {'has' if left == 1 else 'have'} not finished")
    return clauses


def _verdicts(rankings: Sequence[Ranking], several: bool) -> str:
    rivals = defaultdict(list)
    for ranking in rankings:
        for arm in ranking.arms:
            if not arm.is_control:
                rival = _Rival(_named(arm.name, ranking, several), arm)
                rivals[ranking.verdict(arm)].append(rival)
    baseline = _one((ranking.baseline.name for ranking in rankings), "each group's baseline")
    metric = _one((ranking.metric.replace("/", " ") for ranking in rankings), "score")
    if any(rivals[verdict] for verdict in _RESOLVED):
        noun = "comparisons" if several else "arms"
        parts = [_told(v, rivals[v], noun) for v in (*_RESOLVED, *_OPEN) if rivals[v]]
        return f"against {baseline} in {metric}, {_joined(parts, ', and ')}"
    if rivals["unresolved"]:
        return f"nothing is resolved: no design is shown to differ from {baseline} in {metric}"
    if rivals["no interval"]:
        return f"nothing is resolved: no difference from {baseline} has an interval"
    return f"no design can be compared with {baseline}"


def _told(verdict: str, rivals: Sequence[_Rival], noun: str) -> str:
    state = "without an interval" if verdict == "no interval" else verdict
    gap = rivals[0].arm.difference
    if gap and verdict == "better" and len(rivals) == 1:
        state += f" ({intervals.text(gap).replace('-', '−')})"
    return f"{_are([rival.name for rival in rivals], noun)} {state}"


def _named(name: str, ranking: Ranking, several: bool) -> str:
    """A name with a comma would read as two."""
    name = f"“{name}”" if "," in name else name
    return f"{name} in {ranking.group}" if several and ranking.group else name


def _one(values: Iterable[str], otherwise: str) -> str:
    first, *others = set(values)
    return otherwise if others else first


def _are(names: Sequence[str], noun: str) -> str:
    return f"{_listed(names, noun)} {'is' if len(names) == 1 else 'are'}"


def _listed(names: Iterable[str], noun: str) -> str:
    names = list(names)
    return f"{len(names)} {noun}" if len(names) > MOST_NAMES else _joined(names, " and ")


def _joined(parts: Sequence[str], last: str) -> str:
    return last.join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _sentence(clauses: Sequence[str]) -> str:
    text = "; ".join(clauses)
    return f"{text[0].upper()}{text[1:]}."
