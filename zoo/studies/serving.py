"""Costs of serving, which need PyTorch to measure. They are kept beside each run's record."""

import json

from zoo.model import Architecture, cost, timing
from zoo.studies.results import SERVING, Result
from zoo.training.files import atomic

DEVICES = 4


def measure(runs: list[Result]) -> None:
    """Once for each architecture, one after another, so that the timings can be compared."""
    measured: dict[str, bytes] = {}
    for run in (run for run in runs if run.status == "finished"):
        shape, context = run.record["architecture"], run.record["recipe"]["data"]["seq_len"]
        if (key := json.dumps([shape, context])) not in measured:
            architecture = Architecture.from_dict(shape)
            costs = {
                "cache_devices": DEVICES,
                "cache_per_device": cost.cache_per_device(architecture, DEVICES),
                "decode_context": context,
                "decode_tokens_per_s": 1 / timing.decode_seconds(architecture, context),
            }
            measured[key] = json.dumps(costs).encode()
        with atomic(run.folder / SERVING) as file:
            file.write(measured[key])
