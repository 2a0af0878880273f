"""The CPUs that a call has to itself, when it is only one of many that run at once."""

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
# Until when each thread counts as a caller.
_callers: dict[threading.Thread, float] = {}


def is_inside_worker() -> bool:
    return worker_loop.is_worker or multiprocessing.parent_process() is not None


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def own_cpus(all_cpus: int) -> Iterator[int | None]:
    """Yield this call's share of the CPUs, or None if it has them all.

    joblib's workers, Dask's and our own are told their share in a variable. Threads that call at
    the same time, as those of Optuna's `n_jobs` do, divide the CPUs among them.
    """
    thread = threading.current_thread()
    is_nested = _callers.get(thread) == math.inf
    _callers[thread] = math.inf
    try:
        yield _share(all_cpus)
    finally:
        if not is_nested:
            _callers[thread] = monotonic() + (0 if is_main_thread() else _BETWEEN_CALLS_SECONDS)


def _share(all_cpus: int) -> int | None:
    for thread, until in list(_callers.items()):
        if until <= monotonic() or not thread.is_alive():
            _callers.pop(thread, None)
    callers = len(_callers)
    told = os.environ.get("OMP_NUM_THREADS", "")
    if is_inside_worker() and told.isdigit():
        return max(1, min(all_cpus, int(told)) // callers)
    if is_inside_parallel():
        return 1
    return max(1, all_cpus // callers) if callers > 1 else None
