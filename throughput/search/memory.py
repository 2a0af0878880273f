"""How many of a pool's workers may train at once, judging by the memory that they really use."""

import os
from collections.abc import Collection
from time import monotonic, thread_time

from throughput.machine.resources import process_trees
from throughput.system import SYSTEM

USABLE_SHARE = 0.8
# Until the first models have ended, each is taken to need this, or twice the most seen so far.
UNMEASURED_BYTES = 1_000_000_000
_MIN_INTERVAL_SECONDS, _MAX_CPU_SHARE = 0.2, 0.005


class MemoryLimit:
    """`workers` is the most that may train now. It follows the largest peak of any worker."""

    def __init__(self, available_bytes: int, guessed_bytes: int, max_workers: int) -> None:
        self._usable_bytes, self._most_workers = USABLE_SHARE * available_bytes, max_workers
        self._guessed_bytes, self.peak_bytes = guessed_bytes, 0
        self.workers = self._first_workers = self._fitting(max(guessed_bytes, UNMEASURED_BYTES))
        self._is_measured, self._next_sample = False, 0.0

    def update(self, pids: Collection[int], finished: int) -> None:
        """Sample the workers and their children if that is due. `finished` counts their tasks."""
        is_measured = finished >= self._first_workers
        if monotonic() >= self._next_sample or is_measured != self._is_measured:
            start, peaks = thread_time(), []
            for family in process_trees(os.getpid(), pids).values():
                footprints = filter(None, map(SYSTEM.memory_use, family))
                peaks.append(sum(each.private_bytes for each in footprints))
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
        return max(1, min(self._most_workers, int(self._usable_bytes // max(1, worker_bytes))))
