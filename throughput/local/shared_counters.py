"""The few numbers that a trial's workers and its supervisor share, in a mapped file.

Workers take their model indices and close the window here, with no message to anyone: a round
trip through the scheduler for each model costs a quarter of a 20 ms model's time.
"""

import mmap
from pathlib import Path
from time import monotonic

import locket

_NEXT_INDEX, _CLOSED, _RELEASED, _HEADER_LENGTH = range(4)


class SharedCounters:
    """Times are on the monotonic clock, which all processes of a machine share.

    Only the next index needs a lock. Every other number has one writer, or is only ever set to 1.
    """

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._lock = locket.lock_file(str(path.with_suffix(".lock")))
        # For each worker: its models so far, when the one in flight began or else 0, and whether
        # it has finished as many models as the window needs of it.
        self.finished, self.busy_since, self._has_enough = (
            self._numbers[_HEADER_LENGTH + column :: 3] for column in range(3)
        )

    @classmethod
    def create(cls, path: Path, workers: int) -> "SharedCounters":
        path.write_bytes(bytes(8 * (_HEADER_LENGTH + 3 * workers)))
        return cls(path)

    def reset(self, first_index: int) -> None:
        """Forget the warm-up."""
        for position in range(len(self._numbers)):
            self._numbers[position] = 0.0
        self._numbers[_NEXT_INDEX] = first_index

    def take_indices(self, count: int) -> range:
        with self._lock:
            first = int(self._numbers[_NEXT_INDEX])
            self._numbers[_NEXT_INDEX] += count
        return range(first, first + count)

    def count(self, worker: int, min_models: int, earliest_close: float) -> bool:
        """Count a finished model, unless the window has closed. The last one needed closes it."""
        if self.closed:
            return False
        self.finished[worker] += 1
        self._has_enough[worker] = self.finished[worker] >= min_models
        if monotonic() >= earliest_close and all(self._has_enough):
            self._numbers[_CLOSED] = 1.0
        return True

    @property
    def closed(self) -> bool:
        return bool(self._numbers[_CLOSED])

    @property
    def released(self) -> bool:
        """Whether the supervisor has read its telemetry, so that idling no longer shows in it."""
        return bool(self._numbers[_RELEASED])

    def release(self) -> None:
        self._numbers[_RELEASED] = 1.0
