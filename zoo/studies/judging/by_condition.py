"""Which verdicts hold under all of a study's conditions.

That is no further test: each verdict has its share of the report's risk already.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from zoo.studies.judging.ranking import RESOLVED, Arm, Ranking


def name_of(group: str, condition: str) -> str:
    """Of a group under one condition."""
    return ", ".join(filter(None, (group, condition)))


@dataclass
class Repeats:
    """One group's rankings by condition. None where there is none against its baseline."""

    group: str
    rankings: dict[str, Ranking | None]

    @property
    def known(self) -> dict[str, Ranking]:
        return {condition: each for condition, each in self.rankings.items() if each}

    @property
    def first(self) -> Ranking:
        return next(iter(self.known.values()))

    @property
    def rivals(self) -> list[str]:
        """The designs' names, then the controls'."""
        arms = [a for r in self.known.values() for a in r.arms if a is not r.baseline]
        return list(dict.fromkeys(a.name for a in sorted(arms, key=lambda a: a.is_control)))

    def arms(self, name: str) -> dict[str, Arm]:
        return {c: arm for c, r in self.known.items() for arm in r.arms if arm.name == name}

    def verdicts(self, name: str) -> list[str]:
        """One for each condition."""
        arms, verdicts = self.arms(name), dict.fromkeys(self.rankings, "no result")
        for condition, ranking in self.known.items():
            if condition in arms:
                verdicts[condition] = ranking.verdict(arms[condition])
            elif name in ranking.failed:
                verdicts[condition] = "failed"
        return list(verdicts.values())

    def holds(self, name: str) -> bool:
        first, *others = set(self.verdicts(name))
        return first in RESOLVED and not others

    def summary(self, name: str) -> str:
        """A verdict that is open under one condition is not thereby shown to differ there."""
        if self.holds(name):
            return self.verdicts(name)[0]
        return "differs" if len({*self.verdicts(name)} & {*RESOLVED}) > 1 else "not shown"


def repeats(rankings: Sequence[Ranking]) -> list[Repeats]:
    """Of each group that has conditions, and a result under any."""
    main = {ranking.group: ranking for ranking in rankings if not ranking.apart}
    origins = {k: origin for r in main.values() for k, origin in r.design.conditions.items()}
    groups: dict[str, dict[str, Ranking | None]] = defaultdict(dict)
    for name, (group, condition) in origins.items():
        groups[group][condition] = main.get(name)
    found = []
    for group, under in groups.items():
        if known := [ranking for ranking in under.values() if ranking]:
            # Where the baseline has no result, another arm stands in, which is another question.
            planned = (r for r in known if r.baseline.name == r.design.baselines.get(r.group))
            baseline = next(planned, known[0]).baseline.name
            alike = {c: r if r and r.baseline.name == baseline else None for c, r in under.items()}
            found.append(Repeats(group, alike))
    return found


def mark(rankings: Sequence[Ranking]) -> None:
    for each in repeats(rankings):
        for name in each.rivals:
            for arm in each.arms(name).values():
                arm.under_all = each.summary(name)
