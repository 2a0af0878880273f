"""Tells a worker when its models have leaked so much memory that a new one should replace it."""

import os
from time import monotonic

import psutil

from throughput.system import SYSTEM

_INTERVAL_SECONDS = 0.01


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
        self._next_check = monotonic() + _INTERVAL_SECONDS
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
