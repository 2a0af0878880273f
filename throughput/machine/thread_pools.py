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
    """Set OpenMP's limit, which belongs to this thread, and leave the process's BLAS alone."""
    with ExitStack() as stack:
        for pool in thread_pools().select(user_api="openmp").lib_controllers:
            stack.callback(pool.set_num_threads, pool.get_num_threads())
            pool.set_num_threads(count)
        yield


def stop_openmp_threads() -> bool:
    """Stop this thread's teams of GNU OpenMP threads, and return whether all could be stopped.

    Other builds of OpenMP handle a fork by themselves.
    """
    libraries = [own.dynlib for own in thread_pools().select(prefix="libgomp").lib_controllers]
    return all(
        hasattr(library, "omp_pause_resource_all")
        and library.omp_pause_resource_all(_OMP_PAUSE_HARD) == 0
        for library in libraries
    )


@cache
def stop_openmp_threads_before_forks() -> None:
    """From now on, a process that this one forks does not hang in its first use of OpenMP."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=stop_openmp_threads)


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
