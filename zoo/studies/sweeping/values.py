"""The names of the values that a study may rank by and draw, checked before any run starts."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from zoo.errors import ZooError, suggest
from zoo.studies.judging.exams import AtLength, Exam, is_further
from zoo.studies.judging.results import on_split, position_tags
from zoo.studies.reporting.layout import Panel
from zoo.studies.sweeping.study import Study
from zoo.training import recipes

if TYPE_CHECKING:
    from zoo.training.experiment import Experiment

COSTS = (
    *("parameters", "total_parameters", "table_parameters", "attention_parameters"),
    *("cache_per_token", "cache_bytes", "cache_per_device", "cache_bytes_per_device"),
    *("flops", "dense_flops", "flops_per_token", "dense_flops_per_token"),
    *("attended_share", "tokens", "decode_tokens_per_s"),
)
_TRAINING_TAGS = (
    *("train/loss", "train/lr", "train/grad_norm", "train/tokens", "train/passes"),
    *("perf/tokens_per_s", "perf/utilisation", "perf/peak_memory_gib"),
)


def require_known(
    study: Study, tags: Collection[str], settings: Collection[str], exams: Iterable[Exam] = ()
) -> None:
    """Refuse a metric or a panel's value that no run of the study will have.

    Args:
        study: Its panels' keys, arms and groups were checked when it was read.
        tags: The scalars that the runs will log, and those that testing them would give.
            `*` stands for any text that cannot be known yet.
        settings: The runs' numeric settings.
        exams: They give further scores, which have no curves.
    """
    curves = [tag for tag in tags if not _is_of_test(tag)]
    scores = [*(tags if study.learning_rates else curves)]  # only a search scores the test text
    for exam in exams:
        scores += (
            exam.renamed(dict.fromkeys(tags))
            if isinstance(exam, AtLength)
            else exam.higher_is_better
        )
    if study.learning_rates:
        for split in ("val", "test"):
            _require("metric", on_split(split, study.metric), scores)
    else:
        _require("metric", study.metric, scores)
    for name, panels in study.figures.items():
        for panel in (Panel(**given) for given in panels):
            where = f"figures: {name}"
            if panel.kind == "curves":
                _require(f"{where}: y", panel.y, curves)
            elif panel.kind == "points":
                _require(f"{where}: x", panel.x, scores, [*COSTS, *settings])
                _require(f"{where}: y", panel.y, scores, [*COSTS, *settings])
            elif panel.kind == "published":
                _require(f"{where}: y", panel.y, {*tags, *scores}, [*COSTS, *settings])
            elif panel.kind == "lengths" and not study.lengths:
                raise ZooError(f"{where}: a lengths panel needs the study's lengths.")
            elif panel.kind == "rates" and not study.learning_rates:
                raise ZooError(f"{where}: a rates panel needs the study's learning_rates.")


def offered(experiments: Iterable["Experiment"], dry: bool) -> tuple[set[str], set[str]]:
    """The tags and the settings for `require_known`. A dry run reads no data."""
    tags, settings = set(_TRAINING_TAGS), set()
    for experiment in experiments:
        tags |= _held_out_tags(experiment, "val", dry) | _held_out_tags(experiment, "test", dry)
        if experiment.recipe["trainer"]["callbacks"]:
            tags.add("*")
        for recipe in (experiment.recipe, {"model": experiment.sized(256).to_dict()}):
            settings |= {k for k, value in recipes.leaves(recipe) if isinstance(value, int | float)}
    return tags, settings


def _held_out_tags(experiment: "Experiment", split: str, dry: bool) -> set[str]:
    data = experiment.recipe["data"]
    paths = data["path"] if isinstance(data["path"], list) else [data["path"]]
    probe = any(str(path).startswith("probe:") for path in paths)
    if dry and not probe and not isinstance(data[split], dict):
        sets = ["*"]
    else:
        names = data[split] if dry and not probe else getattr(experiment.data, f"{split}_names")
        sets = list(names) if len(names) > 1 else []
    scores = ["loss", "perplexity", "bits_per_byte", *(["accuracy"] if probe else [])]
    prefixes = [split, *(f"{split}/{name}" for name in sets)]
    by_position = {on_split(split, tag) for tag in position_tags(data["seq_len"])}
    return {f"{prefix}/{score}" for prefix in prefixes for score in scores} | by_position


def _require(where: str, name: str, tags: Collection[str], others: Collection[str] = ()) -> None:
    if name in tags or name in others:
        return
    patterns = [tag for tag in tags if "*" in tag and is_further(tag) == is_further(name)]
    could_be_logged = name not in COSTS and name.partition(".")[0] not in recipes.SECTIONS
    if could_be_logged and any(fnmatchcase(name, pattern) for pattern in patterns):
        return
    what = "a number that the runs have" if others else "a scalar that the runs log"
    known = {each for each in (*tags, *others) if "*" not in each}
    hint = suggest(name, known)
    if _is_of_test(name) and not any(map(_is_of_test, tags)):
        hint = "Only a study with learning_rates scores the test text, and only at the end."
    elif is_further(name) and not any(map(is_further, tags)):
        hint = "Such scores come from a study's lengths and tasks, and have no curves."
    raise ZooError(f"{where}: '{name}' is not {what}. {hint}")


def _is_of_test(tag: str) -> bool:
    return on_split("val", tag) != tag
