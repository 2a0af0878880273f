"""Keeps the dashboard's page up to date. It is drawn between trials, never during one."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic

from throughput.analysis.results import Summary
from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.local.dashboard import publish
from throughput.records.run import Manifest

# From the run so far, the trial now running, the seconds spent and those left, to HTML.
DrawPage = Callable[[Summary, str, float, float], str]

_MAX_COST = 0.05  # Of the run's time. It only matters for grids of thousands of layouts.


class LivePage:
    def __init__(self, scratch: Path, manifest: Manifest, run: str, draw: DrawPage) -> None:
        self._scratch, self._manifest, self._run, self._draw = scratch, manifest, run, draw
        self._seconds_drawing = 0.0

    def update(self, log: TrialLog, title: str, seconds_left: float) -> None:
        spent = sum(trial.wall_seconds for trial in log.trials)
        if self._seconds_drawing > 1 + _MAX_COST * spent:
            return
        start = monotonic()
        summary = summarise(self._manifest, log.trials, self._run)
        publish(self._scratch, self._draw(summary, title, spent, seconds_left))
        self._seconds_drawing += monotonic() - start
