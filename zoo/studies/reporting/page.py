"""A comparison as HTML: the report's page, and the part of it that a notebook shows."""

import base64
from collections.abc import Iterable
from pathlib import Path

import jinja2

from zoo.studies.judging.comparison import Comparison
from zoo.studies.reporting import display, figures, finding, scaling, tables
from zoo.studies.reporting.figures import Picture

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


def whole(comparison: Comparison, pictures: list[Picture]) -> str:
    return _TEMPLATES.get_template("report.html.jinja").render(
        design=comparison.design,
        rankings=_rankings(comparison, (picture for picture in pictures if picture.opens)),
        pictures=_encoded(picture for picture in pictures if not picture.opens),
        counting=scaling.COUNTING,
        runs=tables.runs(comparison),
        fits=tables.fits(comparison),
    )


def for_a_notebook(comparison: Comparison) -> str:
    return _rankings(comparison, figures.draw(comparison, ["svg"], only_opening=True))


def _rankings(comparison: Comparison, opening: Iterable[Picture]) -> str:
    return _TEMPLATES.get_template("rankings.html.jinja").render(
        finding=finding.of_report(comparison),
        opening=_encoded(opening),
        tables=display.rounded(comparison, wide=True),
        notes=comparison.notes,
    )


def _encoded(pictures: Iterable[Picture]) -> dict[str, str]:
    return {picture.name: base64.b64encode(picture.files["svg"]).decode() for picture in pictures}
