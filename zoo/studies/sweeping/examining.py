"""Check a study's exams before anything trains, and score a finished run's weights on them."""

import hashlib
import json
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from zoo import interop
from zoo.data.datamodule import TextData
from zoo.errors import ZooError, first_line
from zoo.storage.checkpoints import Checkpoint
from zoo.storage.records import Run
from zoo.studies.judging import exams
from zoo.studies.judging.exams import AtLength, Exam, HarnessTask
from zoo.studies.judging.ranking import better
from zoo.studies.sweeping.study import Study
from zoo.training import launch, machine, recipes, resolving
from zoo.training.recipes import Recipe
from zoo.training.settings import recipe_parser

# Taken from the study, not the checkpoint: a run may be scored on another machine than it trained
# on, and one of no steps saves none of its trainer's settings.
_FROM_THE_STUDY = (
    *("trainer.precision", "trainer.limit_val_batches", "trainer.limit_test_batches"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.enable_progress_bar", "data.micro_batch_size", "data.num_workers", "data.cache_dir"),
)


def planned(study: Study, runs: Sequence[Recipe], dry: bool) -> tuple[Exam, ...]:
    """For runs with these recipes. A dry run reads no corpus, but does load the tasks."""
    saves = all(recipe["trainer"]["enable_checkpointing"] is not False for recipe in runs)
    if (study.lengths or study.tasks) and not saves:
        raise ZooError("lengths and tasks score the saved weights, so checkpointing must be on.")
    at_lengths = exams.at_lengths(study.lengths, searches=bool(study.learning_rates))
    if not dry:
        for data in {json.dumps(recipe["data"]): recipe["data"] for recipe in runs}.values():
            for exam in at_lengths:
                _require_text(data, exam)
    tasks = [_described(task) for task in study.tasks]
    tags = [tag for task in tasks for tag in task.higher_is_better]
    if twice := [tag for tag in tags if tags.count(tag) > 1]:
        raise ZooError(f"tasks: two of them give {twice[0]}. Each needs a name of its own.")
    for task in tasks:
        if task.gives(study.metric):
            _require_fit_to_rank(study, task)
    return *at_lengths, *tasks


def _require_text(settings: Recipe, exam: AtLength) -> None:
    """A set that is too short would be scored at a length that it does not reach."""
    settings = settings | {"seq_len": exam.length}
    try:
        data = TextData(**settings)
        for name, split in data.prepared.splits.items():
            if name.startswith(f"{exam.split}/") and split.tokens <= exam.length:
                raise ZooError(f"the held-out set {name} has only {split.tokens:,} tokens.")
        getattr(data, f"{exam.split}_dataloader")()
    except ZooError as error:
        raise ZooError(f"lengths: {exam.length}: {error}") from error


def _require_fit_to_rank(study: Study, task: HarnessTask) -> None:
    metric = study.metric
    if study.learning_rates:
        raise ZooError(
            f"metric: with learning_rates, {metric} would both choose the rates and judge them. "
            "Rank by a score that has a test split."
        )
    if task.higher_is_better[metric] != (higher := better(metric) < 0):
        raise ZooError(
            f"metric: by its name, {metric} is better when {'higher' if higher else 'lower'}, "
            "and its task's higher_is_better does not say the same."
        )


def _described(task: HarnessTask) -> HarnessTask:
    from zoo.interop.harness_tasks import describe  # only this needs the harness

    found = describe(task.task)
    content = json.dumps([found.digest, task.limit, task.num_fewshot, task.seq_len])
    return replace(
        task,
        digest=hashlib.sha256(content.encode()).hexdigest()[:16],
        higher_is_better={_tag(*pair): higher for pair, higher in found.higher_is_better.items()},
        shown=tuple(_tag(*pair) for pair in found.outermost),
    )


def _tag(task: str, metric: str) -> str:
    return f"{exams.TASKS}{task}/{metric.removesuffix(',none')}"


def take(exam: Exam, run: Run, recipe: Recipe, decides: bool) -> None:
    """On every rank. A failure is only noted, unless the exam `decides` the study's verdicts."""
    try:
        _require_own_weights(run)
        if isinstance(exam, AtLength):
            outcome: dict[str, Any] = {"scores": _at_length(exam, run, recipe)}
        else:
            outcome = {"scores": _on_task(exam, run, recipe)}
    except Exception as error:
        ranks = recipe["trainer"]["devices"] * recipe["trainer"]["num_nodes"]
        if decides or (isinstance(exam, AtLength) and ranks > 1):  # other ranks may be waiting
            raise
        traceback.print_exc()
        kind = "" if isinstance(error, ZooError) else f"{type(error).__name__}: "
        outcome = {"error": f"{kind}{first_line(error)}"}
    rank_zero_only(exams.write)(run.logs, run.record() or {}, exam.key, **outcome)


def _require_own_weights(run: Run) -> None:
    checkpoint, record = Checkpoint(run.last), run.record() or {}
    stored = checkpoint.header["record"]  # a run of no steps saves none
    same_run = stored["id"] == record["id"] if stored else not record["step"]
    if not same_run or checkpoint.step != record["step"]:
        raise ZooError(f"{run.last} does not hold the weights that this run ended with.")


def _at_length(exam: AtLength, run: Run, recipe: Recipe) -> dict[str, float]:
    """As `zoo validate` or `zoo test` does."""
    command = "validate" if exam.split == "val" else "test"
    settings = {key: value for key, value in recipes.leaves(recipe) if key in _FROM_THE_STUDY}
    settings |= {"ckpt_path": str(run.last), "data.seq_len": exam.length}
    request = resolving.resolve(command, recipe_parser().overlays([recipes.literal(settings)]))
    return exam.renamed(launch.score_resolved(command, request))


@rank_zero_only
def _on_task(task: HarnessTask, run: Run, recipe: Recipe) -> dict[str, float]:
    """As `zoo eval` does, but in float32 on any device."""
    from zoo.interop.harness import run_tasks

    if _described(task).digest != task.digest:
        raise ZooError(f"{task.task} has changed since the sweep began.")
    on_gpu = machine.device_type(recipe["trainer"]["accelerator"]) == "cuda"
    model = interop.load(run.last, device="cuda" if on_gpu else "cpu")
    length = task.seq_len or recipe["data"]["seq_len"]
    results = run_tasks(model, [task.task], length, num_fewshot=task.num_fewshot, limit=task.limit)
    found = {_tag(name, key): value for name, own in results.items() for key, value in own.items()}
    # One that the harness promised and did not give must not pass for one that is still to come.
    scores = {tag: float(found.get(tag, "nan")) for tag in task.higher_is_better}
    counts = {name: own["sample_len"] for name, own in results.items() if "sample_len" in own}
    return scores | {exams.examples_tag(_tag(name, "")): count for name, count in counts.items()}
