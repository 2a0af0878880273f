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
# Samples of the workers' memory are at least this far apart, and take at most this share of a CPU.
_MIN_INTERVAL_SECONDS = 0.2
_MAX_CPU_SHARE = 0.005


def guessed_worker_bytes(data_bytes: int) -> int:
    """Guess the memory that one worker needs to train on data of this size."""
    return _WORKER_BYTES + DATA_COPIES * data_bytes


def sweep_bytes(rows: int, columns: int, encoded_bytes: int) -> int:
    """Estimate the peak memory of a one-worker sweep on a table of features and a target.

    `encoded_bytes` is the size of the matrix that the features become. A sweep is a run of
    `throughput sweep`, which reads the table and encodes it itself.
    """
    return _BYTES_PER_CELL * rows * (columns + 1) + DATA_COPIES * encoded_bytes


class MemoryBudget:
    """Keeps `workers`, the number that may train at once, to what the memory has room for.

    Each worker is taken to need the largest peak of any so far. `guessed_bytes` is one worker's
    need before any has been measured.
    """

    def __init__(self, available_bytes: int, guessed_bytes: int, max_workers: int) -> None:
        self._usable_bytes = USABLE_MEMORY_SHARE * available_bytes
        self._max_workers = max_workers
        self._guessed_bytes = guessed_bytes
        self.peak_bytes = 0
        self._first_workers = self._workers_that_fit(max(guessed_bytes, UNMEASURED_BYTES))
        self.workers = self._first_workers
        self._is_measured = False
        self._next_sample = monotonic() + _MIN_INTERVAL_SECONDS

    def update(self, pids: Collection[int], finished: int) -> None:
        """Sample the memory of the workers `pids`, if that is due, and revise the budget.

        `finished` counts the batches that have ended. The peak is trusted once there is one for
        each of the first workers, and is then sampled at once if that might allow more workers.
        """
        is_measured = finished >= self._first_workers
        may_allow_more = is_measured and not self._is_measured and self.workers < self._max_workers
        if monotonic() < self._next_sample and not may_allow_more:
            return

        start = thread_time()
        self.note(_largest_worker_bytes(pids), is_measured)
        sampling_seconds = thread_time() - start
        pause = max(_MIN_INTERVAL_SECONDS, sampling_seconds / _MAX_CPU_SHARE)
        self._next_sample = monotonic() + pause

    def note(self, peak_bytes: int, is_measured: bool) -> None:
        """Revise `workers` for a sample of one worker's memory.

        `is_measured` says that the first models have ended. Until then, a worker is taken to need
        twice the peak, and the number can't rise above the first.
        """
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self._is_measured = is_measured
        if is_measured:  # Where memory can't be read, the guess must do.
            self.workers = self._workers_that_fit(self.peak_bytes or self._guessed_bytes)
        else:
            self.workers = min(self._first_workers, self._workers_that_fit(2 * self.peak_bytes))

    def _workers_that_fit(self, worker_bytes: int) -> int:
        """Return how many workers of this size have room, from 1 up to the maximum."""
        room_for = int(self._usable_bytes // max(1, worker_bytes))
        return max(1, min(self._max_workers, room_for))


def _largest_worker_bytes(pids: Collection[int]) -> int:
    """Return the largest peak of private memory of any worker, with its children's."""
    if not pids:
        return 0

    totals = []
    for tree in SYSTEM.process_trees(os.getpid(), pids).values():
        uses = [SYSTEM.memory_use(pid) for pid in tree]
        totals.append(sum(use.private_bytes for use in uses if use))
    return max(totals, default=0)


class LeakWatch:
    """Tells when the tasks in this process have leaked so much memory that it should be replaced.

    Growth counts from the end of the first task, when the libraries have taken what they keep. A
    trainer's own caches stay within a quarter of `memory_limit_bytes`, so are not taken for a leak.
    """

    def __init__(self, memory_limit_bytes: int) -> None:
        self._limit_bytes = memory_limit_bytes
        self._process = psutil.Process()
        # The private memory in use, and the address space left, when the first task ended.
        self._first_bytes: int | None = None
        self._first_address_space: int | None = None
        self._next_check = 0.0

    def note_task(self) -> None:
        """Note that a task has ended. The memory after the first is the baseline."""
        if self._first_bytes is None:
            self._first_bytes = _private_bytes()
            self._first_address_space = SYSTEM.address_space_left()

    def has_leaked_too_much(self) -> bool:
        """Whether leaks have used half the room that was left, in memory or under `ulimit -v`."""
        if self._first_bytes is None or monotonic() < self._next_check:
            return False
        self._next_check = monotonic() + _LEAK_CHECK_SECONDS

        if self._first_address_space:
            space_left = SYSTEM.address_space_left() or 0
            if space_left < self._first_address_space / 2:
                return True

        # A worker that was past its share from the start has leaked nothing by that.
        room = max(self._limit_bytes - self._first_bytes, self._first_bytes)
        max_bytes = self._first_bytes + room / 2
        # The resident size is far quicker to read, but includes the data that workers share.
        return self._process.memory_info().rss > max_bytes and _private_bytes() > max_bytes


def _private_bytes() -> int:
    """Return the peak of this process's private memory, or 0 if it can't be read."""
    use = SYSTEM.memory_use(os.getpid())
    return use.private_bytes if use else 0
