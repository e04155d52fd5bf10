"""Find a harness task's metrics and a digest of its content, without running a model."""

import hashlib
import inspect
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from zoo.interop import harness

Score = tuple[str, str]  # a task's or a group's name, and `METRIC,FILTER`


class Description(NamedTuple):
    """What a task, or a group of tasks, will measure.

    Attributes:
        digest: Covers the settings, the examples, and the code that scores them.
        higher_is_better: For each score that it gives. None if the harness does not know.
        outermost: The scores of tasks and groups that no other group sums up.
    """

    digest: str
    higher_is_better: dict[Score, bool | None]
    outermost: list[Score]


def describe(task: str) -> Description:
    """A task is one of the harness's names, or a YAML file. This loads its data."""
    with harness.as_zoo_errors([task]):
        loaded = harness.task_manager([task]).load([task])
    scores = {
        (name, f"{metric},{ensemble.name}"): higher
        for name, each in loaded["tasks"].items()
        for metric, higher in each.higher_is_better().items()
        for ensemble in each._filters
    }
    own, summed = dict(scores), set[str]()
    for name, group in loaded["groups"].items():
        members = {each.task_name for each in group.get_all_tasks()}
        for aggregate in group.aggregate_metric_list or ():
            summed |= members | {each.name for each in group.get_all_groups()}
            for (member, key), higher in own.items():
                metric, _, ensemble = key.partition(",")
                wanted = aggregate.filter_list is None or ensemble in aggregate.filter_list
                if member in members and metric == aggregate.metric and wanted:
                    members_agree = scores.get((name, key), higher) == higher
                    scores[name, key] = higher if members_agree else None
    digest = hashlib.sha256(version("lm_eval").encode() + Path(harness.__file__).read_bytes())
    for part in _parts(loaded):
        digest.update(json.dumps(part, default=_by_content).encode())
    return Description(digest.hexdigest(), scores, [s for s in scores if s[0] not in summed])


def _parts(loaded: dict[str, Any]) -> Iterator[Any]:
    for name, group in sorted(loaded["groups"].items()):
        yield name, group.child_names, [vars(each) for each in group.aggregate_metric_list or ()]
    for _, task in sorted(loaded["tasks"].items()):
        yield task.config.to_dict(keep_callable=True)
        for split, examples in sorted(task.dataset.items()):
            yield split
            yield from examples


def _by_content(value: Any) -> str:
    """A function counts by its whole file, which holds its helpers too."""
    function = getattr(value, "func", value)  # of a partial
    if inspect.isfunction(function) and (file := Path(function.__code__.co_filename)).is_file():
        return function.__qualname__ + hashlib.sha256(file.read_bytes()).hexdigest()
    return repr(value)
