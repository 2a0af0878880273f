"""How many workers the memory has room for, and when one has leaked so much that it must go."""

import os
from collections.abc import Collection
from time import monotonic, thread_time

import psutil

from throughput.system import SYSTEM

_LEAK_CHECK_SECONDS = 0.01
USABLE_MEMORY_SHARE = 0.8
# What a worker is taken to hold until it has been measured: its libraries, and copies of a fold.
_WORKER_BYTES = 100_000_000
DATA_COPIES = 5
# The typed columns, their frame, and a fold's rows of that as they are encoded. With the copies of
# the matrix, that allows 90 bytes for a number in a sweep of Ridge, whose peak is about 80.
_BYTES_PER_CELL = 50
# Until the first models have ended, each is taken to need this, or twice the most seen so far.
UNMEASURED_BYTES = 1_000_000_000
_MIN_INTERVAL_SECONDS, _MAX_CPU_SHARE = 0.2, 0.005


def guessed_worker_bytes(data_bytes: int) -> int:
    return _WORKER_BYTES + DATA_COPIES * data_bytes


def sweep_bytes(rows: int, columns: int, encoded_bytes: int) -> int:
    """Return the most that a table takes in a sweep with one worker."""
    return _BYTES_PER_CELL * rows * (columns + 1) + DATA_COPIES * encoded_bytes


class MemoryBudget:
    """How many workers may train at once, judging by the largest peak of memory of any."""

    def __init__(self, available_bytes: int, guessed_bytes: int, max_workers: int) -> None:
        self._usable_bytes, self._max_workers = USABLE_MEMORY_SHARE * available_bytes, max_workers
        self._guessed_bytes, self.peak_bytes = guessed_bytes, 0
        self.workers = self._first_workers = self._fitting(max(guessed_bytes, UNMEASURED_BYTES))
        self._is_measured = False
        self._next_sample = monotonic() + _MIN_INTERVAL_SECONDS

    def update(self, pids: Collection[int], finished: int) -> None:
        """Sample the workers and their children if that is due. `finished` counts batches."""
        is_measured = finished >= self._first_workers
        may_have_more = is_measured and not self._is_measured and self.workers < self._max_workers
        if monotonic() >= self._next_sample or may_have_more:
            start, peaks = thread_time(), []
            for tree in SYSTEM.process_trees(os.getpid(), pids).values() if pids else ():
                uses = filter(None, map(SYSTEM.memory_use, tree))
                peaks.append(sum(use.private_bytes for use in uses))
            self.note(max(peaks, default=0), is_measured)
            pause = max(_MIN_INTERVAL_SECONDS, (thread_time() - start) / _MAX_CPU_SHARE)
            self._next_sample = monotonic() + pause

    def note(self, peak_bytes: int, is_measured: bool) -> None:
        self.peak_bytes, self._is_measured = max(self.peak_bytes, peak_bytes), is_measured
        if is_measured:  # Where memory can't be read, the guess must do.
            self.workers = self._fitting(self.peak_bytes or self._guessed_bytes)
        else:
            self.workers = min(self._first_workers, self._fitting(2 * self.peak_bytes))

    def _fitting(self, worker_bytes: int) -> int:
        return max(1, min(self._max_workers, int(self._usable_bytes // max(1, worker_bytes))))


class LeakWatch:
    """Measures from the end of the first task, when the libraries have taken what they keep.

    A trainer's own caches stay within a quarter of `memory_limit_bytes`, and so pass for no leak.
    """

    def __init__(self, memory_limit_bytes: int) -> None:
        self._limit_bytes, self._process = memory_limit_bytes, psutil.Process()
        self._first_bytes: int | None = None
        self._first_address_space: int | None = None
        self._next_check = 0.0

    def note_task(self) -> None:
        if self._first_bytes is None:
            self._first_bytes, self._first_address_space = _own_bytes(), SYSTEM.address_space_left()

    def have_taken_half(self) -> bool:
        """Whether half of the room that was left is gone: in memory, or under `ulimit -v`."""
        if self._first_bytes is None or monotonic() < self._next_check:
            return False
        self._next_check = monotonic() + _LEAK_CHECK_SECONDS
        first_space = self._first_address_space
        if first_space and (SYSTEM.address_space_left() or 0) < first_space / 2:
            return True
        # A worker that was past its share from the start has leaked nothing by that.
        room = max(self._limit_bytes - self._first_bytes, self._first_bytes)
        most = self._first_bytes + room / 2
        # The resident size is far quicker to read, but includes the data that workers share.
        return self._process.memory_info().rss > most and _own_bytes() > most


def _own_bytes() -> int:
    use = SYSTEM.memory_use(os.getpid())
    return use.private_bytes if use else 0
