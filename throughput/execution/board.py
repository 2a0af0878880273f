"""The few numbers that a trial's workers and its host share, in a mapped file.

Workers take their model indices and close the window here, with no message to anyone: a round
trip through the scheduler for each model costs a quarter of a 20 ms model's time.
"""

import fcntl
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

_NEXT_INDEX, _OWING, _CLOSED_AT, _RELEASED, _HEADER = range(5)


class Board:
    """Times are on the monotonic clock, which all processes of a machine share."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
        self._cells = memoryview(mmap.mmap(self._file.fileno(), 0)).cast("d")
        workers = (len(self._cells) - _HEADER) // 2
        # For each worker: its models so far, and when the one in flight began, or 0.
        self.finished = self._cells[_HEADER : _HEADER + workers]
        self.busy_since = self._cells[_HEADER + workers :]

    @classmethod
    def create(cls, path: Path, workers: int) -> "Board":
        path.write_bytes(bytes(8 * (_HEADER + 2 * workers)))
        return cls(path)

    def reset(self, first_index: int) -> None:
        """Forget the warm-up."""
        for at in range(len(self._cells)):
            self._cells[at] = 0.0
        self._cells[_OWING] = len(self.finished)
        self._cells[_NEXT_INDEX] = first_index

    def take_index(self) -> int:
        with self._locked():
            self._cells[_NEXT_INDEX] += 1
            return int(self._cells[_NEXT_INDEX]) - 1

    def count(self, worker: int, fewest: int, earliest_close: float) -> bool:
        """Count a finished model, unless the window has closed. The last one needed closes it."""
        with self._locked():
            if self._cells[_CLOSED_AT]:
                return False
            self.finished[worker] += 1
            self._cells[_OWING] -= self.finished[worker] == fewest
            if not self._cells[_OWING] and (now := monotonic()) >= earliest_close:
                self._cells[_CLOSED_AT] = now
            return True

    @property
    def closed(self) -> bool:
        return bool(self._cells[_CLOSED_AT])

    @property
    def released(self) -> bool:
        """Whether the host has read its counters, so that idling no longer shows in them."""
        return bool(self._cells[_RELEASED])

    def release(self) -> None:
        self._cells[_RELEASED] = 1.0

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
