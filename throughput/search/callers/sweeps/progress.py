"""Tells an observer how a sweep is going.

A sweep that prunes is a race: it drops losing candidates as their scores come in, so its number of
fits is not known ahead. It may first score a screen, or quick version, of each candidate.
"""

from time import monotonic

from throughput.observer import Observer
from throughput.records.layout import Layout
from throughput.search.callers.sweeps.results import ResultStore
from throughput.search.engine.progress import Progress
from throughput.search.engine.sources.race import fits_left
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.units import plural

# The pause between reports is the time so far divided by this, within the two limits.
_PAUSE_DIVISOR = 50
_MIN_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 30


class SweepProgress(Progress):
    """Reports a sweep's progress ever less often, and passes each warning on once."""

    wants_peak_memory = True
    _results: ResultStore
    _race: Scoreboard | None

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        self._next_report = 0.0
        self._reported = -1
        self._share = 0.0
        self.warnings: list[str] = []

    def follow(self, results: ResultStore, race: Scoreboard | None) -> None:
        """Set what the reports count. `race` is the board of a sweep that prunes, or else None."""
        self._results = results
        self._race = race

    def begin_backend(self, layout: Layout) -> None:
        """Start the timing afresh for a new set of workers at this layout, and report that."""
        super().begin_backend(layout)
        self.report()

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._observer.warn(text)

    def report(self) -> None:
        """Tell the observer how far the sweep is, if that has changed and a report is due."""
        results = self._results
        race = self._race
        screens = len(race.screen_scores) if race else 0
        done = results.trained + results.failed + screens
        left = fits_left(race) if race else results.total - done
        spent = monotonic() - self.started
        if done == self._reported or (spent < self._next_report and left):
            return

        self._reported = done
        if done:
            pause = max(_MIN_PAUSE_SECONDS, min(_MAX_PAUSE_SECONDS, spent / _PAUSE_DIVISOR))
            self._next_report = spent + pause
        # A race may take in more candidates, and the bar must not go back for that.
        self._share = max(self._share, done / max(1, done + left))
        seconds_left = self.seconds_left if left and not race else None
        self._observer.progress(self._status_text(), seconds_left, self._share)

    def _status_text(self) -> str:
        """Word the progress, as in "Training at 4x1: 12 of 40 fits done"."""
        results = self._results
        race = self._race
        counts = f"{results.trained:,} of {results.total:,} {results.unit}s done"
        if race and race.screen_scores and len(race.screen_scores) < race.count:
            counts = f"{len(race.screen_scores):,} of {race.count:,} screens done"
        elif race:
            pruned = f"{race.pruned:,} of {plural(race.count, 'candidate')} pruned"
            counts = f"{plural(results.trained, 'fit')} done, with {pruned}"
        failures = f", and {results.failed:,} failed" if results.failed else ""
        return f"Training at {self.layout}: {counts}{failures}"
