"""The CPUs that a call has to itself, when it is only one of many that run at once.

A call is one of the user's calls of a cross-validation function, such as `cross_val_score`.
"""

import math
import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from throughput.search.engine.backends import worker_loop
from throughput.search.engine.joblib_config import is_inside_parallel

# A thread that has made a call within this time is taken to be about to make another.
_BETWEEN_CALLS_SECONDS = 1.0
# The time until which each thread counts as making a call. It is infinite during a call.
_calling_until: dict[threading.Thread, float] = {}


def is_inside_worker() -> bool:
    """Whether this process is one of our own workers, or a child of `multiprocessing`."""
    return worker_loop.is_worker or multiprocessing.parent_process() is not None


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def own_cpus(all_cpus: int) -> Iterator[int | None]:
    """Yield the number of CPUs that this call may use, or None if it has all `all_cpus`.

    joblib's workers, Dask's and our own are told their share in `OMP_NUM_THREADS`. Threads that
    call at the same time, as those of Optuna's `n_jobs` do, divide the CPUs among them.
    """
    thread = threading.current_thread()
    is_nested = _calling_until.get(thread) == math.inf
    _calling_until[thread] = math.inf
    try:
        yield _share_of_cpus(all_cpus)
    finally:
        if not is_nested:
            linger_seconds = 0 if is_main_thread() else _BETWEEN_CALLS_SECONDS
            _calling_until[thread] = monotonic() + linger_seconds


def _share_of_cpus(all_cpus: int) -> int | None:
    """Divide this process's CPUs among the threads that are making calls. None means all CPUs."""
    calling_threads = _count_calling_threads()

    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if is_inside_worker() and thread_limit.isdigit():
        worker_cpus = min(all_cpus, int(thread_limit))
        return max(1, worker_cpus // calling_threads)
    if is_inside_parallel():
        return 1
    if calling_threads > 1:
        return max(1, all_cpus // calling_threads)
    return None


def _count_calling_threads() -> int:
    """Forget the threads that have ended or have stopped making calls, and count the rest."""
    for thread, until in list(_calling_until.items()):
        if until <= monotonic() or not thread.is_alive():
            _calling_until.pop(thread, None)
    return len(_calling_until)
