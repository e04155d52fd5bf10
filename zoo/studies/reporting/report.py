"""Write a comparison as CSV, JSON, LaTeX, figures, one HTML page and TensorBoard's events."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from zoo.errors import ZooError
from zoo.studies.judging.comparison import Comparison
from zoo.studies.reporting import display, figures, finding, latex, page, tables
from zoo.studies.reporting.figures import Picture
from zoo.studies.reporting.names import as_cell, as_folder
from zoo.studies.reporting.panels import shared_curve

PAGE = "report.html"
_EVENTS = "events.out.tfevents.{}.zoo-report"
# TensorBoard opens on its first two groups, and sorts capitals first. The other is a run's `Loss`.
_FIRST = {"train/loss": "Loss by tokens/train", "val/loss": "Loss by tokens/val"}


def write(comparison: Comparison, folder: Path) -> Path:
    """Returns the page."""
    pictures = list(figures.draw(comparison))
    sheets = {
        "arms": tables.arms(comparison.rankings),
        "runs": tables.runs(comparison),
        "fits": tables.fits(comparison),
        "scores": tables.scores(comparison),
    }
    whole: dict[str, Any] = {"name": comparison.design.name, "notes": comparison.all_notes}
    whole["finding"] = finding.of_report(comparison)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, sheet in sheets.items():
            _write_text(folder / f"{name}.csv", _as_csv(sheet))
            whole[name] = sheet.astype(object).where(sheet.notna(), None).to_dict("records")
        (folder / "report.json").write_text(json.dumps(whole, indent=2))
        _write_text(folder / "arms.tex", latex.arms(comparison))
        _write_text(folder / "fits.tex", latex.fits(comparison))
        _write_text(folder / "scores.tex", latex.scores(comparison))
        for suffix in figures.FORMATS:  # these runs may have none to replace an earlier report's
            for name in (figures.OPENING, figures.BY_SIZE, *figures.UNASKED):
                (folder / f"{name}.{suffix}").unlink(missing_ok=True)
        for picture in pictures:
            for suffix, content in picture.files.items():
                (folder / f"{as_folder(picture.name)}.{suffix}").write_bytes(content)
        _write_text(folder / PAGE, page.whole(comparison, pictures))
        _write_board(folder, comparison, pictures)
    except OSError as error:
        raise ZooError(f"Cannot write in {folder}: {error.strerror}. Give --output.") from error
    return folder / PAGE


def _write_text(path: Path, text: str) -> None:
    if text:
        path.write_bytes(text.encode())
    else:
        path.unlink(missing_ok=True)  # or an earlier report's verdicts would pass for these


def _as_csv(sheet: pd.DataFrame) -> str:
    quoted = sheet.astype(object).map(as_cell).rename(columns=as_cell)
    return "" if sheet.empty else quoted.to_csv(index=False, lineterminator="\r\n")


def _write_board(folder: Path, comparison: Comparison, pictures: list[Picture]) -> None:
    for old in folder.rglob(_EVENTS.format("*")):
        old.unlink()
    text = display.as_markdown(comparison)
    images = [
        Summary.Value(tag=f"figures/{name}", image=Summary.Image(encoded_image_string=files["png"]))
        for name, files, _ in pictures
    ]
    _write_events(folder, [(0, text_pb("ranking", text)), (0, Summary(value=images))])
    for ranking in (ranking for ranking in comparison.rankings if not ranking.apart):
        for arm in ranking.sound_arms:
            points = []
            for tag in dict.fromkeys(["train/loss", "val/loss", ranking.design.metric]):
                tokens, values = shared_curve(arm.runs, tag)
                tags = [f"by_tokens/{tag}", *([_FIRST[tag]] if tag in _FIRST else [])]
                points += [
                    (at, Summary(value=[Summary.Value(tag=t, simple_value=mean) for t in tags]))
                    for at, mean in zip(tokens.tolist(), values.mean(0), strict=True)
                ]
            place = map(as_folder, filter(None, (ranking.group, arm.name)))
            _write_events(folder.joinpath("mean", *place), points)


def _write_events(folder: Path, summaries: Iterable[tuple[int, Summary]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    now = time.time()
    with (folder / _EVENTS.format(int(now))).open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        for step, summary in summaries:
            writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
