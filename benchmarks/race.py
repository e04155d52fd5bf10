"""Time contenders in turn, so that a slow spell of the machine hits all of them alike."""

import json
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from zoo.model.timing import Work, extra_memory, now
from zoo.training.machine import retain_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def arguments(about: str | None, parts: Mapping[str, Callable[..., Any]]) -> Namespace:
    retain_freed_memory()  # as `zoo fit` does; the peers in this process gain from it too
    parser = ArgumentParser(description=about)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, help="gets a line of JSON as each result is known")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script")
    return parser.parse_args()


def race(
    title: str, contenders: Mapping[str, Work], given: Namespace, tokens: int | None = None
) -> dict[str, float]:
    """Print and return each one's median seconds. Ratios are against the first, which is ours."""
    for work in [*contenders.values()] * 2:
        work()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(given.rounds):
        for name, work in contenders.items():
            began = now(DEVICE)
            work()
            times[name].append(now(DEVICE) - began)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(title)
    for name, seconds in medians.items():
        mib, ratio = (
            extra_memory(contenders[name], DEVICE) / 2**20,
            seconds / next(iter(medians.values())),
        )
        rate = f"{tokens / seconds:>10,.0f} tokens/s" if tokens else ""
        print(
            f"  {name:<28} {seconds * 1e3:>10,.2f} ms {rate} {mib:>8,.0f} MiB {ratio:>7.2f}×",
            flush=True,
        )
        if given.out:
            with given.out.open("a") as file:
                print(
                    json.dumps({"race": title, "contender": name, "ms": seconds * 1e3, "MiB": mib}),
                    file=file,
                )
    return medians
