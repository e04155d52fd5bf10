"""Costs of serving, which need PyTorch to measure. They are kept beside each run's record."""

import json
import logging
from typing import Any

from zoo.errors import ZooError
from zoo.files import atomic
from zoo.model import Architecture
from zoo.model.measuring.cost import cache_bytes_per_device, cache_per_device
from zoo.model.measuring.timing import decode_seconds
from zoo.progress import tracked
from zoo.studies.judging.results import SERVING, RecordedRun

DEVICES = 4


def measure(runs: list[RecordedRun]) -> None:
    """Once for each architecture, one after another, so that the timings can be compared."""
    measured: dict[str, dict[str, Any]] = {}
    for run in tracked([run for run in runs if run.status == "finished"], "Timing decoding"):
        stored, context = run.record["architecture"], run.record["recipe"]["data"]["seq_len"]
        if (key := json.dumps([stored, context])) not in measured:
            costs = measured[key] = {"cache_devices": DEVICES, "decode_context": context}
            try:
                architecture = Architecture.from_dict(stored)
                if architecture.routing and architecture.routing.full_after:  # as it ended
                    architecture = architecture.without_routing()
                costs["cache_per_device"] = cache_per_device(architecture, DEVICES, context)
                costs["cache_bytes_per_device"] = cache_bytes_per_device(
                    architecture, DEVICES, context
                )
                costs["decode_tokens_per_s"] = 1 / decode_seconds(architecture, context)
            except (ZooError, RuntimeError) as error:  # the rest of the report still stands
                logging.getLogger("zoo").warning("%s: serving not measured: %s", run.name, error)
        if "cache_per_device" not in measured[key] and (run.folder / SERVING).exists():
            continue  # it was measured when its plugin was at hand
        with atomic(run.folder / SERVING) as file:
            file.write(json.dumps(measured[key]).encode())
