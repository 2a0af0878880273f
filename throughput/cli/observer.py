"""What the terminal shows while a command measures or trains, and how to go on if it stops."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from throughput.cli.output import tell
from throughput.cli.progress import ProgressBar
from throughput.errors import MeasurementError
from throughput.measurement.observer import Observer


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
