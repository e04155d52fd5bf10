"""A report's further scores: how its arms differ at other lengths, and on harness tasks.

They get intervals and no verdicts, so they leave the verdicts and their risk as they were. Their
intervals share a risk of their own.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from zoo.studies.judging.exams import AtLength
from zoo.studies.judging.ranking import Arm, Ranking, judge
from zoo.studies.judging.results import RecordedRun
from zoo.studies.judging.statistics import CONFIDENCE, Difference


class Score(NamedTuple):
    """One arm's mean, over the seeds that have the score. A task's has no `length`."""

    tag: str
    length: int | None
    arm: Arm
    difference: Difference | None

    @property
    def mean(self) -> float:
        return self.arm.mean(self.tag)


def tags(ranking: Ranking) -> dict[str, int | None]:
    """Each further score's length: None for a task's, and 0 for an arm's training length."""
    design, kind = ranking.design, kind_by_length(ranking)
    split = "test" if design.learning_rates else "val"
    by_length = {f"{AtLength(split, n).key}/{kind}": n for n in sorted(design.lengths)}
    as_trained = {f"{split}/{kind}": 0} if by_length else {}
    return {**as_trained, **by_length, **{t: None for ts in design.tasks.values() for t in ts}}


def kind_by_length(ranking: Ranking) -> str:
    """The loss, unless the metric shows that another score suits the study better."""
    kind = ranking.metric.rpartition("/")[2]
    offered = math.isfinite(ranking.baseline.mean(f"val/{kind}"))
    return kind if kind in ("accuracy", "bits_per_byte") and offered else "loss"


def scores(rankings: Sequence[Ranking]) -> list[tuple[Ranking, list[Score]]]:
    """For each of a whole report's rankings that has any."""
    asked = [(r, {tag: _by(r, tag) for tag in tags(r)}) for r in rankings]
    judge([by for r, each in asked for by in each.values() if by is not r and by.arms])
    found = [(r, list(_scores(r, each))) for r, each in asked]
    return [(ranking, own) for ranking, own in found if own]


def _by(ranking: Ranking, tag: str) -> Ranking:
    """The same arms, to be judged by another score. It has none until the baseline has that."""
    if tag == ranking.metric:
        return ranking
    arms, absent = {}, list(ranking.absent)
    for arm in ranking.arms:
        scored = [run for run in arm.runs if math.isfinite(run.number(tag))]
        # As with a failed seed, the others would be no fair sample.
        lost = [run for run in arm.runs if run not in scored and _has_failed(run, tag)]
        if scored:
            arms[arm] = Arm(arm.name, scored, arm.failed + lost)
        else:
            absent += arm.runs
    baseline = arms.get(ranking.baseline, ranking.baseline)
    return replace(
        ranking,
        design=replace(ranking.design, metric=tag, learning_rates=[]),
        arms=list(arms.values()) if ranking.baseline in arms else [],
        baseline=baseline,
        absent=absent,
        smallest_difference=None,
    )


def _has_failed(run: RecordedRun, tag: str) -> bool:
    return tag in run.facts or "error" in run.exams.get(run.design.exam_of(tag), {})


def _scores(ranking: Ranking, by_tag: dict[str, Ranking]) -> Iterator[Score]:
    for tag, length in tags(ranking).items():
        for arm in by_tag[tag].arms:
            own = int(arm.mean("data.seq_len")) if length == 0 else length
            yield Score(tag, own, arm, arm.difference)


def notes(rankings: Sequence[Ranking]) -> list[str]:
    if not (asking := [ranking for ranking in rankings if tags(ranking)]):
        return []
    said = [
        f"Further scores get no verdicts. Their intervals are {CONFIDENCE:.0%}, over paired seeds, "
        "and corrected for their own number."
    ]
    troubles, waiting = defaultdict(list), 0
    for ranking in asking:
        for run in (run for arm in ranking.arms for run in arm.runs):
            if not all(run.exams.values()):
                waiting += 1
            for tag in tags(ranking):
                if _has_failed(run, tag) and not math.isfinite(run.number(tag)):
                    exam = run.exams.get(run.design.exam_of(tag), {})
                    troubles[tag, exam.get("error", "It is not finite.")].append(run.name)
    for (tag, why), (first, *others) in troubles.items():
        whose = (
            f"{first} and {len(others)} more, whose arms get"
            if others
            else f"{first}, whose arm gets"
        )
        said.append(f"{tag} failed for {whose} no difference in it. {why}")
    if waiting:
        said.append(
            f"Further scores are still to come for {waiting} of the runs. Repeat the sweep."
        )
    return said
