"""The order of the tests, and what keeps them quick."""

import gc
import os
import sys
from importlib import import_module
from unittest.mock import patch

collect_ignore = [] if sys.platform == "win32" else ["windows"]

# These start processes. With the quick folders last, two test workers finish together.
SLOW_FOLDERS = {"api", "cli", "real", "remote", "reporting", "search", "workloads"}


def pytest_configure(config):
    """A thread that spins while it waits takes a CPU from the tests beside it."""
    gc.set_threshold(50_000)
    if hasattr(config, "workerinput"):
        os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # Or each import of it spins for 0.1 s.
        # OpenMP reads this as it loads, so the processes that tests start are not affected.
        with patch.dict(os.environ, OMP_WAIT_POLICY="passive"):
            for name in ("sklearn", "xgboost", "lightgbm"):
                import_module(name)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all the libraries' objects.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)
