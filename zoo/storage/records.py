"""A run's folders and its record.

logs/NAME/version_N/         config.yaml, run.json, metrics.jsonl, TensorBoard's events
checkpoints/NAME/version_N/  last.ckpt, and any step-N.ckpt
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from zoo.errors import ZooError
from zoo.files import atomic, locked
from zoo.storage.history import filled_record

if TYPE_CHECKING:
    import pandas

FORMAT = 1
RECORD, METRICS = "run.json", "metrics.jsonl"
POSITION_RANGES = 16  # parts of the sequence whose loss is logged


@dataclass(frozen=True)
class Run:
    """One training run on disk: its folders, and what it has recorded there."""

    root: Path
    name: str
    version: int

    def __post_init__(self) -> None:
        path = PurePath(self.name)
        if path.anchor or not path.parts or ".." in path.parts or "\0" in self.name:
            raise ZooError(f"name must be a folder's name, such as my-run, not '{self.name}'.")

    @classmethod
    def existing(cls, root: Path, name: str) -> list["Run"]:
        """Every version that has logs or checkpoints, newest first."""
        first = cls(root, name, 0)
        folders = [
            *first.logs.parent.glob("version_*"),
            *first.checkpoints.parent.glob("version_*"),
        ]
        matches = filter(None, (re.fullmatch(r"version_(\d+)", folder.name) for folder in folders))
        return [cls(root, name, n) for n in sorted({int(m[1]) for m in matches}, reverse=True)]

    @classmethod
    def create(cls, root: Path, name: str) -> "Run":
        """The next version. Making its folder claims it, so two processes never share one."""
        while True:
            taken = cls.existing(root, name)
            run = cls(root, name, taken[0].version + 1 if taken else 0)
            try:
                run.logs.mkdir(parents=True)
            except OSError as error:
                if run.logs.exists():
                    continue
                raise ZooError(
                    f"trainer.default_root_dir: cannot create {run.logs}: {error.strerror}."
                ) from error
            return run

    @property
    def logs(self) -> Path:
        return self.root / "logs" / self.name / f"version_{self.version}"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints" / self.name / f"version_{self.version}"

    @property
    def last(self) -> Path:
        return self.checkpoints / "last.ckpt"

    def numbered(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.ckpt"

    @property
    def results(self) -> dict[str, Any]:
        """The last value of each logged scalar, and `loss_by_position`."""
        return read_record(self.logs)["results"]

    @property
    def curves(self) -> "pandas.DataFrame":
        """A row for each step at which the run logged, and a column for each scalar."""
        import pandas

        return pandas.DataFrame(read_metrics(self.logs) or {"step": []}).groupby("step").last()

    def lock(self) -> AbstractContextManager[None]:
        return claim(self.logs, f"Another process is writing the run in {self.logs}.")

    def record(self) -> dict[str, Any] | None:
        return read_record(self.logs) if (self.logs / RECORD).exists() else None

    def write_record(self, record: Mapping[str, Any]) -> None:
        with atomic(self.logs / RECORD) as file:
            file.write(json.dumps({"format": FORMAT, **record}, indent=2).encode())


@contextmanager
def claim(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out of a folder. The system lets them in again if this one dies."""
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError:
            raise ZooError(refusal) from None
        except OSError as error:
            raise ZooError(f"Cannot write in {folder}: {error.strerror}.") from error
        yield


def read_record(logs: Path) -> dict[str, Any]:
    try:
        record = json.loads((logs / RECORD).read_bytes())
        if record["format"] <= FORMAT:
            return filled_record(record)
    except (ValueError, KeyError, TypeError) as error:
        raise ZooError(f"{logs / RECORD} is not a run's record.") from error
    raise ZooError(f"{logs / RECORD} is from a newer release. Upgrade attention-zoo.")


def read_metrics(logs: Path) -> list[dict[str, float]]:
    """One dict for each time that the run logged, without a last line that a kill cut short."""
    if not (logs / METRICS).exists():
        return []
    whole_lines = (logs / METRICS).read_text().split("\n")[:-1]
    return json.loads(f"[{','.join(whole_lines)}]")


def kernel_names(record: Mapping[str, Any]) -> str:
    names = dict.fromkeys(choice["name"] for choice in record["kernels"].values())
    return ", ".join(names) or "its own"
