"""The cache of what has been built from folds."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from throughput.search.training.sharing.steps import NotShared

Path = tuple[Hashable, ...]

_MAX_ENTRIES = 128


class FoldCache:
    """What was built from folds, by its path: the fold's number, then a key for each stage.

    The entries that an entry is built from stay. Before it is built, others are dropped, the least
    recently used first, until all fit in the limit. So large data is held for one fold at a time.
    Threads may share it: one builds an entry, and the others wait for that.
    """

    def __init__(self) -> None:
        # Each is a value and its size in bytes. The most recently used is last.
        self._entries: dict[Path, tuple[Any, float]] = {}
        self._building: dict[Path, Lock] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FoldCache, ()

    def __contains__(self, path: Path) -> bool:
        return path in self._entries or path in self._building

    def get(
        self,
        path: Path,
        make: Callable[[], Any],
        size_of: Callable[[Any], float],
        limit_bytes: float,
    ) -> Any:
        with self._lock:
            building = self._building.setdefault(path, Lock())
        with building:
            try:
                entry = self._entries.get(path) or self._build(path, make, size_of, limit_bytes)
                with self._lock:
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
        with self._lock:
            for other in [other for other in self._entries if other != path[: len(other)]]:
                if sum(size for _, size in self._entries.values()) > limit_bytes:
                    del self._entries[other]
        least_bytes = limit_bytes / _MAX_ENTRIES
        try:
            made = make()
        except NotShared as refusal:  # Finding that out again would cost as much.
            return NotShared(str(refusal)), least_bytes
        return made, max(size_of(made), least_bytes)
