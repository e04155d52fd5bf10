"""Exams give the further scores of a finished run: at other lengths, and on harness tasks.

Each run keeps a file for each exam. It is named after all that the exam depends on, and says which
training it is of, so nothing else can be taken for it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.files import atomic

FOLDER, TASKS = "scores", "task/"
_LEAST = {"limit": 1, "num_fewshot": 0, "seq_len": 2}


@dataclass(frozen=True)
class AtLength:
    """The `val` or the `test` text, in sequences of another length."""

    split: str
    length: int

    @property
    def key(self) -> str:
        return f"{self.split}_at_{self.length}"

    def gives(self, tag: str) -> bool:
        return tag.startswith(f"{self.key}/")

    def renamed(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """`val/loss` becomes `val_at_512/loss`. What is not a score of the split is left out."""
        own = (tag for tag in scores if tag.startswith(f"{self.split}/"))
        return {self.key + tag.removeprefix(self.split): scores[tag] for tag in own}


@dataclass(frozen=True)
class HarnessTask:
    """Planning adds the last three fields.

    Attributes:
        task: One of the harness's names, or a file.
        digest: Of its settings, its examples and the code that scores them.
        higher_is_better: For each of its tags, if the harness knows.
        shown: The tags for a report's table. A group's stand for those of its members.
    """

    task: str
    limit: int | None = None
    num_fewshot: int | None = None
    seq_len: int | None = None
    digest: str = ""
    higher_is_better: dict[str, bool | None] = field(default_factory=dict)
    shown: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"task-{self.digest}"

    def gives(self, tag: str) -> bool:
        return tag in self.higher_is_better


Exam = AtLength | HarnessTask


def at_lengths(lengths: Sequence[int], searches: bool) -> list[AtLength]:
    """A search chooses its rates on the validation text, and reports on the test text."""
    splits = ("val", "test") if searches else ("val",)
    return [AtLength(split, length) for length in lengths for split in splits]


def checked_tasks(given: list[Any], folder: Path) -> list[HarnessTask]:
    """From a study's `tasks`. Files are relative to its folder."""
    tasks = []
    for entry in given:
        options = dict(entry) if isinstance(entry, dict) else {"task": entry}
        if not isinstance(name := options.pop("task", None), str) or not name:
            raise ZooError(
                f"tasks: {entry!r} is neither a name nor such as {{task: piqa, limit: 100}}."
            )
        for key, value in options.items():
            if key not in _LEAST:
                raise ZooError(f"tasks: '{key}' is not a task's key. {suggest(str(key), _LEAST)}")
            if type(value) is not int or value < _LEAST[key]:
                raise ZooError(
                    f"tasks: {key} must be a whole number from {_LEAST[key]}, not {value!r}."
                )
        file = folder / Path(name).expanduser()
        tasks.append(HarnessTask(str(file.resolve()) if file.is_file() else name, **options))
    return tasks


def is_further(tag: str) -> bool:
    """Whether an exam gives it. Such a score has no curve."""
    return tag.startswith(TASKS) or bool(re.match(r"(val|test)_at_\d+/", tag))


def is_task_loss(tag: str) -> bool:
    """Whether lower is better. Planning checks this against the harness for a study's metric."""
    metric = tag.rpartition("/")[2].partition(",")[0]
    return bool(re.search(r"perplexity|bits_per_byte|brier|loss|error|^[twc]er$", metric))


def is_task_accuracy(tag: str) -> bool:
    return bool(re.fullmatch(rf"{TASKS}.*/(acc\w*|exact_match|em|f1)(,.*)?", tag))


def examples_tag(tag: str) -> str:
    """The tag that holds the number of examples behind a task's score."""
    return f"{tag.rpartition('/')[0]}/examples"


def step_of(tag: str, scores: Mapping[str, Any]) -> float:
    """What one example adds to a task's accuracy. Any other score has no steps."""
    examples = scores.get(examples_tag(tag)) if is_task_accuracy(tag) else None
    return 1 / examples if examples else 0.0


def training_of(record: Mapping[str, Any]) -> list[Any]:
    """What tells a run's final weights from any others that its folder has held."""
    return [record.get("id"), record["step"], repr(record["results"].get("val/loss"))]


def read(logs: Path, record: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Its `scores` or its `error`. Empty if the run, as it is now, has not taken the exam."""
    try:
        kept = json.loads((logs / FOLDER / f"{key}.json").read_bytes())
    except (FileNotFoundError, ValueError):  # a damaged file is scored again
        return {}
    return kept if isinstance(kept, dict) and kept.get("of") == training_of(record) else {}


def write(logs: Path, record: Mapping[str, Any], key: str, **outcome: Any) -> None:
    with atomic(logs / FOLDER / f"{key}.json") as file:
        file.write(json.dumps({"of": training_of(record), **outcome}, indent=2).encode())
