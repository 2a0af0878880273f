"""Finds the BLAS and OpenMP libraries that this process has loaded, through threadpoolctl."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

# As ".cpython-311-x86_64-linux-gnu.so", which no BLAS or OpenMP library has.
_EXTENSION_SUFFIX = EXTENSION_SUFFIXES[0]


def thread_pools() -> Any:
    """Return a controller of the BLAS and OpenMP libraries that this process has loaded."""
    return _thread_pools(len(sys.modules))


@contextmanager
def openmp_threads(count: int) -> Iterator[None]:
    """Set OpenMP's limit, which belongs to this thread, and leave the process's BLAS alone."""
    with ExitStack() as stack:
        for pool in thread_pools().select(user_api="openmp").lib_controllers:
            stack.callback(pool.set_num_threads, pool.get_num_threads())
            pool.set_num_threads(count)
        yield


@lru_cache(maxsize=1)
def _thread_pools(modules_imported: int) -> Any:
    """The libraries are looked for again only after further imports."""
    from threadpoolctl import ThreadpoolController

    class OfLikelyFiles(ThreadpoolController):  # type: ignore[misc]
        """Resolving the path of each of hundreds of extension modules would take 25 ms."""

        def _make_controller_from_path(self, filepath: str) -> None:
            if not filepath.endswith(_EXTENSION_SUFFIX):
                super()._make_controller_from_path(filepath)

    return OfLikelyFiles()
