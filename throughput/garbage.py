"""Holds back Python's garbage collector in our own processes, where it would find next to none."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_rarely() -> None:
    """Looking for garbage as often as Python does takes a tenth of the time of large imports."""
    gc.set_threshold(100_000)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause the collector, which would take a fifth of an import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # What they made lasts as long as the process, so it need never be looked at.
        gc.enable()
