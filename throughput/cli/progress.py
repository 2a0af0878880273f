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


class _TerminalObserver(Observer):
    """Shows a command's progress on stderr: as a bar on a terminal, and otherwise as lines.

    `folder` is the run's folder, once there is a run that can be resumed.
    """

    def __init__(self, bar: Progress, as_json: bool) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=1)
        self._as_json = as_json
        self._start: float | None = None
        self.folder: Path | None = None

    def dashboard(self, link: str) -> None:
        """Print the dashboard's link on stdout or, if that is kept for JSON, on stderr."""
        click.echo(f"Dashboard: {link}\n", err=self._as_json)

    def began(self, folder: Path) -> None:
        """Remember the run's folder, so that an interruption can say how to resume it."""
        self.folder = folder

    def progress(self, title: str, seconds_left: float | None, share: float | None = None) -> None:
        """Show what is being done now. With no `share` of the work, that of the time is used."""
        self._start = self._start or monotonic()
        if share is None:
            spent = monotonic() - self._start
            share = spent / (spent + seconds_left) if seconds_left else 0

        time_left = f"about {duration(seconds_left)} left  " if seconds_left else ""
        # `printable` spells out control characters, since a title may hold the user's text.
        text = f"{share:4.0%}  {time_left}{printable(title)}"
        if self._bar.console.is_interactive:
            self._bar.start()
            self._bar.update(self._task, completed=share, description=text, refresh=True)
        else:
            tell(text)

    def provisional(self, summary: Any) -> None:
        """Print the timings so far, from a run's `summary`. The bar is down until next shown."""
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
    """Yield a command's options, with an observer that draws its progress on the terminal.

    `resumable` is the command's name and arguments, if it can go on after an interruption. An
    interruption or a failure then gets a note with the whole command to type.
    """
    # Dask would log a traceback for a lost connection, which is then reported in a sentence.
    for name in ("distributed.batched", "distributed.client", "tornado.application"):
        logging.getLogger(name).addFilter(lambda record: False)

    console = Console(stderr=True)
    bar = Progress(
        TimeElapsedColumn(),
        BarColumn(bar_width=20),
        TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=1,  # Drawing more often would slow the trials.
        transient=True,
        redirect_stdout=False,
    )
    observer = _TerminalObserver(bar, as_json)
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
