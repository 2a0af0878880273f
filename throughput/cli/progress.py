"""The progress bar, on stderr."""

from time import monotonic
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from throughput.cli.output import tell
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
