"""The work that a sweep has left."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from throughput.search.work import Unit


@dataclass
class Backlog:
    """It outlasts a change of workers, and holds the forecast."""

    units: Iterator[Unit]
    count: int
    cost: float
    started: float = field(default_factory=monotonic)
    # For the whole sweep, as it looked when a tenth of it was done.
    first_forecast_seconds: float | None = None
    seconds_left: float | None = None
    done_cost: float = 0
    done_count: int = 0

    @classmethod
    def of(cls, units: Iterable[Unit]) -> "Backlog":
        """Start the longest first, so that the end is not one worker on a long unit."""
        ordered = sorted(units, key=lambda unit: -unit.cost)
        return cls(iter(ordered), len(ordered), sum(unit.cost for unit in ordered))


@dataclass
class Pace:
    """What one crew has done of a backlog, and the seconds that it took them."""

    backlog: Backlog
    cost: float = 0
    count: int = 0
    seconds: float = 0
    # The seconds that all places for a model have had so far, used or not.
    _offered: float = 0
    _places: int = 0
    _at: float = field(default_factory=monotonic)

    @property
    def unit_seconds(self) -> float | None:
        return self.seconds / self.count if self.count else None

    def set_places(self, places: int) -> None:
        now = monotonic()
        self._offered += self._places * (now - self._at)
        self._places, self._at = places, now

    def note(self, units: list[Unit], seconds: float) -> None:
        backlog, cost = self.backlog, sum(unit.cost for unit in units)
        backlog.done_cost += cost
        backlog.done_count += len(units)
        self.cost, self.count = self.cost + cost, self.count + len(units)
        self.seconds += seconds
        self.set_places(self._places)
        if not self.cost or not self._places:
            return
        # Units in flight are partly done, so the forecast is of the whole, less the time spent.
        whole = (backlog.cost - backlog.done_cost + self.cost) * self.seconds / self.cost
        left = max(whole - self._offered, (whole - self.seconds) / 2) / self._places
        backlog.seconds_left = left
        if backlog.first_forecast_seconds is None and backlog.done_cost >= backlog.cost / 10:
            backlog.first_forecast_seconds = monotonic() - backlog.started + left
