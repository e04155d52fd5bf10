"""`zoo.compare`, and the results that it returns."""

from functools import cached_property
from pathlib import Path

import pandas as pd

from zoo.errors import ZooError
from zoo.studies.judging import comparison, results
from zoo.studies.judging.comparison import Comparison
from zoo.studies.reporting import display, tables


class Standings:
    """How the arms rank. Printing it gives the tables and notes of `zoo compare`."""

    def __init__(self, compared: Comparison, report_folder: Path) -> None:
        self._comparison, self._report_folder = compared, report_folder

    @cached_property
    def arms(self) -> pd.DataFrame:
        """A row for each arm, best first within its ranking."""
        return tables.arms(self._comparison.rankings)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, ranked or not."""
        return tables.runs(self._comparison)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each run and logged step, and a column for each logged tag."""
        return tables.curves(self._comparison)

    @cached_property
    def fits(self) -> pd.DataFrame:
        """A row for each scaling law, if the study draws any."""
        return tables.fits(self._comparison)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each arm and further score, if the study has `lengths` or `tasks`."""
        return tables.scores(self._comparison)

    @property
    def notes(self) -> list[str]:
        """All that the report says beside its tables."""
        return self._comparison.all_notes

    def write(self, folder: str | Path | None = None) -> Path:
        """Write the report, by default where `zoo compare` does. Returns its page."""
        from zoo.studies.reporting import report  # only the figures need matplotlib

        return report.write(self._comparison, Path(folder or self._report_folder).expanduser())

    def __repr__(self) -> str:
        return display.as_text(self._comparison)

    def _repr_html_(self) -> str:
        from zoo.studies.reporting import page

        return page.for_a_notebook(self._comparison)


def compare(
    *folders: str | Path,
    baseline: str | None = None,
    smallest_difference: float | None = None,
    serving: bool = False,
) -> Standings:
    """Rank the runs at or below the folders.

    Args:
        folders: Each a run, a sweep, or a folder of them.
        baseline: The arm that differences are measured from.
        smallest_difference: Arms shown to be closer are equivalent. By default the study's.
        serving: Measure decoding speed and cache per device here, and keep them beside each run.
    """
    if not folders:
        raise ZooError('compare needs a folder of runs, such as "logs".')
    runs = results.find(folders)
    if serving:
        from zoo.studies.reporting.serving import measure  # only this needs PyTorch

        measure(runs)
    home = Path(folders[0] if len(folders) == 1 else "logs").expanduser().absolute()
    return Standings(comparison.compare(runs, baseline, smallest_difference), home / "report")
