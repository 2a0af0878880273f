"""What the terminal shows while a command measures or trains, and how to go on if it stops."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from throughput.cli.progress import ProgressBar
from throughput.errors import MeasurementError
from throughput.measurement.grid_run import Observer


class _Terminal(Observer):
    def __init__(self, bar: ProgressBar, as_json: bool) -> None:
        self._bar, self._as_json = bar, as_json
        self.folder: Path | None = None

    def dashboard(self, link: str) -> None:
        click.echo(f"Dashboard: {link}\n", err=self._as_json)

    def began(self, folder: Path) -> None:
        self.folder = folder

    def trial(self, title: str, seconds_left: float) -> None:
        self._bar.advance(title, seconds_left)


@contextmanager
def watching(resumable: list[str] | None, as_json: bool) -> Iterator[Observer]:
    """`resumable` is the command and its experiment, if it can go on after a stop."""
    with ProgressBar() as bar:
        observer = _Terminal(bar, as_json)
        try:
            yield observer
        except (KeyboardInterrupt, MeasurementError) as error:
            if observer.folder and resumable:
                command = ["throughput", *resumable, "--out", str(observer.folder)]
                error.add_note(f"Finished work is kept. Go on with: {shlex.join(command)} --resume")
            raise
