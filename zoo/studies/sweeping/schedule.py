"""Which runs a study wants, round by round, given the scores of those that have ended.

Nothing is stored but the runs. Each round is worked out again from the earlier rounds alone, so
a sweep decides the same however often it is stopped, and in whatever order its runs end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import NamedTuple

from zoo.errors import ZooError
from zoo.studies.judging.comparison import compare
from zoo.studies.judging.differences import MOST_SEEDS
from zoo.studies.judging.ranking import Arm, better
from zoo.studies.judging.results import RecordedRun, depends_on_seed, on_split
from zoo.studies.sweeping import folders
from zoo.studies.sweeping.planning import RunPlan
from zoo.studies.sweeping.search import Search
from zoo.studies.sweeping.study import MAX_RUNS, Study

Ended = Sequence[tuple[RunPlan, RecordedRun]]
_SEEDS_TO_GIVE_UP = 8  # with fewer, a real gap often looks like none


class Round(NamedTuple):
    """The runs up to the first round that has not ended, and what the report should say of them."""

    plans: list[RunPlan]
    searching: bool
    notes: list[str]


class Schedule:
    """The `planner` gives a study's plans, and is asked again for each rate that a search adds.

    Attributes:
        grid: Every arm at every seed and rate that the study lists.
    """

    def __init__(
        self, study: Study, planner: Callable[[Study], list[RunPlan]], keep_stale: bool = False
    ) -> None:
        self.study, self._planner, self._keep_stale = study, planner, keep_stale
        self.grid = planner(study)
        if study.max_runs and study.max_runs < len(self.grid):
            raise ZooError(
                f"max_runs is {study.max_runs}, and the study lists {len(self.grid)} runs. "
                "Raise it, or start with fewer seeds."
            )
        self._planned = {(plan.group, plan.arm, plan.rate): plan for plan in self.grid}
        self._searches = len(study.learning_rates) > 1

    @property
    def adapts(self) -> bool:
        """Whether scores may call for more runs."""
        return self._searches or bool(self.study.max_runs)

    def now(self, whole_grid: bool = False) -> Round:
        """With `whole_grid`, a search's listed runs wait for no round, and none is dropped."""
        if not self.adapts:
            return Round(self.grid, False, [])
        listed = _by_name(plan for plan in self.grid if whole_grid or self._outcome(plan))
        plans, searching, notes = self._replay(set(listed))
        return Round(list((_by_name(plans) | listed).values()), searching, notes)

    def overshot(self, plan: RunPlan) -> bool:
        """Whether it diverged at a rate that the search added, which is an answer and no fault."""
        added = self._searches and plan.rate not in self.study.learning_rates
        return added and (result := self._outcome(plan)) is not None and result.diverged

    def _replay(self, paid_for: set[str]) -> Round:
        """The runs that are `paid_for` count against the budget, whether or not a round asks."""
        ended: list[tuple[RunPlan, RecordedRun]] = []
        searching, first = self._searches, self.study.seeds[0]
        wanted = [plan for plan in self.grid if plan.seed == first or not searching]
        notes: list[str] = []
        while wanted:
            results = [result for plan in wanted if (result := self._outcome(plan))]
            if len(results) < len(wanted):
                break
            ended += zip(wanted, results, strict=True)
            paid_for |= _by_name(wanted).keys()
            wanted = self._more_rates(ended) if searching else []
            if not wanted:
                searching = False
                wanted, notes = self._more_seeds(ended, paid_for)
            elif len(paid_for | _by_name(wanted).keys()) > (self.study.max_runs or MAX_RUNS):
                wanted, notes = [], [self._no_room("to end the search for learning rates")]
        return Round([plan for plan, _ in ended] + wanted, searching, notes)

    def _no_room(self, for_what: str) -> str:
        budget = self.study.max_runs or MAX_RUNS
        return f"The budget of {budget} runs has no room {for_what}. Raise max_runs to go on."

    def _outcome(self, plan: RunPlan) -> RecordedRun | None:
        return folders.outcome(self.study, plan, self._keep_stale)

    def _more_rates(self, ended: Ended) -> list[RunPlan]:
        study, tag = self.study, on_split("val", self.study.metric)
        groups: dict[str, dict[str, dict[float, dict[int, float]]]] = defaultdict(dict)
        for plan, result in ended:
            by_seed = groups[plan.group].setdefault(plan.arm, {}).setdefault(plan.rate, {})
            by_seed[plan.seed] = math.nan if result.failure else better(tag) * result.number(tag)
        search = Search(study.learning_rates, study.seeds)
        return [
            self._at(group, arm, rate).with_seed(seed)
            for group, arms in groups.items()
            for arm, rate, seed in search.next_runs(arms)
        ]

    def _at(self, group: str, arm: str, rate: float) -> RunPlan:
        if (group, arm, rate) not in self._planned:
            plans = self._planner(replace(self.study, learning_rates=[rate]))
            self._planned |= {(plan.group, plan.arm, plan.rate): plan for plan in plans}
        return self._planned[group, arm, rate]

    def _more_seeds(self, ended: Ended, paid_for: set[str]) -> tuple[list[RunPlan], list[str]]:
        """For the open arms and their baselines, nearest to a verdict first, within the budget."""
        if not (budget := self.study.max_runs):
            return [], []
        plan_of = {result: plan for plan, result in ended}
        known = _by_name(plan for plan, _ in ended)
        for result, plan in plan_of.items():
            result.arm = plan.arm  # comparing may have renamed it
        rankings = [ranking for ranking in compare(list(plan_of)).rankings if not ranking.apart]
        open_arms = [(arm, r.baseline) for r in rankings for arm in r.arms if arm.more_seeds]
        in_reach = [(arm, baseline) for arm, baseline in open_arms if not _hopeless(arm)]
        if open_arms and not in_reach:
            return [], [
                f"The sweep stopped at {len(paid_for)} of its {budget} runs, as each open arm "
                f"would need over {MOST_SEEDS} seeds."
            ]
        for arm, baseline in sorted(in_reach, key=lambda pair: pair[0].more_seeds or 0):
            pair = [plan_of[each.runs[0]] for each in (baseline, arm)]
            for seeds in _seed_counts(arm):
                plans = (
                    plan.with_seed(seed) for seed in self._seeds(seeds) for plan in _random(pair)
                )
                grown = known | _by_name(plans)
                if len(paid_for | grown.keys()) <= budget:
                    known = grown
                    break
        more = list(known.values())[len(ended) :]
        return more, [self._no_room("for more seeds")] if open_arms and not more else []

    def _seeds(self, number: int) -> Iterator[int]:
        listed = self.study.seeds
        return islice(chain(listed, count(max(listed) + 1)), number)


def _by_name(plans: Iterable[RunPlan]) -> dict[str, RunPlan]:
    return {plan.recipe["name"]: plan for plan in plans}


def _hopeless(arm: Arm) -> bool:
    assert arm.difference is not None
    return arm.more_seeds == math.inf and arm.difference.pairs >= _SEEDS_TO_GIVE_UP


def _seed_counts(arm: Arm) -> range:
    """The numbers of seeds to try next, most first. Forecasts are rough: add half at most."""
    assert arm.difference is not None
    assert arm.more_seeds is not None
    pairs = arm.difference.pairs
    return range(pairs + int(min(arm.more_seeds, max(1, pairs // 2))), pairs, -1)


def _random(plans: Sequence[RunPlan]) -> list[RunPlan]:
    return [plan for plan in plans if depends_on_seed(plan.recipe)]
