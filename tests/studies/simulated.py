"""Run folders with made-up losses, for what real training is too slow or too noisy to test."""

import copy
import json
from pathlib import Path

import numpy as np

from zoo.storage.records import read_record
from zoo.training import recipes

_REAL = Path(__file__).parents[1] / "training/format_1/logs/whole/version_0"
TEMPLATE = read_record(_REAL)


def write_run(folder, arm, seed, loss, settings=None, cost=None, points=4, version=0, **fields):
    """A finished run whose curves fall to `loss`. Returns its folder."""
    record = copy.deepcopy(TEMPLATE)
    given = {"model.attention": arm, "model.routing": None, "seed_everything": seed}
    recipe = recipes.merge([record["recipe"], given, {"trainer.max_steps": 1000}, settings or {}])
    if routing := recipe["model"]["routing"]:
        recipe["model"]["routing"] = {"full_layers": [], "full_after": None} | routing
    model = {"attention_args": {}} | recipe["model"]
    record["architecture"] |= {k: model[k] for k in ("attention", "attention_args", "routing")}
    record["cost"] |= cost or {}
    steps = fields.get("step", recipe["trainer"]["max_steps"])
    lines = [
        {
            "step": int(step),
            **dict.fromkeys(("train/loss", "val/loss"), loss * (steps / step) ** 0.1),
        }
        for step in np.linspace(0, steps, points + 1)[1:]
    ]
    record["results"] |= {"val/loss": loss, "val/perplexity": np.exp(loss)}
    record["results"] |= fields.pop("results", {})
    name = fields.pop("name", f"{arm}-{seed}")
    record |= {"name": name, "label": arm, "recipe": recipe, "step": steps, **fields}
    logs = Path(folder, name, f"version_{version}")
    logs.mkdir(parents=True)
    (logs / "run.json").write_text(json.dumps(record))
    (logs / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return logs


def write_study(folder, losses, settings=None, **design):
    """A sweep's folder. `losses` has each arm's by seed, or in a search by rate and then by seed.

    In place of a loss, None is a run that has not started, and text is the error of one that
    failed halfway. An arm's key may be `GROUP/ARM`. `settings` has more settings for some keys.
    """
    runs, baselines, rates = {}, {}, design.get("learning_rates")
    for key, given in losses.items():
        group, _, arm = key.rpartition("/")
        baselines.setdefault(group, arm)
        for lr, by_seed in zip(rates, given, strict=True) if rates else [(None, given)]:
            own = (settings or {}).get(key, {}) | ({"optimizer.lr": lr} if rates else {})
            for seed, loss in enumerate(by_seed):
                name = f"{key}/lr={lr}/seed-{seed}" if rates else f"{key}/seed-{seed}"
                runs[f"{name}/version_0"] = [group, arm]
                if isinstance(loss, str):
                    logs = write_run(
                        folder, arm, seed, 9, own, name=name, step=500, status="failed"
                    )
                    (logs / "error.txt").write_text(loss)
                elif loss is not None:
                    val, test = loss if isinstance(loss, tuple) else (loss, loss)
                    scores = {"test/loss": test} if rates else {}
                    write_run(folder, arm, seed, val, own, name=name, results=scores)
    axes = [*design.pop("axes", []), *(["optimizer.lr"] if rates else [])]
    manifest = {"name": Path(folder).name, "runs": runs, "baselines": baselines, "axes": axes}
    Path(folder, "study.json").write_text(json.dumps(manifest | design))
