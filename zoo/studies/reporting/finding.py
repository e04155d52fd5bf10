"""What a comparison found, in one sentence that claims no more than its verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zoo.studies.judging import by_condition
from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.ranking import RESOLVED, Arm, Ranking
from zoo.studies.judging.results import RecordedRun
from zoo.studies.judging.statistics import Difference
from zoo.studies.reporting import intervals

MOST_NAMES = 3
_CANNOT_RANK = {
    False: "the designs, because the baseline is not shown to beat a control",
    True: "cache designs, because the baseline is not shown to beat a starved cache",
}
_OPEN = "unresolved", "no interval"


class _Rival(NamedTuple):
    name: str
    gap: Difference | None


def of_report(comparison: Comparison) -> str:
    """Runs that are ranked apart are only counted."""
    main = [ranking for ranking in comparison.rankings if not ranking.apart]
    clauses = _clauses(main, comparison.runs, by_condition.repeats(main))
    apart = [r for r in comparison.rankings if r.apart]
    if count := sum(len(arm.runs) for ranking in apart for arm in ranking.arms):
        clauses.append(f"{count} {'run is' if count == 1 else 'runs are'} ranked apart")
    return _sentence(clauses)


def of_ranking(ranking: Ranking) -> str:
    runs = [run for arm in ranking.arms for run in (*arm.runs, *arm.failed)]
    return _sentence(_clauses([ranking], runs + ranking.absent))


def _clauses(
    rankings: Sequence[Ranking],
    runs: Sequence[RecordedRun],
    repeats: Sequence[by_condition.Repeats] = (),
) -> list[str]:
    """What limits the finding comes first. No clause starts with a name, which has no capital."""
    several, clauses = len(rankings) > 1 or bool(repeats), []
    blind = [ranking for ranking in rankings if ranking.blind]
    for to_cache, what in _CANNOT_RANK.items():
        if groups := [r.group for r in blind if r.blind_to_cache == to_cache]:
            some = len(groups) < len(rankings)
            whose = f"the runs of {_listed(map(_quoted, groups), 'groups')}"
            clauses.append(f"{whose if some else 'these runs'} cannot rank {what}")
    if failures := sum(bool(run.failure) for run in runs):
        names = [_named(name, r, several) for r in rankings for name in r.failed]
        unjudged = f", so {_are(names, 'arms')} not judged" if names else ""
        clauses.append(f"{failures} of {len(runs)} runs failed{unjudged}")
    judged = [ranking for ranking in rankings if not ranking.design.searching]
    if len(judged) < len(rankings):
        clauses.append("a search for learning rates has not ended, so its arms are not judged")
    if edgy := [_named(a.name, r, several) for r in judged for a in r.arms if a.at_an_edge]:
        clauses.append(f"the best learning rate of {_listed(edgy, 'arms')} may not have been tried")
    if larger := [_named(arm.name, r, several) for r in judged for arm in _helped_by_size(r)]:
        clauses.append(f"there are over 5% more parameters in {_listed(larger, 'arms')}")
    if not rankings:
        clauses.append("no run has a score")
    elif seeing := [ranking for ranking in judged if not ranking.blind]:
        if held := _held(repeats):
            clauses.append(held)
        rest = [a for r in seeing for a in r.arms if a.difference and not a.is_control]
        if not held or any(arm.under_all not in RESOLVED for arm in rest):
            lead = "otherwise, " if held else "elsewhere, " if blind else ""
            clauses.append(lead + _verdicts(seeing, several, others=bool(held)))
        if repeats and not held:
            clauses.append("no verdict holds under all conditions")
    if left := sum(run.status != "finished" and not run.failure for run in runs):
        clauses.append(f"{left} of {len(runs)} runs {'has' if left == 1 else 'have'} not finished")
    return clauses


def _helped_by_size(ranking: Ranking) -> list[Arm]:
    """The arms whose good verdict may be owed to having more parameters than the baseline."""
    larger = (arm for arm, gap in ranking.unequal_parameters.items() if gap > 0)
    return [arm for arm in larger if ranking.verdict(arm) in ("better", "equivalent")]


def _held(repeats: Sequence[by_condition.Repeats]) -> str:
    """The verdicts that are the same under every condition. Empty if none is."""
    rivals = defaultdict(list)
    for each in repeats:
        for arm in each.first.arms:
            if arm.under_all in RESOLVED and not arm.is_control:
                where = f" in {_quoted(each.group)}" if each.group else ""
                rivals[arm.under_all].append(_Rival(_quoted(arm.name) + where, None))
    if not rivals:
        return ""
    baseline, metric = _terms([each.first for each in repeats])
    return f"under all conditions, against {baseline} in {metric}, {_all_told(rivals, 'arms')}"


def _verdicts(rankings: Sequence[Ranking], several: bool, others: bool) -> str:
    """With `others`, only of the arms whose verdict does not hold under all conditions."""
    rivals = defaultdict(list)
    for ranking in rankings:
        for arm in ranking.arms:
            if not arm.is_control and not (others and arm.under_all in RESOLVED):
                rival = _Rival(_named(arm.name, ranking, several), arm.difference)
                rivals[ranking.verdict(arm)].append(rival)
    (baseline, metric), noun = _terms(rankings), "comparisons" if several else "arms"
    if others and len({ranking.baseline.name for ranking in rankings}) == 1:  # named already
        return _all_told(rivals, noun)
    if others or any(rivals[verdict] for verdict in RESOLVED):
        return f"against {baseline} in {metric}, {_all_told(rivals, noun)}"
    if rivals["unresolved"]:
        return f"nothing is resolved: no design is shown to differ from {baseline} in {metric}"
    if rivals["no interval"]:
        return f"nothing is resolved: no difference from {baseline} has an interval"
    return f"no design can be compared with {baseline}"


def _terms(rankings: Sequence[Ranking]) -> tuple[str, str]:
    """The baseline and the metric."""
    baseline = _one((ranking.baseline.name for ranking in rankings), "each group's baseline")
    return baseline, _one((ranking.metric.replace("/", " ") for ranking in rankings), "score")


def _all_told(rivals: Mapping[str, Sequence[_Rival]], noun: str) -> str:
    parts = [_told(v, rivals[v], noun) for v in (*RESOLVED, *_OPEN) if rivals.get(v)]
    return _joined(parts, ", and ")


def _told(verdict: str, rivals: Sequence[_Rival], noun: str) -> str:
    state = "without an interval" if verdict == "no interval" else verdict
    gap = rivals[0].gap
    if gap and verdict == "better" and len(rivals) == 1:
        state += f" ({intervals.text(gap).replace('-', '−')})"
    return f"{_are([rival.name for rival in rivals], noun)} {state}"


def _named(name: str, ranking: Ranking, several: bool) -> str:
    return _quoted(name) + (f" in {_quoted(ranking.group)}" if several and ranking.group else "")


def _quoted(name: str) -> str:
    """A name with a comma would read as two."""
    return f"“{name}”" if "," in name else name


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
