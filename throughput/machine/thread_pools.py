"""Finds the BLAS and OpenMP libraries that this process has loaded, through threadpoolctl."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

# As ".cpython-311-x86_64-linux-gnu.so", which no BLAS or OpenMP library has.
_EXTENSION_SUFFIX = EXTENSION_SUFFIXES[0]
_OMP_PAUSE_HARD = 2


def thread_pools() -> Any:
    """Return a controller of the BLAS and OpenMP libraries that this process has loaded."""
    return _thread_pools(len(sys.modules))


@contextmanager
def openmp_threads(count: int) -> Iterator[None]:
    """Limit OpenMP to `count` threads for the block.

    That limit belongs to the calling thread. BLAS's is the whole process's, and is left alone.
    """
    with ExitStack() as stack:
        for pool in thread_pools().select(user_api="openmp").lib_controllers:
            stack.callback(pool.set_num_threads, pool.get_num_threads())
            pool.set_num_threads(count)
        yield


def stop_openmp_threads() -> bool:
    """Stop this thread's teams of GNU OpenMP threads, and return whether all could be stopped.

    Call it before a fork, or a child that uses GNU OpenMP would hang. Other builds of OpenMP handle
    a fork by themselves.
    """
    pools = thread_pools().select(prefix="libgomp").lib_controllers
    libraries = [pool.dynlib for pool in pools]
    return all(
        hasattr(library, "omp_pause_resource_all")
        and library.omp_pause_resource_all(_OMP_PAUSE_HARD) == 0
        for library in libraries
    )


@cache
def stop_openmp_threads_before_forks() -> None:
    """Stop OpenMP's threads before every later fork, or a child that uses OpenMP would hang.

    The cache registers the hook only once.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=stop_openmp_threads)


@lru_cache(maxsize=1)
def _thread_pools(modules_imported: int) -> Any:
    """Search this process for BLAS and OpenMP libraries, and return threadpoolctl's controller.

    `modules_imported` is only the cache's key: the search is repeated only after further imports.
    """
    from threadpoolctl import ThreadpoolController

    class QuickController(ThreadpoolController):  # type: ignore[misc]
        """Skips Python's extension modules: resolving hundreds of their paths would take 25 ms."""

        def _make_controller_from_path(self, filepath: str) -> None:
            if not filepath.endswith(_EXTENSION_SUFFIX):
                super()._make_controller_from_path(filepath)

    return QuickController()
