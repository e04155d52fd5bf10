"""Cache each back end's check and timing on disk, by GPU model and library versions."""

import hashlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from zoo.files import user_cache
from zoo.kernels import checking, trials
from zoo.kernels.call import Call


def fault(name: str, call: Any, check: Callable[[Any], str | None] | None = None) -> str | None:
    """Why the back end fails its check. Only passes are stored: a failure may not last."""
    record = _record("passed", name, call)
    if record.exists():
        return None
    check = check or partial(checking.check, name)  # softmax attention's
    reason = _in_isolation(partial(check, call), call.device)
    if reason is None:
        _store(record, "")
    return reason


def seconds(name: str, call: Call, batch: int, length: int) -> float:
    """The time of both passes: infinite if they do not fit in the memory that is free now."""
    record = _record(f"seconds for {batch} x {length}", name, call)
    with suppress(OSError, ValueError):
        return float(record.read_text())
    try:
        measured = _in_isolation(lambda: trials.seconds(name, call, batch, length), call.device)
    except torch.OutOfMemoryError:  # the real call may be smaller
        return math.inf
    _store(record, repr(measured))
    return measured


def _in_isolation[T](trial: Callable[[], T], device: torch.device) -> T:
    """Run in a new thread, to escape the caller's autocast, no_grad, checkpointing and tracing."""

    def run() -> T:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return trial()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _record(finding: str, name: str, call: Call) -> Path:
    device = call.device.type
    card = torch.cuda.get_device_name(call.device) if device == "cuda" else device
    key = repr((finding, name, card, call[1:], _versions()))
    return user_cache() / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _store(record: Path, text: str) -> None:
    with suppress(OSError):  # a read-only home only means trying again next time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(text)


@cache
def _versions() -> list[str]:
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    libraries = [
        f"{name} {found.version}"
        for name in ("triton", "xformers", "fla-core")
        for found in metadata.distributions(name=name)
    ]
    return [torch.__version__, *libraries, hashlib.sha256(source).hexdigest()]
