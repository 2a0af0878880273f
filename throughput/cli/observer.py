"""What the terminal shows while a grid runs, and how to go on if it stops."""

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
        click.echo(f"Dashboard: {link}/status\n", err=self._as_json)

    def began(self, folder: Path) -> None:
        self.folder = folder

    def trial(self, title: str, seconds_left: float) -> None:
        self._bar.advance(title, seconds_left)


@contextmanager
def watching(experiment: str, as_json: bool) -> Iterator[Observer]:
    with ProgressBar() as bar:
        observer = _Terminal(bar, as_json)
        try:
            yield observer
        except (KeyboardInterrupt, MeasurementError) as error:
            if observer.folder:
                command = ["throughput", "grid", experiment, "--out", str(observer.folder)]
                error.add_note(
                    f"Finished trials are kept. Go on with: {shlex.join(command)} --resume"
                )
            raise
