"""How much of a search is done, and a forecast of its time.

A task's cost is a guess at its time, in any unit. A backend is what runs the tasks, such as the
calling process or a pool of workers.
"""

from collections.abc import Sequence
from time import monotonic

from throughput.records.layout import Layout
from throughput.search.engine.sources import WorkLeft
from throughput.search.engine.tasks import FitTask


class Progress:
    """Counts the tasks that a search has done, and forecasts the time that it has left.

    One object lasts the whole search, even if the backend changes. The timing figures are those of
    the current backend alone. A subclass overrides `report` to show the progress.
    """

    # Reading the memory takes milliseconds for each worker, so it is done on request, at the end.
    wants_peak_memory = False
    peak_memory: int | None = None

    def __init__(self) -> None:
        self.started = monotonic()
        self.tasks_done = 0
        self.seconds_left: float | None = None
        # The time of the whole search, as it was forecast when a tenth of the work was done.
        self.first_forecast_seconds: float | None = None
        self._cost_done = 0.0
        self.layout = Layout()
        self._reset_timing()

    def report(self) -> None:
        """Show the progress. It is called after results are stored, and ten times a second."""

    def begin_backend(self, layout: Layout) -> None:
        """Start the timing afresh for a new backend, of whose speed the last one's says little."""
        self.layout = layout
        self._reset_timing()

    def _reset_timing(self) -> None:
        """Zero the totals that are kept for the current backend."""
        self.timed_tasks = 0
        self._timed_cost = 0.0
        self._timed_seconds = 0.0

        # How many models can train at once, and the integral of that over time.
        self._capacity = 0
        self._capacity_seconds = 0.0
        self._capacity_since = monotonic()

    @property
    def seconds_per_task(self) -> float | None:
        """The mean time of the tasks that this backend has ended, or None before the first."""
        return self._timed_seconds / self.timed_tasks if self.timed_tasks else None

    @property
    def cost_per_task(self) -> float | None:
        """The mean guessed cost of the tasks that this backend has ended, or None before any."""
        return self._timed_cost / self.timed_tasks if self.timed_tasks else None

    @property
    def worker_seconds(self) -> float:
        """The time for which this backend's workers have been ready, summed."""
        return self._capacity_seconds

    def set_capacity(self, models_at_once: int) -> None:
        """Note how many models can train at once from now, and update `worker_seconds`."""
        now = monotonic()
        self._capacity_seconds += self._capacity * (now - self._capacity_since)
        self._capacity = models_at_once
        self._capacity_since = now

    def record(self, tasks: Sequence[FitTask], seconds: float, left: WorkLeft) -> None:
        """Count tasks that have ended after `seconds` in all, and update the forecast.

        `left` is the work that is still to do, including the tasks that are running.
        """
        cost = sum(task.cost for task in tasks)
        self.tasks_done += len(tasks)
        self._cost_done += cost
        self.timed_tasks += len(tasks)
        self._timed_cost += cost
        self._timed_seconds += seconds
        self.set_capacity(self._capacity)  # This brings the workers' time up to now.
        if not self._timed_cost or not self._capacity:
            return

        self.seconds_left = self._forecast_seconds(left.cost)
        is_a_tenth_done = self._cost_done >= (self._cost_done + left.cost) / 10
        if self.first_forecast_seconds is None and is_a_tenth_done:
            self.first_forecast_seconds = monotonic() - self.started + self.seconds_left

    def _forecast_seconds(self, cost_left: float) -> float:
        """Forecast the time until tasks with a total cost of `cost_left` have all ended.

        Running tasks are partly done. So this forecasts all of the backend's work, and takes away
        the time that its workers have had. That takes away too much if they idled, so at least
        half of the unfinished tasks' time is counted.
        """
        unfinished_seconds = max(0, cost_left) * self._timed_seconds / self._timed_cost
        total_seconds = self._timed_seconds + unfinished_seconds
        work_seconds_left = max(total_seconds - self._capacity_seconds, unfinished_seconds / 2)
        return work_seconds_left / self._capacity
