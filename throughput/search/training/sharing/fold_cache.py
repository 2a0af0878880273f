"""The cache of what has been built from folds.

A search's candidates use the same folds, so they can reuse what is built from one in stages: its
rows, a Pipeline's fitted steps, and then a library's binned data. `NotShared` is raised by a stage
that finds that its result can't serve several candidates.
"""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from throughput.search.training.sharing.steps import NotShared

# A fold's number, and then a key for each stage that was built from it.
Path = tuple[Hashable, ...]

# Even a tiny entry counts as 1 / _MAX_ENTRIES of the limit, so that their number is bounded.
_MAX_ENTRIES = 128


class FoldCache:
    """A cache of what was built from folds, by its path: the fold's number, then each stage's key.

    Before an entry is built, others are dropped, the least recently used first, until all fit in
    the limit. Those that it is built from stay. So large data is held for one fold at a time.

    Threads may share the cache: one builds an entry, and the others wait for that.
    """

    def __init__(self) -> None:
        # Each is a value and its size in bytes. The most recently used is last.
        self._entries: dict[Path, tuple[Any, float]] = {}
        # The lock of each path that a thread is now getting.
        self._building: dict[Path, Lock] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty cache."""
        return FoldCache, ()

    def __contains__(self, path: Path) -> bool:
        """Whether a path is cached, or a thread is building it now."""
        return path in self._entries or path in self._building

    def get(
        self,
        path: Path,
        make: Callable[[], Any],
        size_of: Callable[[Any], float],
        limit_bytes: float,
    ) -> Any:
        """Return the value at a path, and build it with `make` if it is not there.

        `size_of` gives a value's bytes. If `make` raises `NotShared`, so does each later call.
        """
        with self._lock:
            path_lock = self._building.setdefault(path, Lock())

        with path_lock:
            try:
                entry = self._entries.get(path) or self._build(path, make, size_of, limit_bytes)
                with self._lock:  # Make it the most recently used.
                    self._entries.pop(path, None)
                    self._entries[path] = entry
            finally:
                self._building.pop(path, None)

        value, _ = entry
        if isinstance(value, NotShared):
            raise NotShared(str(value))
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _build(
        self,
        path: Path,
        make: Callable[[], Any],
        size_of: Callable[[Any], float],
        limit_bytes: float,
    ) -> tuple[Any, float]:
        """Make room for a new entry, and return its value and its size in bytes."""
        with self._lock:
            # An entry whose path starts this one is what the new entry is built from.
            droppable = [other for other in self._entries if other != path[: len(other)]]
            for other in droppable:
                held_bytes = sum(size for _, size in self._entries.values())
                if held_bytes > limit_bytes:
                    del self._entries[other]

        least_bytes = limit_bytes / _MAX_ENTRIES
        try:
            value = make()
        except NotShared as refusal:  # It is cached, since finding it out again would cost as much.
            return NotShared(str(refusal)), least_bytes
        return value, max(size_of(value), least_bytes)
