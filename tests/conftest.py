"""The order of the tests, and what lets them share warm workers."""

import os
import sys

import pytest

collect_ignore = [] if sys.platform == "win32" else ["windows"]

# These start processes. With the quick folders last, two test workers finish together.
SLOW_FOLDERS = {"api", "cli", "real", "remote", "reporting", "search", "workloads"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Warm workers serve only the environment that they began in, and each test changes this."""
    os.environ["PYTEST_CURRENT_TEST"] = "a test"
