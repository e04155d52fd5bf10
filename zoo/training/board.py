"""A run's curves: TensorBoard's event files, and the same scalars as JSON Lines."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import summary_v2 as hp
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from zoo.files import atomic
from zoo.storage.records import METRICS, read_metrics

HPARAM_METRICS = (
    "val/loss",
    "val/perplexity",
    "val/bits_per_byte",
    "train/loss",
    "perf/tokens_per_s",
)
_BY_POSITION = ".by-position"
_FRAME_BYTES = 16  # the length and checksums around each record of an event file
# TensorBoard opens on its first two groups of tags, and sorts capitals first.
_FIRST = {"train/loss": "Loss/train", "val/loss": "Loss/val"}


class Board(TensorBoardLogger):
    """Continues a run's logs from a step, dropping whatever was logged after it."""

    def __init__(self, folder: Path, step: int) -> None:
        super().__init__(
            folder, name="", version="", default_hp_metric=False, max_queue=1000, flush_secs=5
        )
        self.folder = folder.absolute()
        self._rewind(step)

    @property
    def log_dir(self) -> str:
        return str(self.folder)  # the base class would expand `$` and `~` in a run's name

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        copies = {copy: metrics[tag] for tag, copy in _FIRST.items() if tag in metrics}
        super().log_metrics({**metrics, **copies}, step)
        with (self.folder / METRICS).open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def save(self) -> None:
        """Lightning calls this after each of its own logs. The writer flushes by itself."""

    def flush(self) -> None:
        self.experiment.flush()

    def log_table_row(self, name: str, columns: Mapping[str, Any], validated: bool) -> None:
        """The run's row in the HParams tab, whose metrics are the curves' latest values."""
        hparams, metrics = map(hp.HParam, columns), map(hp.Metric, HPARAM_METRICS)
        writer = self.experiment.file_writer
        if validated:  # else TensorBoard takes another run's list, or the curves that exist
            writer.add_summary(hp.hparams_config_pb(list(hparams), list(metrics)))
        writer.add_summary(hp.hparams_pb(dict(columns), trial_id=name))

    def log_by_position(self, tag: str, losses: Sequence[float]) -> None:
        """A curve whose steps are positions. It has a file of its own, for `_rewind` to drop."""
        self.finalize("success")
        with SummaryWriter(self.log_dir, filename_suffix=_BY_POSITION, max_queue=2000) as writer:
            width = math.ceil(len(losses) / 1000)  # TensorBoard keeps a thousand points
            for first in range(0, len(losses), width):
                known = [loss for loss in losses[first : first + width] if not math.isnan(loss)]
                if known:
                    writer.add_scalar(tag, sum(known) / len(known), first)

    def _rewind(self, step: int) -> None:
        for path in self.folder.glob(f"events.out.tfevents.*{_BY_POSITION}"):
            path.unlink()
        for number, path in enumerate(sorted(self.folder.glob("events.out.tfevents.*"))):
            # TensorBoard reads in order of name, and a new file's clock or process id may be lower.
            path = path.rename(path.with_name(f"events.out.tfevents.0.{number:06}"))
            records = list(RawEventFileLoader(str(path)).Load())
            kept = [record for record in records if Event.FromString(record).step <= step]
            if sum(len(record) + _FRAME_BYTES for record in kept) < path.stat().st_size:
                with atomic(path) as file:
                    for record in kept:
                        RecordWriter(file).write(record)
        lines = [
            json.dumps(line) + "\n" for line in read_metrics(self.folder) if line["step"] <= step
        ]
        with atomic(self.folder / METRICS) as file:
            file.write("".join(lines).encode())
