"""What is built from folds and kept for later calls: fitted steps, and binned rows.

A program may cross-validate the same data many times, as an Optuna study does. A `FoldData` is a
fold's rows, with any of a Pipeline's first steps that were fitted on them. The caller is the
process that asked for the cross-validation, and only there do entries outlast a call.
"""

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
    """Something that was built from a fold, and a guess at its size."""

    value: Any
    size_bytes: float


class KeptWork:
    """The cache of one cross-validation call: what earlier calls left for it, and what it builds.

    It takes no more than `limit_bytes`. A fold must be in use on only one thread at a time.
    """

    def __init__(self, entries: Iterable[tuple[Place, Entry]] = (), limit_bytes: float = 0) -> None:
        self.entries = dict(entries)
        self._limit_bytes = limit_bytes
        # The places that were added since the last call of `new_steps`.
        self._unsent: list[Place] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the `FoldData`, since a library's binned rows can't be pickled."""
        return KeptWork, (self._fold_data_at(self.entries), self._limit_bytes)

    def __contains__(self, place: Place) -> bool:
        return place in self.entries

    def get(self, place: Place, make: Callable[[], Any], size_of: Callable[[Any], float]) -> Any:
        """Return the value at a place, or else `make` it, and keep it if there is room."""
        entry = self.entries.get(place)
        if entry:
            return entry.value

        value = make()
        # Steps that drew unseeded random numbers are not kept. Another call's draws would differ,
        # and a program may be measuring by how much.
        is_random = isinstance(value, FoldData) and value.has_drawn
        if not is_random:
            self._add(place, Entry(value, size_of(value)))
        return value

    def new_steps(self) -> bytes | None:
        """In a worker, pickle the steps that it has fitted since the last time, for `add_steps`.

        Return None if there are none, or if they can't be pickled.
        """
        unsent = self._fold_data_at(self._unsent)
        entries = [(place, entry) for place, entry in unsent if entry.value.has_steps]
        self._unsent = []
        with suppress(Exception):  # Steps that can't be pickled are fitted again.
            return pickling.dumps(entries) if entries else None
        return None

    def add_steps(self, pickled: bytes) -> None:
        """In the caller, keep the steps from a worker's `new_steps`, if they can be unpickled."""
        with suppress(Exception):
            for place, entry in pickle.loads(pickled):
                self._add(place, entry)

    def _add(self, place: Place, entry: Entry) -> None:
        """Keep an entry, unless that would go over the limit."""
        if _total_bytes([*self.entries.values(), entry]) <= self._limit_bytes:
            self.entries[place] = entry
            self._unsent.append(place)

    def _fold_data_at(self, places: Iterable[Place]) -> list[tuple[Place, Entry]]:
        """Return those of some places that hold a `FoldData`, each with its entry."""
        entries = ((place, self.entries[place]) for place in places)
        return [(place, entry) for place, entry in entries if isinstance(entry.value, FoldData)]


class KeptStore:
    """The entries that a process keeps between calls. The least recently used go first."""

    def __init__(self) -> None:
        self._entries: dict[Place, Entry] = {}
        self._lock = Lock()

    def find(self, places: Iterable[Place], limit_bytes: float) -> KeptWork:
        """Return a new call's cache, which starts with the entries that are at any of `places`."""
        with self._lock:
            entries = [(place, self._entries[place]) for place in places if place in self._entries]
        return KeptWork(entries, limit_bytes)

    def keep(self, work: KeptWork, limit_bytes: float) -> None:
        """Take in a finished call's entries, and drop the oldest until all fit in `limit_bytes`."""
        with self._lock:
            for place, entry in work.entries.items():
                self._entries.pop(place, None)  # So that it goes last, as the most recently used.
                self._entries[place] = entry

            excess_bytes = _total_bytes(self._entries.values()) - limit_bytes
            while self._entries and excess_bytes > 0:
                oldest = next(iter(self._entries))
                excess_bytes -= self._entries.pop(oldest).size_bytes


def _total_bytes(entries: Iterable[Entry]) -> float:
    return sum(entry.size_bytes for entry in entries)
