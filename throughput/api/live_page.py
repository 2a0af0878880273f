"""Keeps the dashboard's live page up to date, from the link's first use to the outcome.

The dashboard is a local web server. Its live page shows the progress of a run, which is a
measurement or a sweep, above the report that is read from the run's folder.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic, thread_time
from typing import Any

from throughput.api.run import Run, Sweep, load
from throughput.errors import InputError
from throughput.experiment.setup import ExperimentSetup
from throughput.local.dashboard import Dashboard, listening
from throughput.local.scratch import writing_scratch
from throughput.observer import Observer, Status
from throughput.reporting import live
from throughput.reporting.document import Block, Bullets

# Reading a run may take this much CPU time, and then this share of the run's own time. Only
# thousands of layouts or candidates reach that.
_FREE_SECONDS = 1
_MAX_READING_SHARE = 0.03


class LivePage(Observer):
    """An observer that shows a run's progress on the dashboard, above its report so far.

    It passes every call on to another `observer`. `verb` goes before the title of each step.
    """

    def __init__(self, dashboard: Dashboard, observer: Observer, title: str, verb: str) -> None:
        self.listener = dashboard
        self._observer = observer
        self._title = title
        self._verb = verb
        self._folder: Path | None = None
        self._report: Sequence[Block] = ()
        self._warnings: list[str] = []
        self._started = monotonic()
        self._reading_seconds = 0.0
        self._result: Run | Sweep | None = None

    def dashboard(self, link: str) -> None:
        """Publish a first page, so that the link works as soon as it is shown."""
        self._show(Status("Starting the workers"))
        self._observer.dashboard(link)

    def began(self, folder: Path) -> None:
        """Note the folder in which the run now exists, so that its report can be read."""
        self._folder = folder
        self._observer.began(folder)

    def progress(self, title: str, seconds_left: float | None, share: float | None = None) -> None:
        """Show the current step, with a fresh report. `share` is the part of the work done."""
        self._observer.progress(title, seconds_left, share)
        self._read_report()
        self._show(Status(f"{self._verb}{title}", share or 0, seconds_left))

    def provisional(self, summary: Any) -> None:
        """Pass on a measurement's first table. The page reads its own from the folder."""
        self._observer.provisional(summary)

    def warn(self, text: str) -> None:
        self._warnings.append(text)
        self._observer.warn(text)

    def finishing(self, result: Run | Sweep) -> None:
        """Keep the result for the last page, and show that its reports are being written."""
        self._result = result
        self._show(Status("Writing the report", 1))

    def _show(self, status: Status) -> None:
        """Publish the page: this status, the warnings so far, and the report as last read."""
        blocks = [*live.status_section(status), Bullets(self._warnings), *self._report]
        with writing_scratch():  # The page is a temporary file, so this explains a full disk.
            self.listener.publish(self._html(blocks, is_running=True))

    def last_page(self, error: BaseException | None, is_tuning: bool) -> str:
        """Return the HTML of the outcome, above the same report as the stored page has.

        `error` is what stopped the run, or None if it finished. `is_tuning` says that it was a run
        of `tune`, which can't be resumed.
        """
        if not error:
            assert self._result and self._result.path
            outcome = live.finished(self._result.path / "report.html", self._result._statuses)
            return self._html([outcome, *self._result._page()], is_running=False)

        self._reading_seconds = 0  # So that the run is read once more, whatever that has cost.
        with suppress(InputError):  # The error may be that the folder was damaged.
            self._read_report()
        outcome = live.stopped(error, self._folder, is_tuning)
        return self._html([outcome, Bullets(self._warnings), *self._report], is_running=False)

    def _read_report(self) -> None:
        """Read the report afresh from the run's folder, unless reading has used up its time."""
        allowed_seconds = _FREE_SECONDS + _MAX_READING_SHARE * (monotonic() - self._started)
        if self._folder and self._reading_seconds <= allowed_seconds:
            start = thread_time()  # One wait for a busy CPU or a slow disk must not stop the page.
            self._report = load(self._folder)._page(is_running=True)
            self._reading_seconds += thread_time() - start

    def _html(self, blocks: Sequence[Block], is_running: bool) -> str:
        """Render the page. While it `is_running`, it keeps asking the server for a newer one."""
        from throughput.reporting.files import drawn_charts, render_html

        stage = "running" if is_running else "ended"
        return render_html(self._title, blocks, drawn_charts(blocks), stage)


@contextmanager
def live_page(
    address: str | None, observer: Observer, setup: ExperimentSetup, verb: str = ""
) -> Iterator[LivePage | None]:
    """Serve a live page at an address during the block, and yield it, or None for "off".

    At the end, a browser that has the page open gets the outcome. `verb` goes before the title of
    each step, and the `observer` still gets all the progress.
    """
    with listening(address) as dashboard:
        if not dashboard:
            yield None
            return

        name = setup.experiment.name
        title = f"{name}: {setup.label}" if setup.label else name
        page = LivePage(dashboard, observer, title, verb)
        is_tuning = bool(setup.budget_seconds)
        try:
            yield page
        except BaseException as error:
            dashboard.end(partial(page.last_page, error, is_tuning))
            raise
        dashboard.end(partial(page.last_page, None, is_tuning))
