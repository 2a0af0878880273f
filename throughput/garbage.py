"""Holds back Python's garbage collector in our own processes, where it would find next to none."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_rarely() -> None:
    """Make the garbage collector run less often in this process.

    At Python's usual rate, it takes a tenth of the time of large imports.
    """
    gc.set_threshold(100_000)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause the garbage collector for a block of imports, of whose time it would take a fifth."""
    gc.disable()
    try:
        yield
    finally:
        # The imports' objects last as long as the process, so they need never be scanned.
        gc.freeze()
        gc.enable()
