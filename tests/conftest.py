"""The order of the tests, and what keeps them quick."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from unittest.mock import patch

import pytest

collect_ignore = [] if sys.platform == "win32" else ["windows"]

# These start processes. With the quick folders last, two test workers finish together.
SLOW_FOLDERS = {"api", "cli", "real", "remote", "reporting", "search", "workloads"}
# These leave threads of polars or CatBoost running. From then on, a test's own code gets fresh
# workers, which take seconds where forked ones take milliseconds.
FILES_THAT_LEAVE_THREADS = {"test_catboost.py", "test_serving_groups.py"}


def pytest_configure(config):
    """A thread that spins while it waits takes a CPU from the tests beside it."""
    gc.set_threshold(50_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    if hasattr(config, "workerinput"):
        os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # Or each import of it spins for 0.1 s.
        # OpenMP reads this as it loads, so the processes that tests start are not affected.
        with patch.dict(os.environ, OMP_WAIT_POLICY="passive"):
            for name in ("sklearn", "xgboost", "lightgbm"):
                import_module(name)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all the libraries' objects.


def pytest_collection_modifyitems(items):
    def order(item):
        is_quick = item.path.parent.name not in SLOW_FOLDERS
        return is_quick, item.path.name in FILES_THAT_LEAVE_THREADS

    items.sort(key=order)


@pytest.fixture(autouse=True)
def _end_dasks_idle_thread():
    """While it lives no worker is forked for a test's own code, and a fresh one takes seconds."""
    yield
    if (utils := sys.modules.get("distributed.utils")) and utils._offload_executor._threads:
        used = utils._offload_executor
        utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")
        used.shutdown()
