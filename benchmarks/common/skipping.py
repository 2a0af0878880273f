"""How a benchmark says that it, or a part of it, can't run on this machine."""

import sys
from importlib.util import find_spec

# The status by which Automake's tests say the same.
SKIPPED_STATUS = 77
SKIPPED_PREFIX = "Skipped"


def skip_benchmark(reason):
    """End this process, with the status that tells a skip from a failure."""
    print(f"{SKIPPED_PREFIX}: {reason}")
    sys.exit(SKIPPED_STATUS)


def skip_part(name, reason):
    print(f"{SKIPPED_PREFIX} {name}: {reason}")


def without_missing(names, packages=None, files=None):
    """Return those names that have what they need, and say why each other one is skipped.

    `packages` and `files` map a name to the optional package or the file that it needs.
    """
    runnable = []
    for name in names:
        package = (packages or {}).get(name)
        file = (files or {}).get(name)
        if package and not find_spec(package):
            skip_part(name, f"{package} is not installed")
        elif file and not file.exists():
            skip_part(name, f"there is no {file}")
        else:
            runnable.append(name)

    if names and not runnable:
        skip_benchmark("nothing is left to run")
    return runnable


def require_package(package):
    if not find_spec(package):
        skip_benchmark(f"{package} is not installed")
