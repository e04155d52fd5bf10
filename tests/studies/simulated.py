"""Run folders with made-up losses, for what real training is too slow or too noisy to test."""

import copy
import json
from pathlib import Path

import numpy as np

from zoo.training import recipes

_REAL = Path(__file__).parents[1] / "training/format_1/logs/whole/version_0/run.json"
_TEMPLATE = json.loads(_REAL.read_text())


def write_run(folder, arm, seed, loss, settings=None, cost=None, points=4, version=0, **fields):
    """A finished run whose curves fall to `loss`. Returns its folder."""
    record = copy.deepcopy(_TEMPLATE)
    given = {"model.attention": arm, "model.routing": None, "seed_everything": seed}
    recipe = recipes.layer([record["recipe"], given, {"trainer.max_steps": 1000}, settings or {}])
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
