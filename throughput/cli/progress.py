"""What the terminal shows while a command measures or trains, and how to go on if it stops."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from throughput.cli.output import tell
from throughput.errors import MeasurementError
from throughput.experiment.setup import RunOptions
from throughput.observer import Observer
from throughput.reporting.terminal import printable, render
from throughput.system import SYSTEM
from throughput.units import duration


class _Terminal(Observer):
    """A progress bar, whose clock is redrawn only once a second so as not to slow the trials.

    It goes to stderr. Where that is not a terminal, each report gets a line.
    """

    def __init__(self, bar: Progress, as_json: bool) -> None:
        self._bar, self._task, self._as_json = bar, bar.add_task("", total=1), as_json
        self._start: float | None = None
        self.folder: Path | None = None

    def dashboard(self, link: str) -> None:
        click.echo(f"Dashboard: {link}\n", err=self._as_json)

    def began(self, folder: Path) -> None:
        self.folder = folder

    def progress(self, title: str, seconds_left: float | None, share: float | None = None) -> None:
        self._start = self._start or monotonic()
        if share is None:
            spent = monotonic() - self._start
            share = spent / (spent + seconds_left) if seconds_left else 0
        left = f"about {duration(seconds_left)} left  " if seconds_left else ""
        text = f"{share:4.0%}  {left}{printable(title)}"
        if self._bar.console.is_interactive:
            self._bar.start()
            self._bar.update(self._task, completed=share, description=text, refresh=True)
        else:
            tell(text)

    def provisional(self, summary: Any) -> None:
        from throughput.reporting.run_report import provisional_report

        if self._bar.console.is_interactive:
            self._bar.stop()
        tell(render(provisional_report(summary)))

    def warn(self, text: str) -> None:
        tell(f"Warning: {text}")


@contextmanager
def showing_progress(
    as_json: bool, resumable: Sequence[str] = (), **options: Any
) -> Iterator[RunOptions]:
    """Yield a command's options, with an observer that draws on the terminal.

    `resumable` is the command and its own arguments, if it can go on after an interruption.
    """
    # Dask would log a traceback for a lost connection, which is then reported in a sentence.
    for name in ("distributed.batched", "distributed.client", "tornado.application"):
        logging.getLogger(name).addFilter(lambda record: False)
    text = TextColumn("{task.description}", markup=False)
    columns = TimeElapsedColumn(), BarColumn(bar_width=20), text
    console = Console(stderr=True)
    bar = Progress(
        *columns, console=console, refresh_per_second=1, transient=True, redirect_stdout=False
    )
    observer = _Terminal(bar, as_json)
    try:
        yield RunOptions(**options, observer=observer)
    except (KeyboardInterrupt, MeasurementError) as error:
        if observer.folder and resumable:
            flags = ["--scheduler", options["scheduler"]] if options["scheduler"] else []
            command = ["throughput", *resumable, *flags, "--out", str(observer.folder)]
            error.add_note(
                f"Finished work is kept. Go on with: {SYSTEM.command_line(command)} --resume"
            )
        raise
    finally:
        if console.is_interactive:
            bar.stop()
