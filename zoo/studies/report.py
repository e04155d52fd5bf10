"""Write a comparison as CSV, JSON, figures, one HTML page and TensorBoard's events."""

import base64
import csv
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from zoo.errors import ZooError
from zoo.studies import figures, scaling, tables
from zoo.studies.comparison import Comparison
from zoo.studies.figures import Picture
from zoo.studies.names import as_cell, as_folder, as_markdown
from zoo.studies.panels import shared_curve
from zoo.studies.tables import Row, Table

PAGE = "report.html"
_EVENTS = "events.out.tfevents.{}.zoo-report"


def write(comparison: Comparison, folder: Path) -> Path:
    """Returns the page."""
    pictures, shown = list(figures.draw(comparison)), tables.readable(comparison, wide=True)
    sheets = {
        "arms": [row for ranking in comparison.rankings for row in tables.rows(ranking)],
        "runs": tables.run_rows(comparison),
        "fits": list(map(tables.known, scaling.fits(comparison))),
    }
    of_rankings = [": ".join(filter(None, (t.title, n))) for t in shown for n in t.notes]
    whole = {"name": comparison.design.name, "notes": of_rankings + comparison.notes, **sheets}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in filter(sheets.get, sheets):
            _write_csv(folder / f"{name}.csv", sheets[name])
        (folder / "report.json").write_text(json.dumps(whole, indent=2))
        for picture in pictures:
            (folder / f"{as_folder(picture.name)}.png").write_bytes(picture.png)
            (folder / f"{as_folder(picture.name)}.svg").write_bytes(picture.svg)
        (folder / PAGE).write_text(_page(comparison, shown, pictures, sheets), encoding="utf-8")
        _write_board(folder, comparison, pictures)
    except OSError as error:
        raise ZooError(f"Cannot write in {folder}: {error.strerror}. Give --output.") from error
    return folder / PAGE


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(map(as_cell, row.values()) for row in rows)])


def _page(
    comparison: Comparison,
    shown: list[Table],
    pictures: list[Picture],
    sheets: dict[str, list[Row]],
) -> str:
    text = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return jinja2.Template(text, autoescape=True, trim_blocks=True).render(
        design=comparison.design,
        notes=comparison.notes,
        tables=shown,
        pictures={picture.name: base64.b64encode(picture.svg).decode() for picture in pictures},
        counting=scaling.COUNTING,
        **sheets,
    )


def _write_board(folder: Path, comparison: Comparison, pictures: list[Picture]) -> None:
    for old in folder.rglob(_EVENTS.format("*")):
        old.unlink()
    shown = tables.readable(comparison, wide=False)
    text = "\n\n".join([*map(_markdown, shown), *map(as_markdown, comparison.notes)])
    images = [
        Summary.Value(tag=f"figures/{p.name}", image=Summary.Image(encoded_image_string=p.png))
        for p in pictures
    ]
    _write_events(folder, [(0, text_pb("ranking", text)), (0, Summary(value=images))])
    for ranking in (ranking for ranking in comparison.rankings if not ranking.apart):
        for arm in ranking.arms:
            points = []
            for tag in dict.fromkeys(["train/loss", "val/loss", comparison.design.metric]):
                tokens, values = shared_curve(arm.runs, tag)
                points += [
                    (at, Summary(value=[Summary.Value(tag=f"by_tokens/{tag}", simple_value=mean)]))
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


def _markdown(table: Table) -> str:
    headers = [header.removeprefix(">") for header in table.headers]
    lines = [" | ".join(map(as_markdown, row)) for row in [headers, *table.cells]]
    lines.insert(1, " | ".join("---" for _ in headers))
    return "\n\n".join([as_markdown(table.title), "\n".join(lines), *map(as_markdown, table.notes)])
