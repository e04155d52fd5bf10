"""A progress bar for all but training. It shows only on a terminal, and is erased at the end."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 30


def progress_bar(ticking: bool = True) -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=ticking,
        speed_estimate_period=3600,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # or lines meant for a file would go to the terminal
        disable=not console.is_terminal,
    )


def tracked[T](items: Sequence[T], description: str) -> Iterator[T]:
    """The bar is drawn between items, so that no thread disturbs a timing.

    A log file gets a line now and then instead.
    """
    said = time.monotonic()
    with progress_bar(ticking=False) as bar:
        for done, item in enumerate(bar.track(items, description=description)):
            if bar.disable and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                logging.getLogger("zoo").info(f"{description}: {done} of {len(items)}")
                said = time.monotonic()
            yield item
