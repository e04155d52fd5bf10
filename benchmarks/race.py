"""Time contenders in turn, so that a slow spell of the machine hits all of them alike."""

import json
import statistics
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from zoo.model.measuring.timing import Work, extra_memory, now
from zoo.model.memory import retain_freed_memory
from zoo.training.machine import default_precision, device_name

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "float32": torch.float32}
if default_precision(DEVICE.type) != "bf16-mixed":  # emulated, it is up to 100 times as slow
    del DTYPES["bf16"]
PRECISION, DTYPE = next(iter(DTYPES.items()))  # in which `zoo fit` trains here
INFERENCE = DTYPE if DEVICE.type == "cuda" else torch.float32


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=PRECISION == "bf16")


def main(about: str | None, parts: Mapping[str, Callable[[Namespace], object]]) -> None:
    """Run the parts that the command line names. The status is 1 if a first contender failed."""
    retain_freed_memory()  # as `zoo fit` does; the peers in this process gain from it too
    parser = ArgumentParser(description=about, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, help="gets a line of JSON as each result is known")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script")
    given = parser.parse_args(namespace=Namespace(failed=False))
    for part in given.parts:
        parts[part](given)
    raise SystemExit(given.failed)


def race(
    title: str,
    contenders: Mapping[str, Work],
    given: Namespace,
    *,
    rates: Mapping[str, float] | None = None,
    least_seconds: float = 0.0,
    calls: int = 1,
) -> dict[str, float]:
    """Print and return each one's median seconds. One that raises is reported, and left out.

    Args:
        title: What is timed.
        contenders: The first is ours. The others' times, and any tensor that they return, are
            compared with its.
        given: From `main`.
        rates: Amounts of work in one call, by the name of their rate, such as `tokens/s`.
        least_seconds: Shorter work is repeated until a timing takes this long.
        calls: How many calls each work makes.
    """
    print(title, flush=True)
    rows: dict[str, dict[str, Any]] = {}
    repeats, expected = {}, None
    for index, (name, work) in enumerate(contenders.items()):
        try:
            result = work()
        except Exception as error:
            given.failed |= index == 0
            _report(title, name, {"failed": f"{type(error).__name__}: {error}"[:300]}, given)
            continue
        rows[name], repeats[name] = {}, int(least_seconds / _seconds(work, 1)) + 1
        if isinstance(result, torch.Tensor):
            result = result.double().cpu()
            expected = result if expected is None else expected
            rows[name]["difference"] = ((result - expected).norm() / expected.norm()).item()
    rounds = [
        {name: _seconds(contenders[name], repeats[name]) / calls for name in rows}
        for _ in range(given.rounds)
    ]
    medians = {name: statistics.median(each[name] for each in rounds) for name in rows}
    for name, seconds in medians.items():
        row = {"ms": seconds * 1e3, "×": seconds / next(iter(medians.values()))}
        row |= {rate: amount / seconds for rate, amount in (rates or {}).items()}
        row["MiB"] = extra_memory(contenders[name], DEVICE) / 2**20
        _report(title, name, row | rows[name], given)
    return medians


def _seconds(work: Work, repeats: int) -> float:
    began = now(DEVICE)
    for _ in range(repeats):
        work()
    return (now(DEVICE) - began) / repeats


def _report(title: str, name: str, row: Mapping[str, Any], given: Namespace) -> None:
    cells = (
        f"{key}: {value}"
        if isinstance(value, str)
        else f"{value:>9{',.0f' if value >= 1000 else '.3g'}} {key}"
        for key, value in row.items()
    )
    print(f"  {name:<28}", *cells, flush=True)
    if given.out:
        line = {"race": title, "device": device_name(DEVICE), "contender": name, **row}
        with given.out.open("a", encoding="utf-8") as file:
            print(json.dumps(line, ensure_ascii=False), file=file)
