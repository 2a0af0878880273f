"""Tells an observer how a sweep is going."""

from time import monotonic

from throughput.observer import Observer
from throughput.records.layout import Layout
from throughput.search.callers.sweeps.results import ResultStore
from throughput.search.engine.progress import Progress
from throughput.search.engine.sources.race import fits_left
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.units import plural


class SweepProgress(Progress):
    """It reports ever less often, and passes each warning on once."""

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
        """`race` is the board of a sweep that prunes."""
        self._results = results
        self._race = race

    def begin_backend(self, layout: Layout) -> None:
        super().begin_backend(layout)
        self.report()

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._observer.warn(text)

    def report(self) -> None:
        results, race = self._results, self._race
        done = results.trained + results.failed + (len(race.screen_scores) if race else 0)
        left = fits_left(race) if race else results.total - done
        spent = monotonic() - self.started
        if done == self._reported or (spent < self._next_report and left):
            return
        self._reported = done
        if done:
            self._next_report = spent + max(0.5, min(30, spent / 50))
        # A race may take in more candidates, and the bar must not go back for that.
        self._share = max(self._share, done / max(1, done + left))
        seconds_left = self.seconds_left if left and not race else None
        self._observer.progress(self._doing(), seconds_left, self._share)

    def _doing(self) -> str:
        results, race = self._results, self._race
        counts = f"{results.trained:,} of {results.total:,} {results.unit}s done"
        if race and race.screen_scores and len(race.screen_scores) < race.count:
            counts = f"{len(race.screen_scores):,} of {race.count:,} screens done"
        elif race:
            pruned = f"{race.pruned:,} of {plural(race.count, 'candidate')} pruned"
            counts = f"{plural(results.trained, 'fit')} done, with {pruned}"
        failures = f", and {results.failed:,} failed" if results.failed else ""
        return f"Training at {self.layout}: {counts}{failures}"
