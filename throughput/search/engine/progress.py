"""How much of a search is done, and a forecast of its time."""

from collections.abc import Sequence
from time import monotonic

from throughput.records.layout import Layout
from throughput.search.engine.sources import WorkLeft
from throughput.search.engine.tasks import FitTask


class Progress:
    """The tasks that a search has done and has left, and a forecast of their time.

    It is kept when a search changes backend. A subclass overrides `report` to show it.
    """

    # Reading it takes milliseconds for each worker, so it is done only on request, at the end.
    wants_peak_memory = False
    peak_memory: int | None = None

    def __init__(self) -> None:
        self.started = monotonic()
        self.tasks_done = self.tasks_left = 0
        self.seconds_left: float | None = None
        # The time of the whole search, as it was forecast when a tenth of the work was done.
        self.first_forecast_seconds: float | None = None
        self._cost_done = 0.0
        self.layout = Layout()
        self._reset_timing()

    def report(self) -> None:
        """This is called whenever results have been stored, and ten times a second."""

    def begin_backend(self, layout: Layout) -> None:
        """Start the timing afresh, since another backend's speed says little of this one's."""
        self.layout = layout
        self._reset_timing()

    def _reset_timing(self) -> None:
        self.timed_tasks = 0
        self._timed_cost = self._timed_seconds = 0.0
        # How many models can train at once, and the integral of that over time.
        self._capacity, self._capacity_seconds, self._capacity_since = 0, 0.0, monotonic()

    @property
    def seconds_per_task(self) -> float | None:
        return self._timed_seconds / self.timed_tasks if self.timed_tasks else None

    @property
    def cost_per_task(self) -> float | None:
        return self._timed_cost / self.timed_tasks if self.timed_tasks else None

    @property
    def worker_seconds(self) -> float:
        """The time for which this backend's workers have been ready, summed."""
        return self._capacity_seconds

    def set_capacity(self, models_at_once: int) -> None:
        now = monotonic()
        self._capacity_seconds += self._capacity * (now - self._capacity_since)
        self._capacity, self._capacity_since = models_at_once, now

    def record(self, tasks: Sequence[FitTask], seconds: float, left: WorkLeft) -> None:
        """Count tasks that have ended. `left` includes those that are in flight."""
        cost = sum(task.cost for task in tasks)
        self.tasks_done, self.tasks_left = self.tasks_done + len(tasks), left.tasks
        self._cost_done += cost
        self.timed_tasks += len(tasks)
        self._timed_cost += cost
        self._timed_seconds += seconds
        self.set_capacity(self._capacity)
        if not self._timed_cost or not self._capacity:
            return
        # Tasks in flight are partly done. So forecast all of this backend's work, and take away the
        # time that its workers have had. That is too much if they idled, so half is the least.
        unfinished = max(0, left.cost) * self._timed_seconds / self._timed_cost
        whole = self._timed_seconds + unfinished
        self.seconds_left = max(whole - self._capacity_seconds, unfinished / 2) / self._capacity
        is_a_tenth_done = self._cost_done >= (self._cost_done + left.cost) / 10
        if self.first_forecast_seconds is None and is_a_tenth_done:
            self.first_forecast_seconds = monotonic() - self.started + self.seconds_left
