"""What is built from folds and kept for later calls: fitted steps, and binned rows."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock
from typing import Any, NamedTuple

from throughput.search.training.sharing.steps import FoldData
from throughput.state import pickling

# A hash of all that something is built from, and the number of its fold.
Place = tuple[str, int]


class Entry(NamedTuple):
    value: Any
    size_bytes: float


class KeptWork:
    """One call's entries: those that earlier calls left for it, and those that it builds.

    It takes no more than `limit_bytes`. A fold must be in use on only one thread at a time.
    """

    def __init__(self, entries: Iterable[tuple[Place, Entry]] = (), limit_bytes: float = 0) -> None:
        self.entries = dict(entries)
        self._limit_bytes = limit_bytes
        self._unsent: list[Place] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A library's binned rows can't be pickled."""
        return KeptWork, (self._steps_at(self.entries), self._limit_bytes)

    def __contains__(self, place: Place) -> bool:
        return place in self.entries

    def get(self, place: Place, make: Callable[[], Any], size_of: Callable[[Any], float]) -> Any:
        if entry := self.entries.get(place):
            return entry.value
        value = make()
        # Another call's draws would differ, and a program may be measuring by how much.
        if not (isinstance(value, FoldData) and value.has_drawn):
            self._add(place, Entry(value, size_of(value)))
        return value

    def new_steps(self) -> bytes | None:
        """In a worker, pickle the steps that it has fitted since the last time, for `add_steps`."""
        entries = [own for own in self._steps_at(self._unsent) if own[1].value.has_steps]
        self._unsent = []
        with suppress(Exception):  # Steps that can't be pickled are fitted again.
            return pickling.dumps(entries) if entries else None
        return None

    def add_steps(self, pickled: bytes) -> None:
        with suppress(Exception):
            for place, entry in pickle.loads(pickled):
                self._add(place, entry)

    def _add(self, place: Place, entry: Entry) -> None:
        if _total_bytes([*self.entries.values(), entry]) <= self._limit_bytes:
            self.entries[place] = entry
            self._unsent.append(place)

    def _steps_at(self, places: Iterable[Place]) -> list[tuple[Place, Entry]]:
        entries = ((place, self.entries[place]) for place in places)
        return [(place, entry) for place, entry in entries if isinstance(entry.value, FoldData)]


class Store:
    """The entries that a process keeps between calls. The least recently used go first."""

    def __init__(self) -> None:
        self._entries: dict[Place, Entry] = {}
        self._lock = Lock()

    def find(self, places: Iterable[Place], limit_bytes: float) -> KeptWork:
        with self._lock:
            found = [(place, self._entries[place]) for place in places if place in self._entries]
        return KeptWork(found, limit_bytes)

    def keep(self, work: KeptWork, limit_bytes: float) -> None:
        with self._lock:
            for place, entry in work.entries.items():
                self._entries.pop(place, None)
                self._entries[place] = entry
            excess_bytes = _total_bytes(self._entries.values()) - limit_bytes
            while self._entries and excess_bytes > 0:
                excess_bytes -= self._entries.pop(next(iter(self._entries))).size_bytes


def _total_bytes(entries: Iterable[Entry]) -> float:
    return sum(entry.size_bytes for entry in entries)
