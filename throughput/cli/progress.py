"""What the terminal shows while a command measures or trains, and how to go on if it stops."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from types import TracebackType
from typing import Self

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from throughput.cli.output import tell
from throughput.errors import MeasurementError
from throughput.observer import Observer
from throughput.reporting.terminal import printable
from throughput.units import duration


class ProgressBar:
    """Drawn between trials only, since a thread that redrew it would take CPU time from them.

    Where stderr is not a terminal, each trial gets a line.
    """

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._animated = console.is_interactive
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=1)
        self._start: float | None = None

    def advance(self, title: str, seconds_left: float) -> None:
        self._start = self._start or monotonic()
        spent = monotonic() - self._start
        share = spent / (spent + seconds_left)
        text = f"{share:4.0%}  about {duration(seconds_left)} left  {printable(title)}"
        if self._animated:
            self._bar.start()
            self._bar.update(self._task, completed=share, description=text, refresh=True)
        else:
            tell(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._animated:
            self._bar.stop()


class _Terminal(Observer):
    def __init__(self, bar: ProgressBar, as_json: bool) -> None:
        self._bar, self._as_json = bar, as_json
        self.folder: Path | None = None

    def dashboard(self, link: str) -> None:
        click.echo(f"Dashboard: {link}\n", err=self._as_json)

    def began(self, folder: Path) -> None:
        self.folder = folder

    def progress(self, title: str, seconds_left: float) -> None:
        self._bar.advance(title, seconds_left)

    def warn(self, text: str) -> None:
        tell(f"Warning: {text}")


@contextmanager
def watching(
    resumable: list[str] | None, as_json: bool, **options: str | None
) -> Iterator[Observer]:
    """`resumable` is the command and its experiment, if it can go on with these `options`."""
    # Dask would log a traceback for a lost connection, which is then reported in a sentence.
    for name in ("distributed.batched", "distributed.client", "tornado.application"):
        logging.getLogger(name).addFilter(lambda record: False)
    with ProgressBar() as bar:
        observer = _Terminal(bar, as_json)
        try:
            yield observer
        except (KeyboardInterrupt, MeasurementError) as error:
            if observer.folder and resumable:
                flags = [part for k, v in options.items() if v for part in (f"--{k}", v)]
                command = ["throughput", *resumable, *flags, "--out", str(observer.folder)]
                error.add_note(f"Finished work is kept. Go on with: {shlex.join(command)} --resume")
            raise
