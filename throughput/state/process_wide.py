"""A change to the whole process's state that several threads need at once."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Lock
from typing import Any


class ProcessWide:
    """Shares one change to the process's state among the threads that need it.

    The first thread to need the change makes it, and the last to finish undoes it.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @contextmanager
    def held(self, change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """Run the block inside the context `change()`, which only the first holder enters."""
        with self._lock:
            if not self._holders:
                self._undo.enter_context(change())
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _reset(self) -> None:
        """Start with no holders. A forked child does so too, since it has none of their threads."""
        self._lock = Lock()
        self._holders = 0
        self._undo = ExitStack()
