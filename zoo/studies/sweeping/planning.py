"""From a study to its runs, each checked and costed before any starts."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from zoo import attention
from zoo.attention import registry
from zoo.attention.sizes import key_heads, multiple_of_8
from zoo.data.datamodule import TextData
from zoo.errors import ZooError, warn_once
from zoo.model.checking.soundness import require_for_scores
from zoo.model.measuring.cost import Cost, without_weights
from zoo.model.optimizers import unsaid_divisions
from zoo.registered import entries_of
from zoo.storage.records import RECORD, read_record
from zoo.studies.judging import fairness
from zoo.studies.judging.exams import Exam
from zoo.studies.judging.results import (
    BLOCK_LOCAL,
    CONTROLS,
    STARVED,
    WINDOW_LOCAL,
    depends_on_seed,
    reported_design,
    training_flops,
)
from zoo.studies.reporting.names import as_folder
from zoo.studies.sweeping import conditions, controls, equal_cache, examining, values
from zoo.studies.sweeping.study import Group, Study
from zoo.training import code, converted, identity, machine, recipes, resolving, scoring
from zoo.training.experiment import Experiment
from zoo.training.parcels import Parcel
from zoo.training.recipes import Recipe
from zoo.training.settings import recipe_parser

ASSUMED_VOCABULARY = 50_257
ASSUMED_FLOPS_PER_S = {"cpu": 5e10, "cuda": 4e14}  # one core; one H100


@dataclass(frozen=True)
class RunPlan:
    """One run of a study, checked and costed.

    Attributes:
        facts: The part of its record that gives its identity, as `Experiment.facts`.
        plugins: What its worker's process needs to find the user's variants.
    """

    group: str
    arm: str
    recipe: Recipe
    cost: Cost
    facts: Recipe
    plugins: Parcel
    exams: tuple[Exam, ...] = ()
    metric: str = "val/loss"

    @property
    def root(self) -> Path:
        return _root(self.recipe)

    @property
    def seed(self) -> int:
        return self.recipe["seed_everything"]

    @property
    def rate(self) -> float:
        return self.recipe["optimizer"]["lr"]

    def with_seed(self, seed: int) -> "RunPlan":
        arm = self.recipe["name"].rpartition("/")[0]
        recipe = self.recipe | {"seed_everything": seed, "name": f"{arm}/seed-{seed}"}
        return replace(self, recipe=recipe, facts=self.facts | {"recipe": recipe})

    @property
    def tokens(self) -> int:
        data = self.recipe["data"]
        return self.recipe["trainer"]["max_steps"] * data["batch_size"] * data["seq_len"]

    @property
    def flops(self) -> float:
        return training_flops(asdict(self.cost), self.recipe["model"]["routing"], self.tokens)

    @property
    def cache_bytes(self) -> float:
        """Per token."""
        return self.cost.sequence_cache_bytes / self.recipe["data"]["seq_len"]

    @property
    def device(self) -> str:
        return machine.device_type(self.recipe["trainer"]["accelerator"])

    @property
    def devices(self) -> int:
        """On each node."""
        return self.recipe["trainer"]["devices"]

    @property
    def device_seconds(self) -> float:
        """A conversion runs the original forward, and trains about a third of the new model."""
        converting = (self.recipe["convert"]["tokens"] or 0) * self.cost.flops_per_token * 2 / 3
        return (self.flops + converting) / ASSUMED_FLOPS_PER_S[self.device]

    def disk(self, keep_optimizer: bool) -> int:
        """Bytes: float32 weights, and at most two moments for each."""
        size = 4 * (self.cost.parameters + self.cost.table_parameters)
        if not self.tokens:
            return size
        every = self.recipe["checkpoint"]["every_steps"]
        numbered = self.recipe["trainer"]["max_steps"] // every if every else 0
        if self.recipe["optimizer"]["cooldown"] is not None:  # it saves as the cooldown starts
            numbered += 1
        return size * (3 * numbered + (3 if keep_optimizer else 1))


def plan_runs(
    study: Study, overrides: Sequence[Recipe] = (), flags: Sequence[str] = (), dry: bool = False
) -> list[RunPlan]:
    """Every run that the study lists, seed by seed, so that a sweep that is cut short has pairs."""
    for axis in study.axes:
        recipe_parser().checked({axis: None}, "axes")
    planner = _Planner(study, overrides, flags, dry)
    planned = [plan for group in study.groups for plan in planner.group(group)]
    if len({plan.recipe["trainer"]["default_root_dir"] for plan in planned}) > 1:
        raise ZooError("trainer.default_root_dir must be the same for all of a study's runs.")
    if len({plan.device for plan in planned}) > 1:
        raise ZooError("trainer.accelerator must be the same for all of a study's runs.")
    conditions.require_distinct(planned, study.origins, {g.name: g.baseline for g in study.groups})
    exams = examining.planned(study, [plan.recipe for plan in planned], dry)
    planned = [replace(plan, exams=exams, metric=study.metric) for plan in planned]
    offered = values.offered(planner.experiments.values(), dry)
    values.require_known(study, *offered, exams)
    return [
        plan.with_seed(seed)
        for seed in study.seeds
        for plan in planned
        if seed == study.seeds[0] or depends_on_seed(plan.recipe)
    ]


def folder_of(study: Study, recipe: Recipe) -> Path:
    return _root(recipe) / "logs" / as_folder(study.name)


def _root(recipe: Recipe) -> Path:
    return Path(recipe["trainer"]["default_root_dir"] or ".").expanduser()


class _Planner:
    def __init__(
        self, study: Study, overrides: Sequence[Recipe], flags: Sequence[str], dry: bool
    ) -> None:
        self.study, self.overrides, self.flags, self.dry = study, overrides, flags, dry
        self.experiments: dict[tuple[str, str], Experiment] = {}  # the latest of each group and arm
        # The digests of stored models, taken once each.
        self.starts: dict[str | None, str | None] = {}
        self.teachers: dict[str | None, str | None] = {}
        first = study.groups[0]
        folder = folder_of(
            study,
            recipes.interpolate(
                recipes.merge(
                    [recipe_parser().defaults, *first.base, *first.arms[first.baseline], *overrides]
                )
            ),
        )
        self.has_runs = folder.exists()
        self.split_rules = self._split_rules(folder, [*first.base, *first.arms[first.baseline]])

    def group(self, group: Group) -> list[RunPlan]:
        """A plan for each arm and rate. The baseline's come first, as others are matched to it."""
        seen: dict[str, str] = {}
        stacks, planned = _with_base_options(group), list[RunPlan]()
        for arm in sorted(group.arms, key=lambda arm: arm != group.baseline):
            for rate in [{"optimizer.lr": lr} for lr in self.study.learning_rates] or [{}]:
                parts = [self.study.name, group.name, arm, *(f"lr={lr}" for lr in rate.values())]
                name = "/".join(map(as_folder, filter(None, parts)))
                try:
                    overlays = [self.split_rules, *stacks[arm], rate, *self.overrides]
                    recipe = _resolved(overlays, self.flags) | {"name": f"{name}/seed-0"}
                    plan = self._matched(group, arm, recipe, planned)
                except ZooError as error:
                    raise ZooError(f"{name}: {error}") from error
                settings = json.dumps(identity.settings(plan.recipe), sort_keys=True)
                if (twin := seen.setdefault(settings, name)) != name:
                    raise ZooError(
                        f"{twin} and {name} are the same run. Does a flag override both?"
                    )
                planned.append(plan)
        for plan in planned:
            _require_comparable(plan, planned[0], self.study.all_axes)
        _note_if_gqa_is_mqa([self.experiments[group.name, arm] for arm in group.arms])
        _require_equal_muon([self.experiments[group.name, arm] for arm in group.arms])
        return planned

    def _matched(self, group: Group, arm: str, recipe: Recipe, earlier: list[RunPlan]) -> RunPlan:
        """Sized as `match` and `starved` ask, against the group's `earlier` plans."""
        if self.study.match == "cache" and arm not in (group.baseline, *CONTROLS):
            recipe = equal_cache.matched(recipe, earlier[0].cache_bytes)
        plan, starved = self._costed(group.name, arm, recipe), group.starved and arm == STARVED
        while starved and (patch := controls.narrower(plan, earlier)):
            plan = self._costed(group.name, arm, recipes.merge([plan.recipe, patch]))
        if arm != group.baseline and (patch := self._matching(plan, earlier[0])):
            plan = self._costed(group.name, arm, recipes.merge([plan.recipe, patch]))
        if starved:  # the last arm, so all the designs are known
            controls.require_starved(plan, earlier, earlier[0])
        experiment = self.experiments[group.name, arm]
        if group.block_local and arm == BLOCK_LOCAL:
            controls.require_block_local(experiment.architecture.to_dict())
        if arm == WINDOW_LOCAL:
            controls.require_window_local(experiment.architecture, plan, earlier[0])
        return plan

    def _matching(self, plan: RunPlan, baseline: RunPlan) -> Recipe:
        """The setting that gives an arm its baseline's training FLOPs or parameters."""
        model, steps = plan.recipe["model"], plan.recipe["trainer"]["max_steps"]
        if self.study.match == "flops":
            return {"trainer.max_steps": max(1, round(steps * baseline.flops / plan.flops))}
        if self.study.match in ("parameters", "cache"):
            missing = baseline.cost.parameters - plan.cost.parameters
            width = self.experiments[plan.group, plan.arm].sized(256).ffn_dim
            matched = int(width) + missing / (3 * model["d_model"] * model["n_layers"])
            if matched < 4:
                raise ZooError("no ffn_dim is small enough to match the baseline's parameters.")
            return {"model.ffn_dim": multiple_of_8(matched)}
        return {}

    def _costed(self, group: str, arm: str, recipe: Recipe) -> RunPlan:
        experiment, searched = Experiment(recipe), self.study.learning_rates
        experiment.require_sparse()
        if searched and recipe["trainer"]["enable_checkpointing"] is False:
            raise ZooError("learning_rates scores the saved weights, so checkpointing must be on.")
        code.require_as_first_seen(recipe)
        facts, plugins = self._facts(experiment), Parcel.of(recipe)
        if facts["data"]["fingerprint"] == identity.UNREAD:
            vocabulary = known_vocabulary(recipe) or ASSUMED_VOCABULARY
            experiment.architecture = experiment.sized(vocabulary)
        if self.study.match and (experiment.converts or not experiment.steps):
            raise ZooError("match is for arms that train, and that convert nothing.")
        if searched and not experiment.steps:
            raise ZooError("learning_rates is for arms that train, and trainer.max_steps is 0.")
        if experiment.conversion.keep_layers:
            experiment.architecture = converted.likely_design(experiment)
        if not self.dry:
            data = experiment.data
            scoring.require_unseen_at_the_start(experiment)
            _require_sound(experiment)
            if not data.val_names or not data.val_dataloader():
                raise ZooError("a study ranks on validation text. Set data.val or data.val_share.")
            if searched and not (data.test_names and data.test_dataloader()):
                raise ZooError(
                    "learning_rates reports on test text. Set data.test or data.test_share."
                )
        self.experiments[group, arm] = experiment
        return RunPlan(group, arm, experiment.recipe, experiment.cost, facts, plugins)

    def _facts(self, experiment: Experiment) -> Recipe:
        """A dry run reads the text and the weights only to tell whether earlier runs are stale."""
        settings = experiment.settings
        try:
            if self.has_runs or not self.dry:
                if settings.init_from not in self.starts:
                    self.starts[settings.init_from] = experiment.initial_weights
                if settings.teacher not in self.teachers:
                    self.teachers[settings.teacher] = experiment.teacher
                experiment.initial_weights = self.starts[settings.init_from]
                experiment.teacher = self.teachers[settings.teacher]
                return experiment.facts
        except ZooError:
            if not self.dry:
                raise
        experiment.fingerprint = experiment.initial_weights = identity.UNREAD
        experiment.teacher = settings.teacher and identity.UNREAD
        return experiment.facts

    def _split_rules(self, folder: Path, overlays: list[Recipe]) -> Recipe:
        """A study keeps the rules by which its text was split, for as long as that is its text."""
        design, today = reported_design(folder), recipe_parser().defaults["data"]["split_rules"]
        homes = (folder / name for name in (design.runs if design else ()))
        records = [read_record(logs) for logs in homes if (logs / RECORD).exists()]
        rules = min((record["recipe"]["data"]["split_rules"] for record in records), default=today)
        if rules == today:
            return {}
        overlay = {"data.split_rules": rules}
        with suppress(ZooError):  # planning reports it, with the run's name
            recipe = _resolved([overlay, *overlays, *self.overrides], self.flags)
            trained_on = {record["data"]["fingerprint"] for record in records}
            if TextData(**recipe["data"]).fingerprint not in trained_on:
                return {}
        return overlay


def _require_sound(experiment: Experiment) -> None:
    """Refuse a design that reads the future. Each run checks again, on its own device."""
    architecture, length = experiment.architecture, min(experiment.seq_len, 256)
    cpu, masked = torch.device("cpu"), experiment.data.mask_documents
    try:
        require_for_scores(architecture, cpu, length, torch.float32, cast=False, masked=masked)
    except ZooError:
        raise
    except Exception:  # it may need a GPU, which this process does not take
        return


def _require_comparable(plan: RunPlan, baseline: RunPlan, axes: Sequence[str]) -> None:
    """Or the arm would be trained, and then ranked apart."""
    if unequal := fairness.unequal_settings(plan.recipe, baseline.recipe, axes):
        raise ZooError(
            f"{plan.arm} cannot be compared with {baseline.arm}: {identity.describe(unequal)}. "
            f"If that is the point of the study, add `axes: [{', '.join(unequal)}]`."
        )


def _note_if_gqa_is_mqa(arms: Sequence[Experiment]) -> None:
    """The report would name a design that was not trained."""
    for layer in (layer for arm in arms for layer in arm.sized(256).all_layers()):
        by_default = layer.attention == "gqa" and not layer.attention_args.get("kv_heads")
        if by_default and key_heads(layer.site, None) == 1:
            warn_once(
                f"With {layer.site.n_heads} heads, gqa has one key head, which makes it MQA. "
                "Set model.attention_args.kv_heads for more."
            )


def _require_equal_muon(arms: Sequence[Experiment]) -> None:
    """A design that Muon takes whole would be handicapped against one that it takes by head."""
    unsaid = {
        tuple(without_weights(arm.architecture, unsaid_divisions))
        for arm in arms
        if arm.optimization.name == "muon" and arm.optimization.by_head and arm.steps
    }
    if len(unsaid) > 1:
        raise ZooError(f"{max(unsaid)[0]} Or set optimizer.by_head to false for all arms.")


def _with_base_options(group: Group) -> dict[str, list[Recipe]]:
    """Each arm's overlays, with those of the base's `attention_args` that its variant takes."""
    base = recipes.merge(group.base)
    options = base.setdefault("model", {}).pop("attention_args", None) or {}
    stacks, taken = {}, set[str]()

    def with_options(variant: str | None, settings: Recipe) -> Recipe:
        reaching = options  # if the variant follows from model.init_from, or is the default
        if variant is not None and variant in attention.names():
            known = registry.options(attention.variant(variant))
            takes_any = any(option.kind is option.VAR_KEYWORD for option in known.values())
            reaching = {k: v for k, v in options.items() if takes_any or k in known}
        taken.update(reaching)
        return reaching | (settings.get("attention_args") or {})

    for arm, overlays in group.arms.items():
        model = recipes.merge([base, *overlays])["model"]
        top = model.get("attention")
        entries = entries_of(model)
        in_use = not entries or any(e.get("attention", top) == top for e in entries)
        own: Recipe = {"model.attention_args": with_options(top, model)} if in_use else {}
        if entries and options:  # an entry that names another variant starts from no options
            own["model.layers"] = [
                entry | {"attention_args": with_options(entry["attention"], entry)}
                if entry.get("attention", top) != top
                else entry
                for entry in entries
            ]
        stacks[arm] = [base, *overlays, own]
    if unused := options.keys() - taken:
        raise ZooError(f"base: no arm takes the option model.attention_args.{min(unused)}.")
    return stacks


def _resolved(overlays: list[Recipe], flags: Sequence[str]) -> Recipe:
    overlays = [recipe_parser().checked(overlay, "the recipe") for overlay in overlays]
    if reserved := recipes.merge(overlays).keys() & {"seed_everything", "ckpt_path"}:
        raise ZooError(f"{min(reserved)} is set by the sweep. A study's seeds go under `seeds`.")
    recipe = resolving.resolve("fit", overlays, flags).recipe
    if recipe["trainer"]["fast_dev_run"]:
        raise ZooError("trainer.fast_dev_run records nothing to compare. Try --dry-run.")
    trainer = recipe["trainer"]
    devices = "1" if trainer["devices"] == "auto" else str(trainer["devices"])
    if not devices.isdigit() or not int(devices):
        raise ZooError("in a sweep, trainer.devices is how many devices each run takes.")
    if recipe["data"]["batch_size"] % (ranks := int(devices) * trainer["num_nodes"]):
        raise ZooError(f"{ranks} devices cannot share data.batch_size equally.")
    trainer |= {"devices": int(devices), "enable_progress_bar": False}
    return recipe


def known_vocabulary(recipe: Recipe) -> int | None:
    """The vocabulary's size, if the recipe alone gives it."""
    tokenizer = recipe["data"]["tokenizer"]
    learnt = re.fullmatch(r"bpe:(\d+)", tokenizer)
    stated = int(learnt[1]) if learnt else 256 if tokenizer == "bytes" else None
    return recipe["model"]["vocab_size"] or stated
