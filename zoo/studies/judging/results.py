"""Find runs under folders, and read what they recorded."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.registered import entries_of, used_by
from zoo.storage.records import POSITION_RANGES, RECORD, read_metrics, read_record
from zoo.studies.judging import exams
from zoo.training import recipes

MANIFEST, ERROR, SERVING = "study.json", "error.txt", "serving.json"
BLOCK_LOCAL, WINDOW_LOCAL, STARVED = "block-local", "window-local", "starved-cache"
CONTROLS = BLOCK_LOCAL, WINDOW_LOCAL, STARVED
CACHE_BYTES = 2  # per number, as served in half precision


@dataclass(frozen=True)
class Design:
    """A study as its sweep describes it to reports. It is stored as the manifest, `study.json`.

    Attributes:
        runs: Each current run's group and arm, by folder.
        kept: For each run that was kept although out of date, the code that it stands in for.
        earlier: The design that this one replaces, which is reported until these runs have ended.
        waiting: In that earlier design, what to say of this one.
        conditions: For each group that repeats another under a condition, the names of both.
        starved: Whether it adds the control with a starved cache.
        tasks: For each harness task's key, the tags that a report shows.
        searching: Whether the search for learning rates has yet to end.
        unpicked: For each group, the number of arms outside the folders that are compared.
    """

    name: str = "Comparison"
    question: str = ""
    axes: list[str] = field(default_factory=list)
    baselines: dict[str, str] = field(default_factory=dict)
    learning_rates: list[float] = field(default_factory=list)
    metric: str = "val/loss"
    smallest_difference: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    runs: dict[str, list[str]] = field(default_factory=dict)
    kept: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    earlier: dict[str, Any] | None = None
    waiting: str = ""
    conditions: dict[str, list[str]] = field(default_factory=dict)
    starved: bool = False
    lengths: list[int] = field(default_factory=list)
    tasks: dict[str, list[str]] = field(default_factory=dict)
    searching: bool = False
    unpicked: dict[str, int] = field(default_factory=dict)

    @property
    def ranked_by(self) -> str:
        """A search flatters the validation scores that chose its rates."""
        return on_split("test", self.metric) if self.learning_rates else self.metric

    @property
    def exam_keys(self) -> list[str]:
        at_lengths = exams.at_lengths(self.lengths, searches=bool(self.learning_rates))
        return [*(exam.key for exam in at_lengths), *self.tasks]

    def exam_of(self, tag: str) -> str:
        """The key of the exam that gives a further score."""
        tasks = (key for key, shown in self.tasks.items() if tag in shown)
        return next(tasks, tag.partition("/")[0])


def require_smallest_difference(value: float | None) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ZooError(f"smallest_difference must be a number above 0, not {value!r}.")


def on_split(split: str, tag: str) -> str:
    """The same score, of the `val` or the `test` text."""
    return re.sub(r"^(val|test)(?=/|_by_position/|_at_\d+/)", split, tag)


def position_tags(seq_len: int) -> list[str]:
    """Of the validation loss in each sixteenth of a sequence."""
    digits, spans = len(str(seq_len - 1)), np.array_split(np.arange(seq_len), POSITION_RANGES)
    return [f"val_by_position/{s[0]:0{digits}}-{s[-1]:0{digits}}" for s in spans if len(s)]


def depends_on_seed(recipe: Mapping[str, Any]) -> bool:
    """Whether anything in such a run is random."""
    return recipe["trainer"]["max_steps"] > 0 or recipe["convert"]["tokens"] is not None


def reads_only_its_own_block(architecture: Mapping[str, Any]) -> bool:
    """In every layer, and throughout training."""
    routing = architecture["routing"] or {}
    by_layer = any("routing" in entry for entry in entries_of(architecture))
    exceptions = by_layer or routing.get("full_layers") or routing.get("full_after")
    return routing.get("top_k") == 1 and not exceptions


def training_flops(
    cost: Mapping[str, Any], routing: Mapping[str, Any] | None, tokens: int, planned: int = 0
) -> float:
    """Of the first `tokens` of a run of `planned` tokens, whose end may use full attention."""
    routed = min(tokens, (planned or tokens) * ((routing or {}).get("full_after") or 1.0))
    return routed * cost["flops_per_token"] + (tokens - routed) * cost["dense_flops_per_token"]


@dataclass(eq=False)
class RecordedRun:
    """One run. Its record is empty if it has not started. Its design is its own study's."""

    folder: Path
    name: str
    record: dict[str, Any]
    group: str = ""
    arm: str = ""
    design: Design = field(default_factory=Design)

    @property
    def loose(self) -> bool:
        """Whether no study asks for it."""
        return not self.design.runs

    @property
    def seed(self) -> int:
        if not self.record:
            return int(self.folder.parent.name.removeprefix("seed-"))
        return self.record["recipe"]["seed_everything"]

    @property
    def rate(self) -> float:
        return self.number("optimizer.lr")

    @cached_property
    def error(self) -> str:
        file = self.folder / ERROR
        return file.read_text(encoding="utf-8") if file.exists() else ""

    @property
    def status(self) -> str:
        return "failed" if self.error else self.record.get("status", "not started")

    @property
    def failure(self) -> str:
        """How it failed, if it did. A score that is not finite is a failure too."""
        if self.status == "failed":
            return f"failed. {self.error}".strip()
        for tag in ("val/loss", self.design.metric, self.design.ranked_by):
            if self.record and tag in self.facts and not math.isfinite(self.number(tag)):
                return f"failed. Its {tag} is not finite."
        return ""

    @property
    def diverged(self) -> bool:
        """Unlike a crash, such as for want of memory, this says something about its settings."""
        return bool(self.failure) and (not self.error or "not finite" in self.error)

    @property
    def is_control(self) -> bool:
        return self.is_starved or self.is_block_local or self.is_window_local

    @property
    def is_starved(self) -> bool:
        """Its study's control for caches. A report may add to an arm's name, after a comma."""
        return self.design.starved and self.arm.partition(", ")[0] == STARVED

    @property
    def is_window_local(self) -> bool:
        return not self.loose and self.arm.partition(", ")[0] == WINDOW_LOCAL

    @property
    def is_block_local(self) -> bool:
        """Whether it reads only its own block, in every layer and throughout training."""
        if not self.record:
            return self.arm == BLOCK_LOCAL
        return reads_only_its_own_block(self.record["architecture"])

    @property
    def trained(self) -> bool:
        return self.record["recipe"]["trainer"]["max_steps"] > 0

    @property
    def variants(self) -> tuple[str, ...]:
        """The names of its layers' variants."""
        keys = used_by(self.record["architecture"])
        return tuple(key.name for key in keys if key.kind == "attention")

    @property
    def tokens_per_step(self) -> int:
        data = self.record["recipe"]["data"]
        return data["batch_size"] * data["seq_len"]

    @cached_property
    def metrics(self) -> list[dict[str, float]]:
        try:
            return read_metrics(self.folder)
        except ValueError as error:
            raise ZooError(f"The metrics in {self.folder} are damaged.") from error

    @cached_property
    def logged(self) -> dict[int, dict[str, float]]:
        """The scalars of each step, which may be spread over several lines."""
        steps: dict[int, dict[str, float]] = {}
        for line in self.metrics:
            steps.setdefault(int(line["step"]), {}).update(line)
        return dict(sorted(steps.items()))

    def curve(self, tag: str) -> dict[int, float]:
        """A logged scalar, by tokens seen."""
        size = self.tokens_per_step
        return {step * size: line[tag] for step, line in self.logged.items() if tag in line}

    def flops(self, tokens: int) -> float:
        """Spent on its first so many tokens."""
        record = self.record
        planned = record["recipe"]["trainer"]["max_steps"] * self.tokens_per_step
        return training_flops(record["cost"], record["architecture"]["routing"], tokens, planned)

    @cached_property
    def exams(self) -> dict[str, dict[str, Any]]:
        """By key, its outcome in each of those that its study now asks for."""
        return {key: exams.read(self.folder, self.record, key) for key in self.design.exam_keys}

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Every setting, cost and latest scalar, by the name that tables and figures use."""
        record, cost = self.record, self.record["cost"]
        architecture, serving = record["architecture"], self.folder / SERVING
        tokens = max(self.curve("val/loss"), default=record["step"] * self.tokens_per_step)
        so_far = (at for step, at in self.logged.items() if step * self.tokens_per_step <= tokens)
        cache = {"cache_bytes": cost["cache_per_token"] * CACHE_BYTES}
        if "sequence_cache_bytes" in cost:
            cache["cache_bytes"] = (
                cost["sequence_cache_bytes"] / record["recipe"]["data"]["seq_len"]
            )
        served = json.loads(serving.read_bytes()) if serving.exists() else {}
        if numbers := served.get("cache_per_device"):
            served.setdefault("cache_bytes_per_device", numbers * CACHE_BYTES)
        if not record["decodes"]:  # what it keeps is not enough to generate from
            cache = dict.fromkeys(("cache_bytes", "cache_per_token", "cache_per_device"), math.nan)
            cache["cache_bytes_per_device"] = math.nan
        return {
            # The record's results lack what a user's callback logs.
            **{tag: value for scalars in so_far for tag, value in scalars.items()},
            **dict(recipes.leaves(record["recipe"])),
            **dict(recipes.leaves({"model": architecture})),
            **cost,
            **record["results"],
            **served,
            **{k: v for exam in self.exams.values() for k, v in exam.get("scores", {}).items()},
            "tokens": tokens,
            "total_parameters": cost["parameters"] + cost["table_parameters"],
            **cache,
            "flops": self.flops(tokens),
            "dense_flops": cost["dense_flops_per_token"] * tokens,
        }

    def number(self, key: str) -> float:
        value = self.facts.get(key) if self.record else None
        return value if isinstance(value, int | float) else math.nan


def find(folders: Iterable[str | Path]) -> list[RecordedRun]:
    """The runs at or below the folders. Of a sweep's, only those that its study now asks for."""
    found: dict[Path, RecordedRun] = {}
    homes: dict[Path, Path] = {}  # of each run that a study asks for, that study's folder
    for given in folders:
        folder = Path(given).expanduser().resolve()
        above = (parent / MANIFEST for parent in folder.parents)
        manifests = [*filter(Path.is_file, above), *sorted(folder.rglob(MANIFEST))]
        studies = {f.parent: design for f in manifests if (design := reported_design(f.parent))}
        here = {}
        for home, design in studies.items():
            for name, (group, arm) in design.runs.items():
                if (logs := home / name).is_relative_to(folder):
                    here[logs], homes[logs] = RecordedRun(logs, name, {}, group, arm, design), home
        for logs in sorted(file.parent for file in folder.rglob(RECORD)):
            if logs in here:
                _read(here[logs])
            elif logs == folder or studies.keys().isdisjoint(logs.parents):
                record = read_record(logs)
                here[logs] = RecordedRun(logs, f"{record['name']}/{logs.name}", record)
        if not here:
            raise ZooError(f"There is no run in {given}. `zoo fit` writes them under logs/.")
        found |= here
    for logs, home, run in _controls_left_out(found, homes):
        found[logs], homes[logs] = run, home
    for home in set(homes.values()):
        _count_unpicked([found[logs] for logs in homes if homes[logs] == home])
    if len(set(homes.values())) > 1:
        common = os.path.commonpath([home.parent for home in homes.values()])
        for logs, home in homes.items():
            _name_after_study(found[logs], home.relative_to(common))
    return list(found.values())


def _read(run: RecordedRun) -> None:
    """Give a study's run its record, if it has started."""
    if (run.folder / RECORD).exists():
        run.record = read_record(run.folder) | run.design.kept.get(run.name, {})


def _controls_left_out(
    found: Mapping[Path, RecordedRun], homes: Mapping[Path, Path]
) -> list[tuple[Path, Path, RecordedRun]]:
    """Of each group whose picked arms have a rival. Verdicts must not escape the controls."""
    picked: dict[tuple[Path, str], dict[str, Design]] = defaultdict(dict)
    for logs, home in homes.items():
        picked[home, found[logs].group][found[logs].arm] = found[logs].design
    controls, any_loose = [], any(run.loose for run in found.values())
    for (home, group), arms in picked.items():
        design, *others = arms.values()
        if not (others or (any_loose and not group)):  # loose runs join only an ungrouped study
            continue
        for name, place in design.runs.items():
            if place[0] == group and place[1] in CONTROLS and (logs := home / name) not in found:
                _read(run := RecordedRun(logs, name, {}, group, place[1], design))
                controls.append((logs, home, run))
    return controls


def _count_unpicked(runs: Sequence[RecordedRun]) -> None:
    """Of one study. Picking its best-looking arm must not narrow that arm's interval."""
    planned = {(group, arm) for group, arm in runs[0].design.runs.values()}
    counts = Counter(group for group, _ in planned - {(run.group, run.arm) for run in runs})
    for run in runs:
        run.design = replace(run.design, unpicked=dict(counts))


def _name_after_study(run: RecordedRun, study: Path) -> None:
    """So that the groups of several studies stay apart."""
    baselines = {(study / group).as_posix(): arm for group, arm in run.design.baselines.items()}
    conditions = {
        (study / name).as_posix(): [(study / group).as_posix(), condition]
        for name, (group, condition) in run.design.conditions.items()
    }
    unpicked = {(study / group).as_posix(): n for group, n in run.design.unpicked.items()}
    run.design = replace(run.design, baselines=baselines, conditions=conditions, unpicked=unpicked)
    run.name, run.group = (study / run.name).as_posix(), (study / run.group).as_posix()


def reported_design(home: Path) -> Design | None:
    """The manifest that a report follows. None if it is missing, or another program's file."""
    try:
        design = Design(**json.loads((home / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    if design.earlier is not None:
        ended = sum(status_in(home / name) in ("finished", "failed") for name in design.runs)
        if ended < len(design.runs):
            waiting = (
                f"This is {design.name} as it was before it changed. Of its present "
                f"{len(design.runs)} runs, {ended} have ended."
            )
            return replace(Design(**design.earlier), waiting=waiting)
    return replace(design, earlier=None)


def status_in(logs: Path) -> str:
    return RecordedRun(logs, "", read_record(logs) if (logs / RECORD).exists() else {}).status
